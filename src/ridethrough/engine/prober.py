"""Asking every host what it is, side by side, on behalf of all callers."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from ridethrough.dialects.base import Dialect, Fault
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Background, Dial, Endpoint, Signal
from ridethrough.engine.sentry import UNANSWERED
from ridethrough.engine.topology import Sighting, Topology
from ridethrough.transient import Transient, diagnose


@dataclass(frozen=True)
class Pace:
    """Seconds between questions on an open connection, between dials, and between name look-ups."""

    ask: float
    redial: float
    resolve: float
    overlap: float
    """After this much silence another dial starts beside the last: a name may lead elsewhere by now."""


SEARCHING = Pace(ask=0.004, redial=0.02, resolve=0.1, overlap=0.4)
WORRIED = Pace(ask=0.1, redial=0.25, resolve=0.25, overlap=0.4)
CALM = Pace(ask=0.2, redial=1.0, resolve=5.0, overlap=math.inf)

_CROWDED_PAUSE = 0.1
_ASK_TIMEOUT = 5.0


@dataclass
class _Probes:
    """The probes of one endpoint."""

    running: list[Signal] = field(default_factory=list)
    dialled_at: float = -math.inf
    active_at: float = -math.inf
    not_before: float = -math.inf


class Prober:
    def __init__(
        self,
        topology: Topology,
        dialect: Dialect,
        dial: Dial,
        background: Background,
        report: Callable[[Endpoint, Sighting], None],
        report_addresses: Callable[[Endpoint, list[str], float], None],
    ) -> None:
        self._topology = topology
        self._dialect = dialect
        self._dial = dial
        self._background = background
        self._report = report
        self._report_addresses = report_addresses
        self._pace = CALM
        self._targets: list[Endpoint] = []
        self._probes: dict[Endpoint, _Probes] = {}
        self._lines: dict[Line, None] = {}
        self._resolving: set[Endpoint] = set()

    @property
    def is_idle(self) -> bool:
        return not any(probes.running for probes in list(self._probes.values()))

    def tick(self, now: float, pace: Pace, targets: list[Endpoint]) -> None:
        """Keep the targets probed at this pace, and end every other probe. Only the patrol calls this."""
        changed = pace is not self._pace or targets != self._targets
        self._pace, self._targets = pace, targets
        for line in list(self._lines):
            if line.endpoint not in targets or now - (line.waiting_since or now) > _ASK_TIMEOUT:
                line.cut("the probe is over")
        for endpoint, probes in list(self._probes.items()):
            if changed:
                for signal in list(probes.running):
                    signal.set()
            if endpoint not in targets and not probes.running and now - probes.dialled_at > CALM.redial:
                del self._probes[endpoint]
        for endpoint in targets:
            probes = self._probes.setdefault(endpoint, _Probes())
            if endpoint.address is not None and self._is_due(probes, now):
                probes.dialled_at = probes.active_at = now
                probes.running.append(signal := self._background.signal())
                self._background.spawn(self._probe(endpoint, probes, signal))

    def resolve_names(self, now: float) -> None:
        topology = self._topology
        for host, resolved_at in list(topology.resolved_at.items()):
            stale = resolved_at < topology.survey_began or now - resolved_at >= self._pace.resolve
            if stale and host not in self._resolving:
                self._resolving.add(host)
                self._background.spawn(self._resolve(host))

    def _is_due(self, probes: _Probes, now: float) -> bool:
        if probes.running:
            return now - probes.active_at >= self._pace.overlap
        return now >= max(probes.not_before, probes.dialled_at + self._pace.redial)

    async def _resolve(self, host: Endpoint) -> None:
        asked_at = self._background.now()
        try:
            addresses = await self._background.resolve(host.host, host.port)
        except (OSError, UnicodeError) as error:
            addresses = []
            diagnose(error, Transient.NOT_APPLIED)  # a name can be missing for a moment during a failover
            self._report(host, Sighting(asked_at, self._background.now(), error=error))
        self._report_addresses(host, addresses, asked_at)
        self._resolving.discard(host)

    async def _probe(self, endpoint: Endpoint, probes: _Probes, signal: Signal) -> None:
        now = self._background.now
        began = asked_at = now()
        line = None
        try:
            link = await self._dial(endpoint, lambda: endpoint not in self._targets)
            line = Line(link, endpoint, now, lambda _: None)
            self._lines[line] = None
            asked_at = now()
            await line.greet(self._dialect)
            while True:
                activity = None
                if self._pace is WORRIED:
                    activity = await self._dialect.activity(line.ask, UNANSWERED)
                probes.active_at = now()
                self._report(endpoint, Sighting(asked_at, now(), line.server, activity=activity))
                if self._is_spare(probes, signal, now() - began):
                    return
                await signal.wait(self._pace.ask)
                if endpoint not in self._targets:
                    return
                asked_at = now()
                await self._ask_again(line)
        except Exception as error:
            crowded = self._dialect.fault(error) is Fault.CROWDED
            if crowded:
                probes.not_before = now() + _CROWDED_PAUSE * random.uniform(0.5, 1.5)
            # A kept connection that ends says nothing about the server; the next dial will.
            if endpoint in self._targets and not (line and hasattr(line, "server")):
                self._report(endpoint, Sighting(asked_at, now(), error=error, crowded=crowded))
        finally:
            if line:
                del self._lines[line]
                line.link.close()
            probes.running.remove(signal)

    async def _ask_again(self, line: Line) -> None:
        was_standby = line.server.timeline is None
        if not (was_standby and await self._dialect.is_still_standby(line.ask)):
            await line.greet(self._dialect)

    def _is_spare(self, probes: _Probes, signal: Signal, age: float) -> bool:
        # A proxy leaves an open connection on the old server while it sends new ones to another.
        lifetime = 0.25 if len(self._targets) == 1 else 3.0
        return probes.running[-1] is not signal or (self._pace is SEARCHING and age > lifetime)
