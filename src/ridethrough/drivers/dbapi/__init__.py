"""Any blocking DB-API driver."""
