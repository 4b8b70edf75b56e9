"""SQL Server and Azure SQL, through pyodbc."""
