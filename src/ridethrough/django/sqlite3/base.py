"""What is particular to Django on SQLite."""

import sqlite3
from collections.abc import Callable
from typing import Any

from django.db.backends.sqlite3 import base

from ridethrough.dialects.base import Dialect
from ridethrough.dialects.sqlite import SQLITE
from ridethrough.django.connector import Connector
from ridethrough.django.wrapper import Protected
from ridethrough.drivers.dbapi.connect import OnePlace
from ridethrough.drivers.sqlite.connect import probe
from ridethrough.drivers.sqlite.link import SQLiteGuestLink
from ridethrough.engine.ports import Endpoint, Link


class _Connector(Connector):
    operational_error = sqlite3.OperationalError
    open_file: Callable[[], Any]

    def _describe(self) -> tuple[OnePlace, Dialect]:
        return OnePlace("sqlite://", str(self.params["database"])), SQLITE

    async def _dial(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        return SQLiteGuestLink(self.open_file())

    async def _probe(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        return await probe(endpoint, give_up)


class DatabaseWrapper(Protected, base.DatabaseWrapper):  # type: ignore[misc]
    connector_class = _Connector

    def _connect_through(self, connect: Callable[..., Any], conn_params: Any) -> Any:
        self.connector(conn_params).open_file = lambda: self._djangos_connection(conn_params)
        return connect()

    def _start_transaction_under_autocommit(self) -> None:
        if self.is_guarded:
            self._link.in_block = True
        else:
            super()._start_transaction_under_autocommit()

    def _apply_autocommit(self, autocommit: bool) -> None:
        super()._apply_autocommit(autocommit)
        self._link.in_block = False

    def _needs_closing_when_dead(self) -> bool:
        return True
