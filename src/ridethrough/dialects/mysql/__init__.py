"""MySQL 8 and MariaDB 10.6, and later. The sets of error numbers may be added to."""

from ridethrough.dialects.mysql.dialect import MySQL
from ridethrough.dialects.mysql.errors import MAYBE_APPLIED, NOT_APPLIED, ROLLS_BACK

__all__ = ["MAYBE_APPLIED", "NOT_APPLIED", "ROLLS_BACK", "MySQL"]
