"""MySQL's part in connecting for SQLAlchemy."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import URL
from sqlalchemy.engine import Engine
from sqlalchemy.util import await_only

from ridethrough.dialects.mysql import MySQL
from ridethrough.drivers.addresses import tidy
from ridethrough.drivers.logins import connect_aside
from ridethrough.drivers.mysql.address import Address, address_from, driver_options, parse_address
from ridethrough.drivers.mysql.connect import aimed, log_in
from ridethrough.drivers.mysql.guest import MySQLGuestLink
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.errors import InvalidValue
from ridethrough.sqlalchemy.dialler import Dialler


def url(address: str, driver: str | None) -> URL:
    parsed = parse_address(tidy(address))
    if any(key.startswith("ssl_") for key in parsed.options):
        raise InvalidValue("Each MySQL driver takes TLS options in its own way. Give them in connect_args.")
    options = {key: str(value) for key, value in driver_options(parsed).items()}
    user, password = options.pop("user", None), options.pop("password", None)
    options |= {
        "host": ",".join(end.host if end.host.startswith("/") else str(end) for end in parsed.hosts),
        "target_session_attrs": parsed.wanted.value,
    }
    name = f"mysql+{driver or parsed.driver or 'pymysql'}"
    return URL.create(name, user, password, database=parsed.database or None, query=options)


class Connector(Dialler):
    DRIVERS = ("pymysql", "mysqldb", "aiomysql")
    _levels_travel = True

    def _read_address(self, engine: Engine, target: str | None) -> Address:
        params = {"database": engine.url.database} | (self._params or {})
        address = address_from(params | ({"target_session_attrs": target} if target else {}))
        self.dialect, self._connect_timeout = MySQL(address.database), address.connect_timeout
        self._probes_by_params = self._is_async and self._params is not None
        return replace(address, hosts=self._creators_host()) if self._params is None else address

    def _aimed(self, params: dict[str, Any], endpoint: Endpoint) -> dict[str, Any]:
        return aimed(params, endpoint, self._driver)

    def _connect(self, *args: Any, **params: Any) -> Any:
        return log_in(self._driver_connect, params, self._driver)

    async def _probe_by(
        self, params: dict[str, Any], endpoint: Endpoint, give_up: Callable[[], bool]
    ) -> Link:
        """On PyMySQL, which aiomysql is built on: a login there is finished even if nobody waits for it."""
        import pymysql

        known = inspect.signature(pymysql.Connection).parameters.keys() - {"db", "cursorclass", "conv"}
        options = {key: value for key, value in params.items() if key in known} | {
            "database": params.get("db")
        }
        connect = partial(log_in, pymysql.connect, options, "pymysql")
        return MySQLGuestLink(connect_aside(connect, give_up, self._timed_out()))

    def _new_link(self, connection: Any) -> Link:
        if self._is_async:
            return MySQLGuestLink(connection.driver_connection, await_only)
        return MySQLGuestLink(connection)
