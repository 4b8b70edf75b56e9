"""SQL Server and Azure SQL, through pyodbc."""

import pyodbc

# The driver manager's pool would hand back the very connection that we have just left, to the old primary.
# It reads this once, on the process's first use of ODBC.
pyodbc.pooling = False
