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
from ridethrough.sqlalchemy.dialler import Dialler

KEY = "ridethrough"


def seat_of(fairy: Any) -> "Seat | None":
    """None while SQLAlchemy is still setting the connection up, or once it has been detached."""
    record = private.record_of(fairy)
    seat: Seat | None = record.record_info.get(KEY) if record else None
    return seat if seat and seat.is_ready else None


class Seat:
    def __init__(self, client: Client, policy: RetryPolicy | None, dialler: Dialler) -> None:
        self.guest = Guest(client, policy, partial(Seat._reconnect, weakref.proxy(self)))
        self.is_ready = False
        self.fairy: Callable[[], Any] = lambda: None
        self.hooks: list[Hook] = []
        self.hooks_at: dict[str, int] = {}
        """How many hooks there were at each savepoint."""
        self.committed_hooks: list[Hook] | None = None
        """Set by @transactional, which runs them once its session has closed."""
        self._holding = ExitStack()
        self._dialler = dialler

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
        old, settings = lease.latest, lease.settings
        try:
            private.replace_connection(
                fairy, lambda new: self._dialler.copy_characteristics(old, lease.latest)
            )
        finally:
            lease.settings, self.is_ready = settings, True
