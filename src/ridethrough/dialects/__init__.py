"""What each database means by its errors, and the SQL that the engine sends to it."""

from ridethrough.dialects import mysql, postgresql, sqlserver

__all__ = ["mysql", "postgresql", "sqlserver"]
