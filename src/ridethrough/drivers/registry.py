"""Which driver an address is for. None is imported until it is needed."""

import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from ridethrough.dialects.plain import PlainDialect
from ridethrough.drivers.addresses import tidy
from ridethrough.drivers.base import Driver
from ridethrough.errors import InvalidValue
from ridethrough.transient import classifiers

_BUILT_IN = {
    "postgresql": "psycopg.connect",
    "postgres": "psycopg.connect",
    "mysql": "mysql.connect",
    "mariadb": "mysql.connect",
    "sqlite": "sqlite.connect",
    "mssql": "odbc.connect",
    "sqlserver": "odbc.connect",
}
_SCHEME = re.compile(r"(?:jdbc:(?:jtds:)?)?([a-z][a-z0-9]*)(?:\+\w+)?:/", re.IGNORECASE)
_ODBC_OR_ADO = re.compile(
    r"([\w\s]+=.*;)?\s*(driver|(file)?dsn|server|data source|addr(ess)?)\s*=", re.I | re.S
)

_registered: dict[str, Callable[[str], Driver]] = {}


def open_driver(address: object) -> Driver:
    """Check the address. No connection is made."""
    text = tidy(address)
    scheme = found[1].lower() if (found := _SCHEME.match(text)) else ""
    if _ODBC_OR_ADO.match(text):
        scheme = "mssql"
    if scheme in _registered:
        return _registered[scheme](text)
    module = _BUILT_IN.get(scheme, _BUILT_IN["postgresql"])  # libpq's key=value pairs have no scheme
    driver: Driver = import_module(f"ridethrough.drivers.{module}").open_driver(text)
    return driver


def register_dialect(scheme: str, dialect: PlainDialect, connect: Callable[[str], Any]) -> None:
    """Serve URLs of this scheme. `connect(url)` returns a new DB-API connection that is not in autocommit."""
    from ridethrough.drivers.dbapi.connect import open_driver

    if not re.fullmatch(r"[a-z][a-z0-9]*", scheme) or scheme in _BUILT_IN:
        raise InvalidValue(
            f"A scheme is lower-case letters and digits, and not one of {', '.join(_BUILT_IN)}."
        )
    if not isinstance(dialect, PlainDialect) or not callable(connect):
        raise InvalidValue("register_dialect takes a scheme, an instance of PlainDialect and a function.")
    _registered[scheme] = partial(open_driver, dialect, connect)
    classifiers.append(dialect.classify)
