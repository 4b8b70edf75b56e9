"""One gate for each cluster and process: it knows where the primary is, and callers wait for it there.

Its patrol is the only background loop. It runs while the gate is in use, paces the prober, and cuts
the waits that the sentry gives up on.
"""

import logging
import math
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from ridethrough.dialects.base import Dialect
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Background, Dial, Endpoint, Wanted
from ridethrough.engine.prober import CALM, SEARCHING, WORRIED, Prober
from ridethrough.engine.sentry import OVERDUE, SILENT, reason_to_cut
from ridethrough.engine.topology import Route, Sighting, Topology
from ridethrough.events import Event

log = logging.getLogger("ridethrough")

_TICK = 0.05
_SEARCHING_TICK = 0.01
_STAY_WORRIED = 2.0
_LINGER = 60.0
"""How long the patrol outlasts the last call."""
_TRUST = 2.0
"""How long the route is trusted once the patrol has stopped, or the whole process was paused."""


class Member(Protocol):
    """A pool, as its gate sees it."""

    def all_lines(self) -> list[Line]: ...
    def is_waiting(self) -> bool: ...
    def is_in_use(self) -> bool: ...
    def is_finished(self) -> bool: ...
    def tend(self, now: float) -> None: ...
    def notify(self, event: Event) -> None: ...
    def wake(self) -> None: ...


