"""SQL Server and Azure SQL. Add to the three sets to have more errors retried."""

from ridethrough.dialects.sqlserver.dialect import SQLSERVER
from ridethrough.dialects.sqlserver.errors import MAYBE_APPLIED, NOT_APPLIED, WRONG_REPLICA, error_number

__all__ = ["MAYBE_APPLIED", "NOT_APPLIED", "SQLSERVER", "WRONG_REPLICA", "error_number"]
