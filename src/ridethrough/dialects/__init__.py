"""What each database means by its errors, and the SQL that the engine sends to it."""

from ridethrough.dialects import postgresql

__all__ = ["postgresql"]
