"""PostgreSQL's part in connecting for SQLAlchemy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psycopg
from sqlalchemy import URL
from sqlalchemy.engine import Engine

from ridethrough.dialects import postgresql
from ridethrough.drivers.postgresql_guests import libpq_params
from ridethrough.drivers.psycopg.address import Address, address_from, libpq_options, parse_address
from ridethrough.drivers.psycopg.connect import dialler
from ridethrough.drivers.psycopg.guest import PsycopgGuestLink
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.runtime.threads import THREADS
from ridethrough.sqlalchemy.dialler import Dialler

# What execution options set on a connection, in an order in which they can be set again.
_CHARACTERISTICS = {
    "psycopg": ("autocommit", "isolation_level", "read_only", "deferrable"),
    "psycopg2": ("isolation_level", "readonly", "deferrable", "autocommit"),
    "asyncpg": ("isolation_level", "readonly", "deferrable"),
}
_ADDRESS = (
    "host",
    "hostaddr",
    "port",
    "target_session_attrs",
    "connect_timeout",
    "load_balance_hosts",
    "service",
    "user",
)


def url(address: str, driver: str | None) -> URL:
    parsed = parse_address(address)
    options = {key: value for key, value in parsed.options.items() if key not in parsed.keepalives}
    login = [options.pop(key, None) for key in ("user", "password", "dbname")]
    if driver == "asyncpg" and "sslmode" in options:
        options["ssl"] = options.pop("sslmode")
    if driver != "asyncpg":
        options |= {key: parsed.options[key] for key in parsed.keepalives}
    options |= {
        "host": ",".join(end.host for end in parsed.hosts),
        "port": ",".join(str(end.port) for end in parsed.hosts),
    }
    options["target_session_attrs"] = parsed.wanted.value
    return URL.create(
        f"postgresql+{driver or 'psycopg'}", login[0], login[1], database=login[2], query=options
    )


class Connector(Dialler):
    DRIVERS = tuple(_CHARACTERISTICS)
    dialect = postgresql
    address: Address

    def _read_address(self, engine: Engine, target: str | None) -> Address:
        params = self._params or {}
        options = {key: value for key, value in libpq_options(params).items() if key in _ADDRESS}
        options["dbname"] = params.get("dbname") or params.get("database") or engine.url.database or ""
        address = address_from(options | ({"target_session_attrs": target} if target else {}))
        self._connect_timeout = address.connect_timeout
        if self._params is None or "dsn" in params or "conninfo" in params:
            self._params = None
            return replace(address, hosts=self._creators_host())
        self._probes_by_params = self._driver != "asyncpg"  # our own connect gives a refusal's code too
        return address

    def _aimed(self, params: dict[str, Any], endpoint: Endpoint) -> dict[str, Any]:
        if self._driver != "asyncpg":
            return libpq_params(params, self.address, endpoint)
        params.pop("target_session_attrs", None)
        # Its certificate is checked against the name that it is given, so with TLS it gets the name.
        host = endpoint.host if params.get("ssl") else endpoint.address or endpoint.host
        return params | {"host": host or None, "port": endpoint.port}

    async def _probe_by(
        self, params: dict[str, Any], endpoint: Endpoint, give_up: Callable[[], bool]
    ) -> Link:
        return await dialler(address_from(libpq_options(params)), THREADS)(endpoint, give_up)

    def _timed_out(self) -> Exception:
        return psycopg.errors.ConnectionTimeout("connection timeout expired")

    def _new_link(self, connection: Any) -> Link:
        if self._driver == "asyncpg":
            from ridethrough.sqlalchemy.asyncpg import AsyncpgLink

            return AsyncpgLink(connection)
        if self._driver == "psycopg2":
            from ridethrough.drivers.psycopg2 import Psycopg2Link

            return Psycopg2Link(connection)
        return PsycopgGuestLink(connection.driver_connection if self._is_async else connection, self.runtime)

    def copy_characteristics(self, old: Any, new: Any) -> None:
        old, new = old.dbapi_connection, new.dbapi_connection
        if is_awaited := self._is_async and self._driver == "psycopg":
            old, new = old.driver_connection, new.driver_connection
        for name in _CHARACTERISTICS[self._driver]:
            if (value := getattr(old, name)) == getattr(new, name):
                continue
            if is_awaited:
                from sqlalchemy.util import await_only

                await_only(getattr(new, f"set_{name}")(value))
            else:
                setattr(new, name, value)
