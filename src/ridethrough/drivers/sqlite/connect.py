"""SQLite's addresses, as SQLAlchemy spells them."""

import math
import os
import sqlite3
import uuid
from collections.abc import Callable
from functools import partial
from urllib.parse import parse_qsl, quote, unquote, urlencode

from ridethrough.dialects.sqlite import SQLITE
from ridethrough.drivers.base import Driver
from ridethrough.drivers.dbapi.connect import OnePlace, dialler
from ridethrough.drivers.dbapi.workers import InPlace
from ridethrough.drivers.sqlite.link import LOCK_POLL, SQLiteLink
from ridethrough.engine.ports import Endpoint
from ridethrough.errors import InvalidValue

_SPELLINGS = "Write sqlite:///relative.db, sqlite:////absolute/path.db, or sqlite:// for memory."
_URI_OPTIONS = ("mode", "immutable", "nolock", "psow", "vfs")
_LOCK_TIMEOUT = 30.0


def open_driver(url: str) -> Driver:
    scheme, separator, rest = url.partition("://")
    location, _, query = rest.partition("?")
    if not separator or scheme.lower().startswith("jdbc:") or location[:1] not in ("", "/"):
        raise InvalidValue(f"SQLite has no host, so its path follows three slashes. {_SPELLINGS}")
    options = dict(parse_qsl(query))
    path = unquote(location[1:])
    if options.pop("uri", None):
        path = path.removeprefix("file:")
    options.pop("check_same_thread", None)
    timeout = _seconds(options.pop("timeout", _LOCK_TIMEOUT))
    if in_memory := path in ("", ":memory:") or options.get("mode") == "memory":
        # Unlike :memory:, this can be opened more than once, and it locks as a file does.
        path, options = f"/{uuid.uuid4().hex}", {"vfs": "memdb"}
    elif not os.path.isdir(os.path.dirname(path := os.path.abspath(os.path.expanduser(path)))):
        raise InvalidValue(f"The folder of {path} does not exist. {_SPELLINGS}")
    if unknown := options.keys() - _URI_OPTIONS:
        raise InvalidValue(
            f"SQLite has no option {unknown.pop()!r}. It has timeout, {', '.join(_URI_OPTIONS)}."
        )

    uri = f"file:{quote(path)}?{urlencode(options)}"
    connect = partial(
        sqlite3.connect, uri, timeout=LOCK_POLL, isolation_level=None, check_same_thread=False, uri=True
    )
    keeper = connect() if in_memory else None  # its data goes with its last connection

    def make_link(connection: sqlite3.Connection, worker: InPlace) -> SQLiteLink:
        return SQLiteLink(connection, worker, timeout, keeper)

    address = OnePlace("sqlite://" if in_memory else f"sqlite:///{path}", path)
    return Driver(address, SQLITE, (uri, timeout), partial(dialler, connect, make_link, is_local=True))


async def probe(endpoint: Endpoint, give_up: Callable[[], bool]) -> SQLiteLink:
    """For a framework's gate. There is no server to find, so a probe need not open the user's file."""
    return SQLiteLink(sqlite3.connect(":memory:", check_same_thread=False), InPlace(), 0, None)


def _seconds(given: str | float) -> float:
    try:
        if 0 <= float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    raise InvalidValue("timeout must be the seconds to wait for a lock.")
