"""One place in SQLAlchemy's pool, whichever connection is in it."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ridethrough.engine.client import Client
from ridethrough.engine.guests.guest import Guest
from ridethrough.engine.guests.unit import Unit
from ridethrough.engine.transaction import Hook
from ridethrough.policy import RetryPolicy
from ridethrough.sqlalchemy import private

KEY = "ridethrough"

# What execution options set on a connection, in an order in which they can be set again.
_CHARACTERISTICS = {
    "psycopg": ("autocommit", "isolation_level", "read_only", "deferrable"),
    "psycopg2": ("isolation_level", "readonly", "deferrable", "autocommit"),
    "asyncpg": ("isolation_level", "readonly", "deferrable"),
}


def seat_of(fairy: Any) -> "Seat | None":
    """None while SQLAlchemy is still setting the connection up, or once it has been detached."""
    record = private.record_of(fairy)
    seat: Seat | None = record.record_info.get(KEY) if record else None
    return seat if seat and seat.is_ready else None


class Seat:
    def __init__(self, client: Client, policy: RetryPolicy | None, dialect: Any) -> None:
        self.guest = Guest(client, policy, partial(Seat._reconnect, weakref.proxy(self)))
        self.is_ready = False
        self.fairy: Callable[[], Any] = lambda: None
        self.hooks: list[Hook] = []
        self.hooks_at: dict[str, int] = {}
        """How many hooks there were at each savepoint."""
        self.committed_hooks: list[Hook] | None = None
        """Set by @transactional, which runs them once its session has closed."""
        self._holding = ExitStack()
        self._names = _CHARACTERISTICS[dialect.driver]
        self._is_async_psycopg = dialect.is_async and dialect.driver == "psycopg"

    def hold(self, unit: Unit, committed_hooks: list[Hook]) -> None:
        """Until the connection goes back to the pool, where another thread may take it at once."""
        self._holding.enter_context(unit.on(self.guest))
        self.committed_hooks = committed_hooks

    def let_go_of(self, unit: Unit | None) -> None:
        if self.guest.unit is unit:
            self._holding.close()
            self.committed_hooks = None

    def _reconnect(self) -> None:
        fairy, lease = self.fairy(), self.guest.lease
        old, settings = self._holder(fairy.dbapi_connection), lease.settings
        try:
            private.replace_connection(fairy, lambda new: self._copy_characteristics(old, self._holder(new)))
        finally:
            lease.settings, self.is_ready = settings, True

    def _holder(self, dbapi_connection: Any) -> Any:
        return dbapi_connection.driver_connection if self._is_async_psycopg else dbapi_connection

    def _copy_characteristics(self, old: Any, new: Any) -> None:
        for name in self._names:
            if (value := getattr(old, name)) == getattr(new, name):
                continue
            if self._is_async_psycopg:
                from sqlalchemy.util import await_only

                await_only(getattr(new, f"set_{name}")(value))
            else:
                setattr(new, name, value)
