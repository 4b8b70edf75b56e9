"""A framework's connection, which is replaced only where nothing would be lost with it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ridethrough.deadlines import current_deadline
from ridethrough.dialects.base import Command
from ridethrough.engine.client import Client, Lease
from ridethrough.engine.guests.ports import GuestLink, Work
from ridethrough.engine.guests.transaction import GuestTransaction, link_of
from ridethrough.engine.line import Line
from ridethrough.engine.pool import NoLine
from ridethrough.engine.ports import Status
from ridethrough.engine.slots import Book
from ridethrough.policy import Budget, RetryPolicy
from ridethrough.transient import Transient, diagnose

_RESTORABLE = ("SET", "RESET")
_MOST_SETTINGS = 100

_budget: ContextVar[Budget | None] = ContextVar("ridethrough_budget", default=None)


@contextmanager
def connecting_within(budget: Budget) -> Iterator[None]:
    """A framework's connect inside this block uses the call's time, so that the two do not add up."""
    reset = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(reset)


async def connect(client: Client, policy: RetryPolicy) -> Line:
    """A new line to the current primary, for a framework to keep."""
    budget = _budget.get() or Budget(policy, client.now())
    try:
        return await client.pool.acquire(min(budget.ends, current_deadline()), budget.policy.timeout)
    except NoLine as reason:
        error = client.out_of_time(budget, reason)
    raise error


def is_fit(client: Client, line: Line | None) -> bool:
    """Whether a connection from the framework's pool is worth handing out. This needs no round trip."""
    return (
        line is not None and client.pool.is_current(line) and not line.is_lost and not line.link.has_input()
    )


class GuestLease(Lease):
    def __init__(self, client: Client, reconnect: Callable[[], None]) -> None:
        """`reconnect` has the framework replace its connection, which comes back to us as `line`."""
        super().__init__(client)
        self.settings: dict[bytes, None] = {}
        """The SET statements to run again on a replacement, in order."""
        self.latest: GuestLink | None = None
        self._reconnect = reconnect

    def note_state(self, work: Work, transaction: GuestTransaction | None, is_unmanaged: bool) -> None:
        """After a statement that set session state, or went back to a savepoint."""
        text, line = work.text, self.line
        if not text.session_state:
            self.pinned |= bool(transaction and transaction.settings)  # which of them still hold?
        elif text.session_state not in _RESTORABLE or text.is_script or is_unmanaged or line is None:
            self.pinned = True
        elif transaction and link_of(line).undoes_settings:
            transaction.settings.append(link_of(line).sent_sql(work))
        else:
            self.remember_setting(link_of(line).sent_sql(work))
        if line and text.session_state == "DISCARD":
            link_of(line).forget_prepared()

    def remember_setting(self, sql: bytes) -> None:
        self.settings.pop(sql, None)
        self.settings[sql] = None
        if len(self.settings) > _MOST_SETTINGS:  # it can no longer be restored
            del self.settings[next(iter(self.settings))]
            self.pinned = True

    def unpin(self) -> None:
        self.pinned, self._loss = False, None

    async def ready(self, budget: Budget) -> tuple[Line, Book]:
        client, line = self.client, self.line
        client.gate.use(now := client.now())
        if line and (line.is_lost or not client.pool.is_current(line)):
            self._leave_if_unfit(line)
        if line and line is self.line and (book := client.ledger.book_if_ready(line, now)):
            line.patience = budget.policy.timeout
            return line, book
        with connecting_within(budget):
            return await super().ready(budget)

    async def live_line(self, budget: Budget) -> Line:
        """A dead one may not show the mode that its replacement will have."""
        line = self.line
        if line and (not line.is_lost or link_of(line).driver_status() is not Status.IDLE):
            return line
        return (await self.ready(budget))[0]

    async def book_from_elsewhere(self, budget: Budget) -> Book:
        """No chore can run on a line that is in a transaction."""
        other = Lease(self.client)
        try:
            return (await other.ready(budget))[1]
        finally:
            other.release()

    def release(self) -> None:
        if line := self.line:
            line.idle_since, line.until = self.client.now(), math.inf

    def _leave_if_unfit(self, line: Line) -> None:
        topology = self.client.gate.topology
        if line.is_lost or not (self.pinned and topology.admits(line.server)):
            error = line.link.lost_error()
            diagnose(error, Transient.NOT_APPLIED)
            self.drop(error)

    async def _obtain(self, until: float, patience: float, settling: bool) -> Line:
        learned = self.latest.carried_over() if self.latest else []
        self._reconnect()
        line = self.require_line()
        if again := [*self.settings, *learned]:
            try:
                if error := (await line.exchange([Command("restore", sql) for sql in again])).error:
                    raise error
            except BaseException:
                self.discard()
                raise
        return line
