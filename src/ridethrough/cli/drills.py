"""The commands that put a cluster through faults."""

import dataclasses
import json
from typing import Annotated

import typer
from rich.console import Console

from ridethrough.cli import views
from ridethrough.cli.views import AsJson
from ridethrough.drill.failover import run_drill
from ridethrough.drill.soak import run_soak

commands = typer.Typer()


@commands.command()
def drill(as_json: AsJson = False) -> None:
    """Kill a real primary under load, promote its standby, and count what three clients did."""
    with views.progress(Console(stderr=True)) as show:
        report = run_drill(show)
    if as_json:
        print(json.dumps(dataclasses.asdict(report) | {"passed": report.passed}, indent=2))
    else:
        views.print_drill(Console(), report)
    raise typer.Exit(0 if report.passed else 1)


@commands.command()
def soak(
    transactions: Annotated[int, typer.Option(min=1)] = 100_000,
    faults: Annotated[int, typer.Option(min=0)] = 2_000,
    failovers: Annotated[int, typer.Option(min=0)] = 20,
    seed: Annotated[int, typer.Option(help="Chooses the faults. Their timing is the machine's.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Run many transactions through many faults on real servers, and check every verdict against the rows."""
    with views.progress(Console(stderr=True)) as show:
        report = run_soak(transactions, faults, failovers, seed, show)
    result = dataclasses.asdict(report) | {"passed": report.passed}
    print(json.dumps(result, indent=2) if as_json else views.as_lines(result))
    raise typer.Exit(0 if report.passed else 1)
