"""Every decision, written once and free of I/O. `ports.py` says what it needs from outside."""
