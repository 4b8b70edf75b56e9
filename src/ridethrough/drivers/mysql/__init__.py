"""PyMySQL, mysqlclient and aiomysql."""
