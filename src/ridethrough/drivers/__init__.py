"""One small adapter for each driver. A driver is imported only when an address asks for it."""
