"""A client that places orders, and what became of each call."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ridethrough.drill.checkouts import CHECKOUTS
from ridethrough.events import Event
from ridethrough.policy import RetryPolicy

Clock = Callable[[], float]
"""Seconds since the drill began."""


@dataclass(frozen=True)
class Call:
    number: int
    started: float
    ended: float | None = None
    order_id: int | None = None
    error: Exception | None = None


class Shop:
    """Each order is placed by a thread of its own, as requests are: a stalled one holds up no other."""

    def __init__(
        self, name: str, url: str, table: str, policy: RetryPolicy | None, clock: Clock, stack: ExitStack
    ) -> None:
        self.name = name
        self.calls: list[Call] = []
        self.events: list[Event] = []
        self._clock = clock
        self._place = stack.enter_context(
            CHECKOUTS[name](url, table, policy=policy, on_event=self.events.append)
        )

    @property
    def waiting(self) -> int:
        return sum(call.ended is None for call in self.calls)

    def warm_up(self) -> None:
        """One order that is not counted, so that logging in and installing the ledger are not either."""
        self._place("warm-up", 0)

    def order(self) -> None:
        self.calls.append(call := Call(len(self.calls), self._clock()))
        threading.Thread(target=self._order, args=(call,), daemon=True).start()

    def _order(self, call: Call) -> None:
        try:
            call = replace(call, order_id=self._place(self.name, call.number))
        except Exception as error:
            call = replace(call, error=error)
        self.calls[call.number] = replace(call, ended=self._clock())

    def __str__(self) -> str:
        calls = list(self.calls)
        placed = sum(call.order_id is not None for call in calls)
        failed = sum(call.error is not None for call in calls)
        return f"{self.name:<12}{placed:>4} placed{failed:>4} failed{len(calls) - placed - failed:>4} waiting"
