"""How progress and results look in a terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ridethrough.drill import answers
from ridethrough.drill.report import Report
from ridethrough.drill.scenarios import Scenario
from ridethrough.drill.status import Show, Status

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON. Progress goes to stderr.")]

_STYLES = {"plain": None, "good": "green", "bad": "red"}


@contextmanager
def progress(console: Console) -> Iterator[Show]:
    """A live bar with a line for each counter. When piped, only the milestones are printed."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1.0)

        def show(status: Status) -> None:
            if status.milestone:
                _say(console, status.milestone)
            else:
                bar.update(task, completed=status.done, description="\n".join(status.counters))

        yield show


def print_scenarios(console: Console, scenarios: Iterable[Scenario]) -> None:
    for scenario in scenarios:
        _say(console, f"{scenario.name:<14}{scenario.summary}")


def print_drill(console: Console, report: Report) -> None:
    if len(report.clients) > 1:
        console.print(_clients(report))
    else:
        _say(console, f"{report.title}, on {report.database} {report.server_version}", "bold")
    for answer in answers.answers(report):
        _say(console, f"  {answer.question:<22}{answer.figure} ({answer.detail})", _STYLES[answer.tone])
    for failure in report.ours.errors:
        _say(console, f"  {'Error':<22}{failure.calls} x {failure.error}: {failure.message}", "red")
    _say(console, f"  {'Old primary':<22}{answers.old_primary(report)}")
    if report.passed:
        _say(console, answers.headline(report), "green")
    else:
        _say(console, "\n  ".join(["The drill failed:", *report.problems]), "red")
    for warning in report.warnings:
        _say(console, f"WARNING: {warning}", "bold red")


def print_total(console: Console, reports: Sequence[Report], skipped: Mapping[str, str]) -> None:
    for name, reason in skipped.items():
        _say(console, f"Not run: {name}. {reason}", "yellow")
    failed = [report.scenario for report in reports if not report.passed]
    total = f"{len(reports) - len(failed)} of {len(reports)} drills passed."
    _say(console, f"{total} Failed: {', '.join(failed)}." if failed else total, "red" if failed else "green")


def _clients(report: Report) -> Table:
    primary = "new primary" if report.new_primary else "primary"
    table = Table(title=f"{report.database} {report.server_version}, counted from the rows on the {primary}")
    table.add_column("client", no_wrap=True)
    for heading in ("placed", "failed", "duplicated", "lost", "promotion to\nfirst write"):
        table.add_column(heading, justify="right")
    for row in report.clients:
        missing = "-" if row.rto.resumed else "never"
        resumed = missing if row.resumed_ms is None else f"{row.resumed_ms:,.0f} ms"
        counts = ("?" if n is None else str(n) for n in (row.placed, row.failed, row.duplicated, row.lost))
        table.add_row(row.client, *counts, resumed, style="green" if row.is_clean else "red")
    return table


def _say(console: Console, text: str, style: str | None = None) -> None:
    """As it is: an error's text is not markup, and a piped line is not folded."""
    console.print(text, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


def as_lines(result: Mapping[str, object]) -> str:
    return "\n".join(f"{key.replace('_', ' '):<22}{value}" for key, value in result.items())