class Gate:
    def __init__(
        self,
        hosts: list[Endpoint],
        wanted: Wanted,
        dialect: Dialect,
        dial: Dial,
        background: Background,
        timelines: dict[str, int],
    ) -> None:
        self.topology = Topology(hosts, wanted, timelines)
        self.now = background.now
        self._dialect = dialect
        self._dial = dial
        # A standby is promoted without any error that would tell us.
        self._watches_own = wanted not in (Wanted.PRIMARY, Wanted.ANY)
        self._background = background
        self._members: list[weakref.ref[Member]] = []
        self.counts = {"ms_without_primary": 0.0}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also called in a forked child, which has none of its parent's threads."""
        self._lock = threading.RLock()
        self._signal = self._background.signal()
        self._prober = Prober(
            self.topology, self._dialect, self._dial, self._background, self._see, self._see_addresses
        )
        self._patrolling = self._searching = False
        self._used_at = self._trusted_until = self._worried_until = -math.inf
        self._next_tick = math.inf
        self._ticked_at = self.now()
        self._alive_at: dict[Endpoint, float] = {}
        self._unstalled_at: dict[Endpoint, float] = {}

    def join(self, member: Member) -> None:
        with self._lock:
            self._members = [*(ref for ref in self._members if ref()), weakref.ref(member)]

    def use(self, now: float) -> None:
        """Called before every transaction."""
        self._used_at = now
        if now > self._trusted_until:
            with self._lock:
                if now > self._trusted_until and (self._watches_own or len(self.topology.endpoints()) > 1):
                    # Nobody was watching, so a standby may have been promoted meanwhile.
                    self.topology.retire_connections(now)
                self._trusted_until = now + _TRUST
                start, self._patrolling = not self._patrolling, True
            if start:
                self._background.spawn(self._patrol())

    def hurry(self) -> None:
        self._signal.set()

    def expect_by(self, deadline: float) -> None:
        if deadline < self._next_tick:
            self._signal.set()

    def doubt(self, retire_connections: bool = False) -> None:
        """Find out afresh where the primary is, before the next connection is made."""
        self._change(self.topology.retire_connections if retire_connections else self.topology.doubt)

    def doubt_later(self) -> None:
        """Like `doubt`, for a caller that holds a pool's lock: it tells no one, so it takes no other."""
        with self._lock:
            self.topology.doubt(self.now())

    @property
    def route(self) -> Route | None:
        return self.topology.route

    def forget_primary(self) -> None:
        self._change(lambda now: self.topology.timelines.clear())
        self.doubt(retire_connections=True)

    def is_winding_down(self) -> bool:
        """Whether every member has finished and some background work has yet to."""
        return not self._live_members() and (self._patrolling or not self._prober.is_idle)

    def _live_members(self) -> list[Member]:
        return [member for ref in self._members if (member := ref()) and not member.is_finished()]

    def _see(self, endpoint: Endpoint, sighting: Sighting) -> None:
        if sighting.server or (sighting.error and self._dialect.server_answered(sighting.error)):
            self._alive_at[endpoint] = sighting.heard_at
            if not (sighting.activity and sighting.activity.commits_stalled):
                self._unstalled_at[endpoint] = sighting.heard_at
        self._change(lambda now: self.topology.see(endpoint, sighting))

    def _see_addresses(self, host: Endpoint, addresses: list[str], asked_at: float) -> None:
        self._change(lambda now: self.topology.resolved(host, addresses, asked_at))
        self._signal.set()

    def _change(self, change: Callable[[float], object]) -> None:
        topology = self.topology
        with self._lock:
            now = self.now()
            before = (topology.route, topology.survey_began)
            change(now)
            if self._searching:
                topology.decide(now)
            changed = before != (topology.route, topology.survey_began)
            events, topology.events = topology.events, []
        members = self._live_members() if events or changed else []
        for event in events:
            log.log(event.level, "%s", event)
            for member in members:
                member.notify(event)
        if changed:
            self._signal.set()
            for member in members:
                member.wake()

    async def _patrol(self) -> None:
        while True:
            self._next_tick = math.inf
            try:
                next_tick = self._tick()
            except Exception:  # every wait relies on this loop, so it outlives a thread that would not start
                log.exception("The patrol failed, and carries on.")
                next_tick = self.now() + _TICK
            if next_tick is None:
                return
            self._next_tick = next_tick
            await self._signal.wait(next_tick - self.now())

    def _tick(self) -> float | None:
        """One round of the patrol. Returns when the next is due, or None after the last."""
        topology, now = self.topology, self.now()
        if self._searching and topology.found_none:
            self.counts["ms_without_primary"] += (now - self._ticked_at) * 1000
        self._ticked_at = now
        members = self._live_members()
        if any(member.is_in_use() for member in members):
            self.use(now)
        with self._lock:
            if not self._live_members() or now - self._used_at > _LINGER:
                self._prober.tick(now, CALM, [])
                self._patrolling = self._searching = False
                self._trusted_until = -math.inf
                return None
            if now <= self._trusted_until:
                self._trusted_until = now + _TRUST

        lines = [line for member in members for line in member.all_lines()]
        overdue = self._guard(lines, now)
        needed = bool(overdue) or any(member.is_waiting() for member in members)
        self._change(lambda now: self._set_searching(needed, now))
        for member in members:
            member.tend(now)

        targets = topology.endpoints()
        if self._searching or now < self._worried_until:
            targets += [line.endpoint for line in overdue if line.endpoint not in targets]
            self._prober.tick(now, SEARCHING if self._searching else WORRIED, targets)
        else:
            route = topology.route or topology.last_route
            self._prober.tick(
                now, CALM, [end for end in targets if route and (end != route.endpoint or self._watches_own)]
            )
        self._prober.resolve_names(now)
        deadlines = [
            line.deadline for line in lines if line.waiting_since is not None and line.deadline > now
        ]
        return min([now + (_SEARCHING_TICK if self._searching else _TICK), *deadlines])

    def _set_searching(self, needed: bool, now: float) -> None:
        searching = needed and self.topology.route is None
        if searching and not self._searching:
            self.topology.begin_survey(now)
        self._searching = searching

    def _guard(self, lines: list[Line], now: float) -> list[Line]:
        """Cut the waits that are hopeless, and return the lines whose replies are overdue."""
        overdue = []
        for line in lines:
            if (waiting_since := line.waiting_since) is None:
                # It may be in a wait that we cannot see, such as a fetch from a framework's cursor.
                if hasattr(line, "server") and self.topology.is_former(line.server):
                    line.cut("a newer primary has taken over")
                continue
            since = max(waiting_since, line.link.heard_at)
            alive_at = self._alive_at.get(line.endpoint, -math.inf)
            progress_at = self._unstalled_at.get(line.endpoint, -math.inf) if line.committing else alive_at
            if reason := reason_to_cut(line, since, progress_at, self.topology, now):
                line.cut(reason)
            elif now - since > OVERDUE:
                overdue.append(line)
                self._worried_until = now + _STAY_WORRIED
                route = self.topology.route
                if route and route.endpoint == line.endpoint and now - max(since, alive_at) > SILENT:
                    self.doubt()
        return overdue

    def note_slow_dial(self, endpoint: Endpoint, since: float) -> None:
        """A dial has no line yet for the patrol to see, so it reports itself."""
        now = self.now()
        if now - since > OVERDUE:
            self._worried_until = now + _STAY_WORRIED
            if now - max(since, self._alive_at.get(endpoint, since)) > SILENT:
                self.doubt()
