"""A small pool that reconnects the moment its gate opens."""

import math
import random
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable

from ridethrough.deadlines import current_deadline
from ridethrough.dialects.base import Dialect, Fault
from ridethrough.engine.gate import Gate
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Dial, Runtime, Signal, Status
from ridethrough.engine.topology import Route
from ridethrough.errors import UsageError
from ridethrough.events import Event
from ridethrough.transient import classify

FRAMEWORKS_POOL = math.inf
"""As a size: a framework keeps the connections, and this pool only makes them."""

_DIALS_AT_ONCE = 2
_RECOVERY = 5.0
_REDIAL_PAUSE = 0.02
_CROWDED_PAUSE = 0.1
_SPARE_LIFE = 10.0
"""Idle connections but one are closed after this long, to leave room for other processes."""
_CLOSING_GRACE = 1.0
"""How long after close() a commit in doubt may still wait for a connection."""


class NoLine(Exception):
    """Time ran out while waiting. The text says for what."""


class _Waiter:
    def __init__(self, signal: Signal) -> None:
        self.signal = signal
        self.line: Line | None = None
        self.queued = False


class Pool:
    """Callers are served in order. Each takes a returned line or its turn to dial, whichever comes first,
    so a backlog drains through the first few connections instead of opening one each.
    """

    def __init__(
        self,
        gate: Gate,
        dialect: Dialect,
        dial: Dial,
        runtime: Runtime,
        size: float,
        set_up: Callable[[Line], Awaitable[None]] | None,
        notify: Callable[[Event], None],
    ) -> None:
        self.gate = gate
        self.size = size
        self.notify = notify
        self._dialect = dialect
        self._dial = dial
        self._runtime = runtime
        self._set_up = set_up
        self.closed_at: float | None = None
        self.start_afresh()
        gate.join(self)

    def start_afresh(self) -> None:
        self._lock = threading.RLock()  # a garbage-collected stream may return its line while this is held
        # Weakly: a framework may drop a connection without closing it.
        self.lines: weakref.WeakKeyDictionary[Line, None] = weakref.WeakKeyDictionary()
        self.idle: deque[Line] = deque()
        self.waiters: deque[_Waiter] = deque()
        self.settling: dict[object, None] = {}
        self._dialling = 0
        self._not_before = self._grow_at = -math.inf
        self._dial_error: Exception | None = None

    def take_idle(self) -> Line | None:
        self.gate.use(self._runtime.now())
        with self._lock:
            return None if self.waiters else self._pop_idle()

    async def acquire(
        self, until: float, patience: float, first: bool = False, settling: bool = False
    ) -> Line:
        """Wait for a line. Those who come `first` have had their turn once, and go to the front."""
        began = self._runtime.now()
        waiter = _Waiter(self._runtime.signal())
        try:
            while True:
                now = self._runtime.now()
                self.gate.use(now)
                if self.closed_at is not None:
                    if not settling:
                        raise UsageError("This database has been closed.")
                    until = min(until, self.closed_at + _CLOSING_GRACE)
                turn = self._take_turn(waiter, first, now)
                if isinstance(turn, Route):
                    turn, first = await self._connect(turn, until, patience, settling), True
                if turn:
                    return turn
                if failure := self.gate.topology.failure_since(began):
                    raise failure
                if (now := self._runtime.now()) >= until:
                    raise self._no_line(now)
                if waiter.queued:
                    if not self.gate.topology.route:
                        self.gate.hurry()
                    await waiter.signal.wait(until - now)
        finally:
            with self._lock:
                self._leave_queue(waiter)
            if waiter.line:  # handed over just as the caller gave up
                self.release(waiter.line)
            self.wake()

    def release(self, line: Line) -> None:
        keeps = self.closed_at is None and self.size != FRAMEWORKS_POOL
        if not keeps or line.link.status() is not Status.IDLE or not self.is_current(line):
            self.discard(line)
            return
        line.idle_since, line.until = self._runtime.now(), math.inf
        with self._lock:
            if self.waiters:
                waiter = self.waiters.popleft()
                waiter.line, waiter.queued = line, False
                waiter.signal.set()
            else:
                self.idle.append(line)

    def discard(self, line: Line) -> None:
        line.close()
        self.lines.pop(line, None)
        self.wake()

    def discard_idle(self) -> None:
        with self._lock:
            while self.idle:
                self.discard(self.idle.pop())

    def close(self) -> None:
        if self.closed_at is None:
            self.closed_at = self._runtime.now()
        self.discard_idle()
        for waiter in list(self.waiters):
            waiter.signal.set()
        self.gate.hurry()

    def wake(self) -> None:
        """Let the first waiter look again. When it leaves the queue, it wakes the next."""
        with self._lock:
            if self.waiters:
                self.waiters[0].signal.set()

    def all_lines(self) -> list[Line]:
        return [line for ref in self.lines.keyrefs() if (line := ref())]

    def is_waiting(self) -> bool:
        return bool(self.waiters or self._dialling)

    def is_in_use(self) -> bool:
        return self.is_waiting() or bool(self.settling) or len(self.lines) > len(self.idle)

    def is_finished(self) -> bool:
        return self.closed_at is not None and not self.is_in_use()

    def is_past_closing(self) -> bool:
        return self.closed_at is not None and self._runtime.now() > self.closed_at + _CLOSING_GRACE

    def tend(self, now: float) -> None:
        if self.size == FRAMEWORKS_POOL:
            for line in self.all_lines():
                if line.link.is_closed():
                    self.lines.pop(line, None)
                    line.link.cut()
        with self._lock:
            while self.idle and self._is_spare(self.idle[0], now):
                self.discard(self.idle.popleft())
            if self._may_dial(now):  # a pause has ended
                self.wake()

    def is_current(self, line: Line) -> bool:
        return line.generation == self.gate.topology.generation and line in self.lines

    def _is_spare(self, line: Line, now: float) -> bool:
        return not self.is_current(line) or (
            len(self.idle) > 1 and now - (line.idle_since or now) > _SPARE_LIFE
        )

    def _pop_idle(self) -> Line | None:
        while self.idle:
            line = self.idle.pop()
            if not self.is_current(line):
                self.discard(line)
            elif line.link.has_input():  # an idle connection is told nothing but goodbye
                self.discard(line)
                self.gate.doubt_later()
            else:
                return line
        return None

    def _may_dial(self, now: float) -> Route | None:
        count = len(self.lines) + self._dialling
        # After an outage every process comes back at once. The slower logins are, the slower each one grows.
        recovering = now - self.gate.topology.recovered_at < _RECOVERY
        if self.size == FRAMEWORKS_POOL:  # nobody can be handed another's connection, so each must dial
            has_room = not recovering or self._dialling < 2 * _DIALS_AT_ONCE
        elif recovering and count >= _DIALS_AT_ONCE and (self._dialling or now < self._grow_at):
            has_room = False
        else:
            has_room = self._dialling < _DIALS_AT_ONCE and count < self.size
        return self.gate.route if has_room and now >= self._not_before else None

    def _take_turn(self, waiter: _Waiter, first: bool, now: float) -> Line | Route | None:
        with self._lock:
            if line := waiter.line:
                waiter.line = None
                return line
            if not waiter.queued:
                (self.waiters.appendleft if first else self.waiters.append)(waiter)
                waiter.queued = True
            if self.waiters[0] is not waiter:
                return None
            turn = self._pop_idle() or self._may_dial(now)
            if turn:
                self._dialling += isinstance(turn, Route)
                self._leave_queue(waiter)
                self.wake()
            return turn

    def _leave_queue(self, waiter: _Waiter) -> None:
        if waiter.queued:
            waiter.queued = False
            self.waiters.remove(waiter)

    async def _connect(self, route: Route, until: float, patience: float, settling: bool) -> Line | None:
        """A new line, or None if the caller should go on waiting."""
        topology, began = self.gate.topology, self._runtime.now()
        generation, line = topology.generation, None

        def give_up() -> bool:
            self.gate.note_slow_dial(route.endpoint, began)
            closed = self.closed_at is not None and not settling
            return closed or topology.generation != generation or self._runtime.now() >= until

        try:
            line = Line(
                await self._dial(route.endpoint, give_up), route.endpoint, self.gate.now, self.gate.expect_by
            )
            line.generation, line.patience = generation, patience
            self.lines[line] = None
            line.until = until
            await line.greet(self._dialect)
            line.until = math.inf
            if not topology.admits(line.server) or not self.is_current(line):
                self._pause(_REDIAL_PAUSE if self.is_current(line) else 0.0, doubt=self.is_current(line))
                self.discard(line)
                return None
            if self._set_up:
                await self._set_up(line)
            line.application = line.link.application_name()
            self._dial_error = None
            now = self._runtime.now()
            self._grow_at = now + 2 * (now - began)
            return line
        except BaseException as error:
            if line:
                self.discard(line)
            if not classify(error) or not isinstance(error, Exception):
                raise
            if self._runtime.now() < min(until, current_deadline()) and generation == topology.generation:
                self._dial_error = error
                crowded = self._dialect.fault(error) is Fault.CROWDED
                self._pause(_CROWDED_PAUSE if crowded else _REDIAL_PAUSE, doubt=not crowded)
            return None
        finally:
            with self._lock:
                self._dialling -= 1
            self.wake()

    def _pause(self, seconds: float, doubt: bool) -> None:
        self._not_before = self._runtime.now() + seconds * random.uniform(0.5, 1.5)
        if doubt:
            self.gate.doubt()

    def _no_line(self, now: float) -> NoLine:
        topology = self.gate.topology
        if len(self.lines) >= self.size:
            error = NoLine(
                f"all {self.size} connections were in use (raise pool_size, or shorten transactions)"
            )
        elif topology.route:
            why = " ".join(str(self._dial_error or "no answer").split())
            error = NoLine(f"no connection to {topology.route.endpoint} could be made: {why}")
            error.__cause__ = self._dial_error
        else:
            error = NoLine(f"no {topology.wanted.value} server was found. {topology.describe(now)}")
            error.__cause__ = topology.last_error()
        return error
