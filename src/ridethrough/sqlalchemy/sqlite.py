"""SQLite's part in connecting for SQLAlchemy."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import URL, make_url
from sqlalchemy.engine import Engine

from ridethrough.dialects.sqlite import SQLITE
from ridethrough.drivers.addresses import tidy
from ridethrough.drivers.dbapi.connect import OnePlace
from ridethrough.drivers.sqlite.connect import probe
from ridethrough.drivers.sqlite.link import SQLiteGuestLink
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.sqlalchemy.dialler import Dialler, pool_record


def url(address: str, driver: str | None) -> URL:
    return make_url(tidy(address)).set(drivername=f"sqlite+{driver or 'pysqlite'}")


class Connector(Dialler):
    DRIVERS = ("pysqlite", "aiosqlite")
    dialect = SQLITE

    def _read_address(self, engine: Engine, target: str | None) -> OnePlace:
        return OnePlace(str(engine.url), engine.url.database or "memory")

    async def dial(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        return self._link(
            self._creator(pool_record.get())
        )  # on this thread, which may be the only one allowed

    async def probe(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        return await probe(endpoint, give_up)

    def _new_link(self, connection: Any) -> Link:
        return SQLiteGuestLink(connection)
