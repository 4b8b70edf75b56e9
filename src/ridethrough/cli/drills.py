"""The commands that put a cluster through faults."""

import dataclasses
import json
import os
import signal
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ridethrough.cli import views
from ridethrough.cli.views import AsJson
from ridethrough.drill import page
from ridethrough.drill.databases import ADAPTERS, adapter_for
from ridethrough.drill.in_lab import run_scenario
from ridethrough.drill.own_cluster import OwnCluster, run_on_own_cluster
from ridethrough.drill.report import Limits, Report
from ridethrough.drill.scenarios import COMPARISON, SCENARIOS, Scenario
from ridethrough.drill.soak import run_soak
from ridethrough.drill.status import Status
from ridethrough.lab import MissingProgram

commands = typer.Typer()

_LAB, _OWN, _RESULT = "In the lab", "On your own cluster", "The result"
_ONLY_IN_LAB = ("scenario", "run_all", "compare", "database")
_ONLY_WITH_URL = ("fail_with", "yes", "wait", "observe", "timeout")


class Product(StrEnum):
    POSTGRESQL = "postgresql"
    MYSQL = "mysql"
    MARIADB = "mariadb"
    ORACLE_MYSQL = "oracle-mysql"


DatabaseOption = Annotated[
    Product, typer.Option(help="mysql is MySQL or MariaDB, whichever is at hand.", rich_help_panel=_LAB)
]


def _option(panel: str, description: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel=panel, **options)


def _seconds(panel: str, description: str, least: float = 0) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not least <= value < float("inf"):  # also NaN, which no figure would exceed
            raise typer.BadParameter(f"Give a number of seconds, {least:g} or more.")
        return value

    return _option(panel, description, metavar="SECONDS", callback=check)


