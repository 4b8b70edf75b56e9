"""The report as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jinja2

from ridethrough.drill import answers
from ridethrough.drill.figures import Outcome, Rto, Tally
from ridethrough.drill.report import Bar, Report
from ridethrough.drill.watch import State

_COLUMNS = 200
_QUICKEST = 0.001
_SLOW = 0.25
_SEVERITY = list(Outcome)


class Column(NamedTuple):
    """In hundredths of its lane."""

    x: float
    width: float
    height: float
    kind: str
    bar: Bar


def render(reports: Sequence[Report], skipped: Mapping[str, str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ridethrough.drill"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = answers.duration
    return environment.get_template("report.html").render(
        reports=reports, skipped=skipped, words=answers, columns=_columns, ticks=_ticks, legend=_legend
    )


def _columns(report: Report, tally: Tally) -> list[Column]:
    """A call's height is its latency, on a log scale. Calls too close to tell apart show as their worst."""
    slowest = max(1.0, *(bar.seconds for bars in report.lanes.clients.values() for bar in bars))
    bars, rto = report.lanes.clients[tally.client], tally.rto
    width = max(100 / _COLUMNS, min(1.2, 80 / len(bars)))
    together: dict[int, list[Bar]] = {}
    for bar in bars:
        together.setdefault(int(bar.started / report.seconds * _COLUMNS * 2), []).append(bar)
    columns = []
    for group in together.values():
        bar = max(group, key=lambda bar: (_SEVERITY.index(bar.outcome), bar.seconds))
        height = 100 * math.log(max(bar.seconds, _QUICKEST) / _QUICKEST) / math.log(slowest / _QUICKEST)
        least = 8 if bar.outcome is Outcome.PLACED else 30  # a quick failure must not be easy to miss
        x = min(100 - width, 100 * bar.started / report.seconds)
        columns.append(
            Column(round(x, 2), round(width, 2), round(max(least, height), 1), _kind(bar, rto), bar)
        )
    return columns


def _kind(bar: Bar, rto: Rto) -> str:
    waited = bar.seconds >= _SLOW or (rto.cluster_seconds and 0 <= bar.started - rto.began < rto.seconds)
    return "waited" if waited and bar.outcome is Outcome.PLACED else bar.outcome.name.lower()


def _legend(report: Report) -> dict[str, str]:
    """Only what this timeline shows, as style and words."""
    kinds = {column.kind for tally in report.clients for column in _columns(report, tally)}
    states = {span.state for spans in report.lanes.servers.values() for span in spans}
    calls = {outcome.name.lower(): str(outcome) for outcome in Outcome}
    calls = {"placed": "placed", "waited": "placed after a wait"} | calls
    return {kind: text for kind, text in calls.items() if kind in kinds} | {
        state.name.lower(): str(state) for state in State if state in states
    }


def _ticks(seconds: float) -> list[float]:
    """At most seven round numbers, none of them at the very edge."""
    steps = (n * 10.0**power for power in range(-1, 9) for n in (1, 2, 5))
    step = next(step for step in steps if step * 7 > seconds)
    return [round(n * step, 1) for n in range(7) if n * step < seconds * 0.96]
