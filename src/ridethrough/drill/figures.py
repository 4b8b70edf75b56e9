"""From the calls, the rows and the servers' stories to the figures. Nothing here asks a server."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ridethrough.drill.shop import Call
from ridethrough.drill.watch import Row, Sighting, State

_READ_LATE = 0.25


class Outcome(StrEnum):
    """From best to worst."""

    PLACED = "placed"
    DUPLICATED = "written twice"
    FAILED = "failed"
    LOST = "lost"


@dataclass(frozen=True)
class Rto:
    """The longest time in which calls were being made and none succeeded."""

    began: float
    seconds: float
    cluster_seconds: float
    """Until an address in the URL led to a primary that could commit."""
    client_seconds: float
    resumed: bool
    """False if calls were still failing or waiting when the drill ended."""


@dataclass(frozen=True)
class Failure:
    error: str
    message: str
    calls: int


@dataclass(frozen=True)
class Tally:
    client: str
    orders: int
    placed: int
    """Calls that returned."""
    failed: int
    """Calls that raised or never ended, whether or not their order was written."""
    duplicated: int | None
    """Rows beyond the first for one order. This and the next two are None if the rows could not be read."""
    lost: int | None
    """Calls that returned an id which is not their order's."""
    rpo_seconds: float | None
    """From the start of the first lost call to the end of the last."""
    reported_lost: int
    """The sum of the `CommitsLost` events."""
    rto: Rto
    resumed_ms: float | None
    """From a promotion by the lab to the first new row, by the server's clock."""
    replies_lost: int
    stray: int
    """Orders begun after the takeover, and found on the old primary."""
    errors: list[Failure]

    @property
    def is_clean(self) -> bool:
        return not (self.failed or self.duplicated or self.lost or self.stray)


class Span(NamedTuple):
    start: float
    end: float
    state: State


def spans(sightings: Sequence[Sighting], began: float, seconds: float) -> list[Span]:
    """Counted from `began`, and cut to the drill's length."""
    seen = list(sightings)
    edges = [0.0, *(min(seconds, max(0.0, each.at - began)) for each in seen[1:]), seconds]
    found = (Span(*edge, each.state) for edge, each in zip(itertools.pairwise(edges), seen, strict=True))
    return [span for span in found if span.end > span.start]


def outcomes(calls: Sequence[Call], rows: Sequence[Row] | None) -> list[Outcome]:
    copies = Counter(row.number for row in rows or ())
    kept = {(row.number, row.order_id) for row in rows or ()}

    def outcome(call: Call) -> Outcome:
        if call.order_id is None:
            return Outcome.FAILED
        if rows is not None and (call.number, call.order_id) not in kept:
            return Outcome.LOST
        return Outcome.DUPLICATED if copies[call.number] > 1 else Outcome.PLACED

    return list(map(outcome, calls))


def duplicates(rows: Sequence[Row]) -> int:
    return len(rows) - len({row.number for row in rows})


def rpo_seconds(lost: Sequence[Call]) -> float:
    if not lost:
        return 0.0
    seconds = max(call.ended or 0 for call in lost) - min(call.started for call in lost)
    return math.ceil(seconds * 1000) / 1000  # never down to zero, which would meet --max-rpo 0


def rto(calls: Sequence[Call], servers: Sequence[Sequence[Span]], end: float) -> Rto:
    """`servers` has the spans of each host in the URL."""
    stalls = _stalls(calls, end) or [(0, 0, True)]
    start, stop, _ = max(stalls, key=lambda stall: stall[1] - stall[0])
    usable = [span for story in servers for span in story if span.state is State.PRIMARY]
    # The stretch with a primary that the stall ended in. Two hosts may lead to the same one.
    back = min((span.start for span in usable if span.start <= stop <= span.end), default=stop)
    seconds, cluster = round(stop - start, 3), round(max(0, back - start), 3)
    return Rto(round(start, 3), seconds, cluster, round(seconds - cluster, 3), resumed=stalls[-1][2])


def _stalls(calls: Sequence[Call], end: float) -> list[tuple[float, float, bool]]:
    """Each wait for the next success. The clock runs only once a call is being made."""
    successes = sorted(call.ended for call in calls if call.order_id is not None and call.ended is not None)
    stalls, oldest, last = [], 0, 0.0
    for success in [*successes, None]:
        while oldest < len(calls) and (ended := calls[oldest].ended) is not None and ended <= last:
            oldest += 1
        if oldest < len(calls):
            stalls.append((max(last, calls[oldest].started), success or end, success is not None))
        last = success or end
    return stalls


def resumed_ms(rows: Sequence[Row], promoted_at: float) -> float | None:
    # The promotion's time is read a moment late, but the lab leaves no old row that recent.
    since = [row.written - promoted_at for row in rows if row.written > promoted_at - _READ_LATE]
    return round(max(0, min(since)) * 1000, 1) if since else None


def failures(calls: Sequence[Call]) -> list[Failure]:
    """The commonest first. Errors that differ only in their numbers or tokens count as one."""
    alike: dict[tuple[str, str], list[str]] = {}
    for call in calls:
        if call.order_id is None:
            kind = type(call.error).__name__ if call.error else "No answer"
            message = " ".join(str(call.error or "The call had not ended when the drill did.").split())
            shape = message.replace(getattr(call.error, "token", None) or "", "")
            alike.setdefault((kind, re.sub(r"\w*\d\w*", "", shape)), []).append(message)
    found = [Failure(kind, messages[0], len(messages)) for (kind, _), messages in alike.items()]
    return sorted(found, key=lambda failure: -failure.calls)