@commands.command()
def drill(
    context: typer.Context,
    scenario: Annotated[str | None, typer.Argument(help="One of those that --list prints.")] = None,
    list_them: Annotated[bool, _option(_LAB, "Print the scenarios.", "--list")] = False,
    run_all: Annotated[bool, _option(_LAB, "Run every scenario.", "--all")] = False,
    compare: Annotated[bool, _option(_LAB, "Add two clients without ridethrough.", "--compare")] = False,
    database: DatabaseOption = Product.POSTGRESQL,
    url: Annotated[str | None, _option(_OWN, "Every host, as your application lists them.")] = None,
    fail_with: Annotated[
        str | None,
        _option(_OWN, "A shell command that fails it over. Without one, you do.", metavar="COMMAND"),
    ] = None,
    yes: Annotated[bool, _option(_OWN, "Run the command without asking.", "--yes")] = False,
    wait: Annotated[float, _seconds(_OWN, "How long to wait for a new primary.", 0.1)] = 300,
    observe: Annotated[float, _seconds(_OWN, "How long to go on after the failover.", 0.5)] = 10,
    timeout: Annotated[float, _seconds(_OWN, "The timeout of your retry policy.", 0.1)] = 30,
    max_rto: Annotated[float | None, _seconds(_RESULT, "Fail if writes stop for longer.")] = None,
    max_rpo: Annotated[float | None, _seconds(_RESULT, "Fail if the lost writes span more.")] = None,
    html: Annotated[
        Path | None, _option(_RESULT, "Write a report to this file.", dir_okay=False, writable=True)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fail a database over under load, and count what was lost, failed or written twice.

    With no arguments: kill a throwaway primary, promote its standby, and compare three clients.
    """
    if list_them:
        if as_json:
            print(json.dumps({name: each.summary for name, each in SCENARIOS.items()}, indent=2))
        else:
            views.print_scenarios(Console(), SCENARIOS.values())
        return
    _refuse_idle_options(context, has_url=url is not None)
    if html and not os.access(html.parent, os.W_OK):
        raise typer.BadParameter(f"{html.parent} is not a folder that you can write to.", param_hint="--html")
    limits, skipped = Limits(max_rto, max_rpo), dict[str, str]()
    if url is not None:
        reports = [_on_own_cluster(OwnCluster(url, fail_with, wait, observe, timeout), yes, limits)]
        if not as_json:
            views.print_drill(Console(), reports[0])
    else:
        reports = []
        for each in _chosen(scenario, run_all, database):
            try:
                reports.append(_in_lab(each, compare, database, limits))
            except MissingProgram as missing:
                if not (run_all and each.behind_patroni) or os.environ.get("CI"):
                    raise
                skipped[each.name] = str(missing)
            else:
                if not as_json:
                    views.print_drill(Console(), reports[-1])
    _conclude(reports, skipped, run_all, as_json, html)


def _refuse_idle_options(context: typer.Context, has_url: bool) -> None:
    """An option that was quietly ignored would make a drill seem to prove what it did not."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE":
            hint = parameter.opts[0]
            if has_url and parameter.name in _ONLY_IN_LAB:
                raise typer.BadParameter("It is for the lab, and does not go with --url.", param_hint=hint)
            if not has_url and parameter.name in _ONLY_WITH_URL:
                raise typer.BadParameter("It is for your own cluster, and needs --url.", param_hint=hint)


def _chosen(name: str | None, run_all: bool, database: Product) -> list[Scenario]:
    possible = {
        name: scenario
        for name, scenario in SCENARIOS.items()
        if database is Product.POSTGRESQL or not scenario.behind_patroni
    }
    if name is None:
        return list(possible.values()) if run_all else [COMPARISON]
    if run_all:
        raise typer.BadParameter("Give a scenario or --all, not both.")
    if name not in possible:
        raise typer.BadParameter(f"The scenarios for {database} are: {', '.join(possible)}.")
    return [possible[name]]


def _in_lab(scenario: Scenario, compare: bool, database: Product, limits: Limits) -> Report:
    with views.progress(Console(stderr=True)) as show:
        if scenario is not COMPARISON:
            show(Status(f"\n{scenario.name}: {scenario.summary}"))
        scenario = dataclasses.replace(scenario, compare=scenario.compare or compare)
        return run_scenario(scenario, ADAPTERS[database], limits, show)


def _on_own_cluster(own: OwnCluster, yes: bool, limits: Limits) -> Report:
    if not own.url.strip():  # an unset variable must not fall back on PGHOST's cluster
        raise typer.BadParameter("It is empty.", param_hint="--url")
    hosts = ", ".join(host.name for host in adapter_for(own.url).hosts(own.url))
    if own.command is not None and not own.command.strip():
        raise typer.BadParameter("It is empty. Leave it out to fail over by hand.", param_hint="--fail-with")
    if own.command and not yes:
        plan = f"This writes to a scratch table on {hosts}, and runs:\n  {own.masked(own.command)}"
        typer.confirm(f"{plan}\nGo ahead?", abort=True, err=True)
    for number in (signal.SIGTERM, signal.SIGHUP):  # a cancelled CI job cleans up, as Ctrl-C does
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with views.progress(Console(stderr=True)) as show:
        return run_on_own_cluster(own, limits, show)


def _conclude(
    reports: Sequence[Report], skipped: Mapping[str, str], run_all: bool, as_json: bool, html: Path | None
) -> None:
    passed = all(report.passed for report in reports)
    if as_json:
        drills = [report.as_json() for report in reports]
        result = {"drills": drills, "skipped": skipped, "passed": passed} if run_all else drills[0]
        print(json.dumps(result, indent=2))
    elif run_all:
        views.print_total(Console(), reports, skipped)
    if html:
        html.write_text(page.render(reports, skipped), encoding="utf-8")
        typer.echo(f"The report is in {html}.", err=True)
    raise typer.Exit(0 if passed else 1)


@commands.command()
def soak(
    transactions: Annotated[int, typer.Option(min=1)] = 100_000,
    faults: Annotated[int, typer.Option(min=0)] = 2_000,
    failovers: Annotated[int, typer.Option(min=0)] = 20,
    seed: Annotated[int, typer.Option(help="Chooses the faults. Their timing is the machine's.")] = 1,
    database: DatabaseOption = Product.POSTGRESQL,
    as_json: AsJson = False,
) -> None:
    """Run many transactions through many faults on real servers, and check every verdict against the rows."""
    with views.progress(Console(stderr=True)) as show:
        report = run_soak(ADAPTERS[database], transactions, faults, failovers, seed, show)
    result = dataclasses.asdict(report) | {"passed": report.passed}
    print(json.dumps(result, indent=2) if as_json else views.as_lines(result))
    raise typer.Exit(0 if report.passed else 1)
