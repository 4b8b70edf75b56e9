"""Logging in. The driver finds the host, since only it can try a listener's addresses side by side."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyodbc

from ridethrough.dialects.sqlserver import SQLSERVER, error_number
from ridethrough.dialects.sqlserver.errors import CANNOT_OPEN_DATABASE
from ridethrough.drivers.base import Driver
from ridethrough.drivers.dbapi.connect import dialler
from ridethrough.drivers.odbc.address import parse_address
from ridethrough.drivers.odbc.link import OdbcLink
from ridethrough.engine.ports import Dial
from ridethrough.runtime.base import SocketRuntime
from ridethrough.transient import diagnose


class Logins:
    """One error stands for a misspelt database and for one in failover. A name that has worked is right."""

    def __init__(self, connect: Callable[..., Any]) -> None:
        self._connect = connect
        self._has_worked = False

    def __call__(self, *args: Any) -> Any:
        try:
            connection = self._connect(*args)
        except pyodbc.Error as error:
            if error_number(error) == CANNOT_OPEN_DATABASE and not self._has_worked:
                diagnose(error, None)
            raise
        self._has_worked = True
        return connection


def open_driver(text: str) -> Driver:
    address = parse_address(text)
    log_in = Logins(
        partial(pyodbc.connect, address.connection_string, autocommit=True, timeout=address.connect_timeout)
    )

    def dial_in(runtime: SocketRuntime) -> Dial:
        return dialler(log_in, partial(OdbcLink, is_async=runtime.is_async), runtime)

    return Driver(address, SQLSERVER, address, dial_in)
