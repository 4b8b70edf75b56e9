"""What one database object shares among its calls, and a call's hold on one of its lines."""

import math
from collections.abc import Awaitable, Callable

from ridethrough.deadlines import current_deadline, deadline_exceeded
from ridethrough.dialects.base import Dialect
from ridethrough.engine.catalogue import Catalogue
from ridethrough.engine.gate import Gate
from ridethrough.engine.ledger import Ledger
from ridethrough.engine.line import Line
from ridethrough.engine.pool import FRAMEWORKS_POOL, NoLine, Pool
from ridethrough.engine.ports import Dial, Runtime, Status
from ridethrough.engine.reporter import OnEvent, Reporter
from ridethrough.engine.slots import Book
from ridethrough.errors import Error, UsageError
from ridethrough.policy import Budget
from ridethrough.transient import classify

_CLOSING_TIME = 0.5
_REMEMBERED_WRITERS = 10_000


class Client:
    def __init__(
        self,
        gate: Gate,
        dialect: Dialect,
        dial: Dial,
        runtime: Runtime,
        *,
        pool_size: float,
        ledger: bool = True,
        public_url: str = "",
        set_up: Callable[[Line], Awaitable[None]] | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        from ridethrough.engine.telemetry import metrics, operations

        series = metrics.series_for(dialect.SYSTEM, public_url)
        self.gate = gate
        self.dialect = dialect
        self.runtime = runtime
        self.now = runtime.now
        self.reporter = Reporter(on_event, dialect, operations.Operations(series.attributes))
        self.pool = Pool(gate, dialect, dial, runtime, pool_size, set_up, self.reporter.notify)
        self.ledger = Ledger(dialect, self.reporter, self.now, ledger, public_url)
        self.catalogue = Catalogue(dialect, self.now)
        self.forks = 0
        self.hidden_writers: set[int] = set()
        """Hashes of statements, or runs of them, that look like reads and were found to write."""
        self._gate_counts_at_start = dict(gate.counts)
        series.add(self, self.reporter, gate)

    def start_afresh(self) -> None:
        """In a forked child: the lines and slots are the parent's."""
        self.forks += 1
        self.pool.start_afresh()
        self.ledger.start_afresh()

    def refuse_in_child(self, forks: int, cause: Exception) -> None:
        """A child that goes on with its parent's call would commit it a second time."""
        if forks != self.forks:
            raise UsageError(
                "This process was forked inside a transaction, which is its parent's."
            ) from cause

    def remember_writer(self, key: int) -> None:
        if len(self.hidden_writers) >= _REMEMBERED_WRITERS:
            self.hidden_writers.clear()
        self.hidden_writers.add(key)

    def stats(self) -> dict[str, int]:
        use = self.pool_use()
        now = {"connections": use["idle"] + use["used"], "idle": use["idle"], "waiting": use["waiting"]}
        waits = {key: int(self.gate.counts[key] - start) for key, start in self._gate_counts_at_start.items()}
        return now | self.reporter.counts | waits

    def pool_use(self) -> dict[str, int]:
        pool, lines = self.pool, self.pool.all_lines()
        is_ours = pool.size != FRAMEWORKS_POOL
        idle = len(pool.idle) if is_ours else sum(not line.in_transaction for line in lines)
        use = {"idle": idle, "used": max(0, len(lines) - idle), "waiting": len(pool.waiters)}
        return use | ({"limit": int(pool.size)} if is_ours and pool.closed_at is None else {})

    def out_of_time(self, budget: Budget, reason: NoLine) -> Error:
        error: Error
        if current_deadline() <= budget.ends:
            error = deadline_exceeded(f"and {reason}", budget.last_error or reason.__cause__)
        else:
            error = budget.exhausted(f"in {budget.policy.timeout:g} s, {reason}", reason.__cause__)
        self.reporter.counts["connection_timeouts"] += 1
        self.reporter.count_failure(error)
        return error

    async def sleep(self, seconds: float) -> None:
        if seconds > 0:
            await self.runtime.signal().wait(seconds)

    async def close(self) -> None:
        """Waiting callers fail. Those that have a connection finish, and it is closed after them."""
        pool = self.pool
        ends = min(self.now() + _CLOSING_TIME, current_deadline())
        line = pool.take_idle() if pool.idle else None
        pool.close()
        if line:
            try:
                line.until = ends
                await self.ledger.tidy(line, leaving=True)
            except Exception as error:  # the rows will be purged in time
                if not (classify(error) or isinstance(error, Error)):
                    raise
            finally:
                pool.discard(line)
        self.gate.hurry()
        while self.gate.is_winding_down() and self.now() < ends:
            await self.sleep(0.002)


class Lease:
    """A call's line, kept across its attempts for as long as it works."""

    def __init__(self, client: Client, pinned: bool = False) -> None:
        self.client = client
        self.pinned = pinned
        """The line holds session state, so no other can stand in for it."""
        self.line: Line | None = None
        self.in_transaction = False
        self._had_line = False
        self._loss: Exception | None = None

    async def ready(self, budget: Budget) -> tuple[Line, Book]:
        """A working line with the ledger open on it, or the error that ends the call."""
        try:
            return await self.acquire(min(budget.ends, current_deadline()), budget.policy.timeout)
        except NoLine as reason:
            error = self.client.out_of_time(budget, reason)
        raise error

    async def acquire(self, until: float, patience: float, settling: bool = False) -> tuple[Line, Book]:
        ledger, now = self.client.ledger, self.client.now
        while True:
            if self._loss:
                raise self._loss
            try:
                line = self.line = self.line or await self._obtain(until, patience, settling)
                line.patience, line.until = patience, until if settling else math.inf
                return line, ledger.book_if_ready(line, now()) or await ledger.open(line)
            except Exception as error:
                if self.pinned or not classify(error):
                    raise
                self.drop(error)
                if now() >= until:
                    raise NoLine(f"no connection lasted: {error}") from error

    async def _obtain(self, until: float, patience: float, settling: bool) -> Line:
        pool, again, self._had_line = self.client.pool, self._had_line, True
        return pool.take_idle() or await pool.acquire(until, patience, again, settling)

    def require_line(self) -> Line:
        if self.line is None:
            raise self._loss or UsageError("No connection is held.")
        return self.line

    def require_free(self) -> None:
        line = self.require_line()
        if self.in_transaction or line.link.status() not in (Status.IDLE, Status.LOST):
            raise UsageError("This session is busy: it runs one transaction at a time.")

    def drop(self, error: Exception, retire_others: bool = False) -> None:
        """Give up a line that failed, and find out afresh where the primary is."""
        if (line := self.line) is None:
            return
        pool = self.client.pool
        if pool.is_current(line):
            self.client.gate.doubt(retire_others)
            if line.idle_since is not None:
                pool.discard_idle()  # whatever killed it in the pool has killed the others
        self.discard(error)

    def discard(self, error: Exception | None = None) -> None:
        """Close a line whose state is unknown. Its server is not in question."""
        line, self.line = self.line, None
        if line:
            if self.pinned:
                self._loss = error or line.link.lost_error()
                self._loss.add_note("The session's connection is gone, and with it its settings and locks.")
            self.client.pool.discard(line)

    def release(self) -> None:
        if not self.pinned and (line := self.line):
            self.line = None
            self.client.pool.release(line)
