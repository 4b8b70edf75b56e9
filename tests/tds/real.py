"""A real SQL Server, with as much of the scripted endpoint's interface as it can have."""

import contextlib

import pyodbc

from ridethrough.drivers.odbc.address import parse_address


class RealServer:
    def __init__(self, url):
        self._address = address = parse_address(url)
        self.host, self.port = address.endpoint[:2]
        self.user, self.password, self.database = map(address.keywords.get, ("UID", "PWD", "Database"))

    def query(self, sql):
        with contextlib.closing(pyodbc.connect(self._address.connection_string, autocommit=True)) as direct:
            cursor = direct.execute(sql)
            return [tuple(row) for row in cursor.fetchall()] if cursor.description else []
