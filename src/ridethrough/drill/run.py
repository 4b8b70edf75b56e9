"""One drill in progress, in the lab or on the user's cluster: the orders, the watch and the marks."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime

from ridethrough.drill import figures, verdict
from ridethrough.drill.databases.base import Adapter
from ridethrough.drill.figures import Outcome, Tally
from ridethrough.drill.report import Bar, Expected, Lanes, Limits, Mark, OldPrimary, Report
from ridethrough.drill.shop import Call, Shop
from ridethrough.drill.status import Show, Status
from ridethrough.drill.watch import Lookout, Row, Watch
from ridethrough.errors import SetupError
from ridethrough.events import CommitsLost, StalePrimaryRefused
from ridethrough.lab import Fault, wait_until
from ridethrough.policy import RetryPolicy

_TICK = 0.05
_ROWS_WITHIN = 2.0


class Run:
    def __init__(
        self,
        adapter: Adapter,
        lookouts: Sequence[Lookout],
        table: str,
        every: float,
        show: Show,
        stack: ExitStack,
    ) -> None:
        self.adapter = adapter
        self.shops: list[Shop] = []
        self.done = 0.0
        self.problems: list[str] = []
        """What went wrong with the drill itself."""
        self.dropped_replies: dict[str, list[Fault]] = {}
        self.promoted_at: float | None = None
        """Since the epoch, where the lab promoted a server."""
        self._every = every
        self._table = table
        self._show = show
        self._stack = stack
        self._marks: list[Mark] = []
        self._zero, self._epoch = time.monotonic(), time.time()
        self._began = self._due = 0.0
        self._told_of_takeover = False
        self.watch = stack.enter_context(Watch(adapter, lookouts, table, self.now))

    def now(self) -> float:
        return time.monotonic() - self._zero

    def find_primary(self) -> Lookout:
        lookouts = self.watch.lookouts
        wait_until(lambda: all(lookout.sightings for lookout in lookouts), "each host to be asked")
        self.wait(self.watch.primaries, 10)
        primaries = self.watch.primaries()
        if len({lookout.sightings[-1].identity for lookout in primaries}) != 1:
            found = "; ".join(f"{each.host.name}: {each.sightings[-1].state}" for each in lookouts)
            raise SetupError(f"A drill starts from one primary ({found}). `ridethrough doctor` says more.")
        return primaries[0]

    def open_shop(self, name: str, url: str, policy: RetryPolicy | None = None) -> None:
        self.shops.append(shop := Shop(name, url, self._table, policy, self.now, self._stack))
        shop.warm_up()

    def begin(self) -> None:
        primary = self.find_primary()
        with closing(primary.host.connect()) as connection:
            self._version = self.adapter.version(connection)
        self.watch.first_primary = primary.sightings[-1].identity
        self._began = self._due = self.now()

    def mark(self, text: str, label: str = "", at: float | None = None) -> None:
        self._marks.append(mark := Mark(round((at or self.now()) - self._began, 3), text, label))
        self._show(Status(f"{mark.at:5.1f} s  {text}"))

    def order(self) -> None:
        for shop in self.shops:
            shop.order()

    def order_and_pause(self) -> None:
        self.order()
        self._refresh()
        self._due = max(self._due, self.now() - _TICK) + self._every  # a little lateness is made up for
        time.sleep(max(0, self._due - self.now()))

    @contextmanager
    def ordering(self) -> Iterator[None]:
        """Orders go on while the block does something slow."""
        stop = threading.Event()

        def keep_ordering() -> None:
            while not stop.is_set():
                self.order_and_pause()

        (thread := threading.Thread(target=keep_ordering, daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        ends = self.now() + seconds
        while not (is_met := bool(condition())) and self.now() < ends:
            self._refresh()
            time.sleep(_TICK / 5)
        return is_met

    def wait_for_calls(self, seconds: float = 25.0) -> None:
        self.wait(lambda: not any(shop.waiting for shop in self.shops), seconds)

    def has_refused(self) -> bool:
        return any(isinstance(event, StalePrimaryRefused) for event in self.shops[-1].events)

    def _refresh(self) -> None:
        if self.watch.takeover and not self._told_of_takeover:
            self._told_of_takeover = True
            self.mark(f"{self.watch.takeover.host} is the new primary.", "promoted", self.watch.takeover.at)
        self._show(Status(done=self.done, counters=[*map(str, self.shops), *map(str, self.watch.lookouts)]))

    def report(self, scenario: str, title: str, expected: Expected, limits: Limits) -> Report:
        self._refresh()
        # The calls are read before the rows, so that one which ends in between is not taken for lost.
        calls = {shop.name: [self._rebased(call) for call in list(shop.calls)] for shop in self.shops}
        end = self.now() - self._began
        servers = {
            lookout.host.name: figures.spans(lookout.sightings, self._began, end)
            for lookout in self.watch.lookouts
        }
        doors = [servers[lookout.host.name] for lookout in self.watch.lookouts if lookout.is_in_url]
        everything = self._rows()
        tallies, bars = [], {}
        for shop in self.shops:
            own = calls[shop.name]
            rows = None if everything is None else [row for row in everything if row.client == shop.name]
            fates = list(zip(own, figures.outcomes(own, rows), strict=True))
            tallies.append(self._tally(shop, fates, rows, figures.rto(own, doors, end)))
            bars[shop.name] = [
                Bar(call.started, (call.ended or end) - call.started, to) for call, to in fates
            ]
        report = Report(
            scenario,
            title,
            *self._version,
            started=datetime.fromtimestamp(self._epoch + self._began, UTC).isoformat(timespec="seconds"),
            seconds=round(end, 3),
            clients=tallies,
            new_primary=self.watch.takeover.host if self.watch.takeover else None,
            old_primary=self._old_primary(),
            timeline=sorted(self._marks, key=lambda mark: mark.at),
            lanes=Lanes(bars, servers),
            problems=[],
        )
        return dataclasses.replace(
            report, problems=self.problems + verdict.problems(report, expected, limits)
        )

    def _rows(self) -> list[Row] | None:
        ends = self.now() + _ROWS_WITHIN
        while (rows := self.watch.rows()) is None and self.now() < ends:
            time.sleep(_TICK)
        return rows

    def _rebased(self, call: Call) -> Call:
        ended = None if call.ended is None else call.ended - self._began
        return dataclasses.replace(call, started=call.started - self._began, ended=ended)

    def _tally(
        self, shop: Shop, fates: list[tuple[Call, Outcome]], rows: list[Row] | None, rto: figures.Rto
    ) -> Tally:
        calls = [call for call, _ in fates]
        lost = [call for call, outcome in fates if outcome is Outcome.LOST]
        failed = sum(call.order_id is None for call in calls)
        takeover = self.watch.takeover
        late = {call.number for call in calls if takeover and call.started + self._began > takeover.at}
        on_former = {row.number for row in list(self.watch.rows_on_former) if row.client == shop.name}
        return Tally(
            client=shop.name,
            orders=len(calls),
            placed=len(calls) - failed,
            failed=failed,
            duplicated=None if rows is None else figures.duplicates(rows),
            lost=None if rows is None else len(lost),
            rpo_seconds=None if rows is None else figures.rpo_seconds(lost),
            reported_lost=sum(event.count for event in shop.events if isinstance(event, CommitsLost)),
            rto=rto,
            resumed_ms=figures.resumed_ms(rows, self.promoted_at) if rows and self.promoted_at else None,
            replies_lost=sum(fault.times_fired for fault in self.dropped_replies.get(shop.name, ())),
            stray=len(late & on_former),
            errors=figures.failures(calls),
        )

    def _old_primary(self) -> OldPrimary | None:
        if not self.watch.takeover:
            return None
        for lookout in self.watch.lookouts:
            if {seen.identity for seen in lookout.sightings if seen.is_primary} == {self.watch.first_primary}:
                during = (seen for seen in lookout.sightings if seen.at > self._began)
                since = (seen.state for seen in itertools.dropwhile(lambda seen: seen.is_primary, during))
                states = [state for state, _ in itertools.groupby(since)]
                return OldPrimary(lookout.host.name, states, self.has_refused())
        return OldPrimary(None, [], self.has_refused())
