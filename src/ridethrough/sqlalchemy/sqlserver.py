"""SQL Server's part in connecting for SQLAlchemy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import URL
from sqlalchemy.engine import Engine

from ridethrough.dialects.sqlserver import SQLSERVER
from ridethrough.drivers.addresses import tidy
from ridethrough.drivers.dbapi.workers import Aside
from ridethrough.drivers.odbc.address import PLACES, Address, address_from, parse_address, wanted_by
from ridethrough.drivers.odbc.connect import Logins
from ridethrough.drivers.odbc.connection import Connection
from ridethrough.drivers.odbc.link import OdbcLink
from ridethrough.drivers.odbc.spellings import read_odbc
from ridethrough.engine.ports import Link, Status
from ridethrough.runtime.threads import THREADS
from ridethrough.sqlalchemy.dialler import Dialler
from ridethrough.sqlalchemy.seat import KEY


def url(address: str, driver: str | None) -> URL:
    """Not as odbc_connect, whose password SQLAlchemy would show."""
    parsed = parse_address(tidy(address))
    query = {key.lower(): value for key, value in parsed.keywords.items()}
    login = [query.pop(key, None) for key in ("uid", "pwd", "server")]
    if not (database := query.pop("database", None)):
        query["database"] = ""  # or the host would be taken for a DSN
    query |= {"logintimeout": str(parsed.connect_timeout), "target_session_attrs": parsed.wanted.value}
    return URL.create(f"mssql+{driver or 'pyodbc'}", login[0], login[1], login[2], None, database, query)


class Connector(Dialler):
    DRIVERS = ("pyodbc",)
    dialect = SQLSERVER

    def __init__(self, engine: Engine, target: str | None) -> None:
        super().__init__(engine, target)
        self._log_in, self._creator = Logins(self._creator), self._create_for
        engine.dialect.initialize = partial(_initialize, engine.dialect.initialize)  # type: ignore[method-assign]

    def _create_for(self, record: Any) -> Connection:
        connection = _take_over(self._log_in(record))
        connection.link.on_own_commit = partial(_note_saved, record.record_info)
        return connection

    def _read_address(self, engine: Engine, target: str | None) -> Address:
        (text,), _ = engine.dialect.create_connect_args(engine.url)
        address = _address_in(text) if self._params is not None else None
        address = address or Address(self._creators_host()[0])
        self._connect_timeout = (self._params or {}).get("timeout") or address.connect_timeout
        return replace(address, wanted=wanted_by(target)) if target else address

    def _connect(self, *args: Any, **params: Any) -> Any:
        """The string is read only now, since a do_connect listener may have changed it."""
        if address := _address_in(args[0] if args else ""):
            args, params = (address.connection_string,), {"timeout": address.connect_timeout} | params
        return _held(self._driver_connect(*args, **params | {"autocommit": True}), params.get("autocommit"))

    def _new_link(self, connection: Connection) -> Link:
        return connection.link


def _initialize(own: Callable[[Any], None], connection: Any) -> None:
    """SQLAlchemy takes an error from its first questions to mean a missing feature, and remembers that."""
    link = connection.connection.dbapi_connection.link
    try:
        own(connection)
    finally:
        if link.status() is Status.LOST:
            raise link.lost_error()


def _note_saved(record_info: dict[str, Any]) -> None:
    if (seat := record_info.get(KEY)) and seat.guest.unit:
        seat.guest.unit.note_saved()


def _address_in(text: str) -> Address | None:
    """None if the server is named elsewhere, as in connect_args."""
    keywords = read_odbc(text)
    return address_from(keywords) if any(map(keywords.get, PLACES)) else None


def _take_over(made: Any) -> Connection:
    """A creator, or a listener that connects by itself, gives pyodbc's own connection."""
    if isinstance(made, Connection):
        return made
    if not (autocommit := made.autocommit):
        made.commit()
        made.autocommit = True
    return _held(made, autocommit)


def _held(made: Any, autocommit: object) -> Connection:
    connection: Connection = OdbcLink(made, Aside(THREADS)).connection
    connection.autocommit = bool(autocommit)
    return connection
