"""How progress and results look in a terminal."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ridethrough.drill.failover import Report
from ridethrough.drill.status import Show, Status

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON. Progress goes to stderr.")]


@contextmanager
def progress(console: Console) -> Iterator[Show]:
    """A live bar with a line for each counter. When piped, only the milestones are printed."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1.0)

        def show(status: Status) -> None:
            if status.milestone:
                console.print(status.milestone, markup=False, highlight=False)
            else:
                bar.update(task, completed=status.done, description="\n".join(status.counters))

        yield show


def print_drill(console: Console, report: Report) -> None:
    table = Table(title=f"PostgreSQL {report.server_version}, counted from the rows on the new primary")
    table.add_column("client", no_wrap=True)
    for heading in ("placed", "failed", "duplicated", "lost", "promotion to\nfirst write"):
        table.add_column(heading, justify="right")
    for row in report.clients:
        resumed = "never" if row.resumed_ms is None else f"{row.resumed_ms:,.0f} ms"
        counts = map(str, (row.placed, row.failed, row.duplicated, row.lost))
        table.add_row(row.client, *counts, resumed, style="green" if row.is_clean else "red")
    console.print(table)
    ours = report.clients[-1]
    if report.passed:
        console.print(
            f"ridethrough placed all {ours.orders} orders exactly once, through a failover and "
            f"{ours.replies_lost} lost replies to COMMIT.",
            highlight=False,
        )
    else:
        console.print(
            "The drill failed: ridethrough's row is not clean, or a fault never happened.", style="red"
        )


def as_lines(result: Mapping[str, object]) -> str:
    return "\n".join(f"{key.replace('_', ' '):<22}{value}" for key, value in result.items())
