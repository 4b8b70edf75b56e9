"""SQL Server and Azure SQL, through pyodbc."""

from ridethrough.errors import SetupError

try:
    import pyodbc
except ImportError as error:
    raise SetupError("SQL Server needs unixODBC and pyodbc: pip install 'ridethrough[sqlserver]'") from error

# The driver manager's pool would hand back the very connection that we have just left, to the old primary.
# It reads this once, on the process's first use of ODBC.
pyodbc.pooling = False
