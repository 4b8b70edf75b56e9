"""The commands and their options."""

import dataclasses
import json
import logging
import sys
from typing import Annotated

import psycopg
import typer
from rich.console import Console

from ridethrough.cli import views
from ridethrough.coroutines import drive
from ridethrough.dialects import postgresql
from ridethrough.drill.failover import run_drill
from ridethrough.drill.soak import run_soak
from ridethrough.drivers.psycopg.address import parse_address
from ridethrough.drivers.psycopg.connect import new_client
from ridethrough.engine.client import Lease
from ridethrough.errors import SetupError
from ridethrough.policy import Budget, RetryPolicy
from ridethrough.runtime.threads import THREADS

# Typer's own tracebacks would show local variables, and so passwords.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON. Progress goes to stderr.")]


@app.callback()
def _start() -> None:
    """Exactly-once database transactions through failover."""
    logging.getLogger("ridethrough").addHandler(logging.NullHandler())  # the commands report for themselves


@app.command()
def drill(as_json: AsJson = False) -> None:
    """Kill a real primary under load, promote its standby, and count what three clients did."""
    with views.progress(Console(stderr=True)) as show:
        report = run_drill(show)
    if as_json:
        print(json.dumps(dataclasses.asdict(report) | {"passed": report.passed}, indent=2))
    else:
        views.print_drill(Console(), report)
    raise typer.Exit(0 if report.passed else 1)


@app.command()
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


@app.command()
def install(
    url: Annotated[
        str, typer.Argument(envvar="DATABASE_URL", help="The database, with its owner's login.")
    ] = "",
    print_sql: Annotated[bool, typer.Option("--print", help="Print the SQL instead of running it.")] = False,
    subscribers_ready: Annotated[
        bool, typer.Option("--subscribers-ready", help="Every subscriber to FOR ALL TABLES has the ledger.")
    ] = False,
) -> None:
    """Install the ledger, where the application's own role may not."""
    commands = postgresql.install(subscribers_ready)
    if print_sql:
        sys.stdout.write("".join(f"{command.sql.decode()};\n" for command in commands))
        return
    address = parse_address(url)
    client = new_client(address, THREADS, pool_size=1, ledger=False)
    lease = Lease(client)
    try:
        line, _ = drive(lease.ready(Budget(RetryPolicy(timeout=10), client.now())))
        if error := drive(line.exchange(commands, committing=True)).error:
            raise error
    except psycopg.Error as error:
        raise SetupError(f"The ledger was not installed: {error}") from error
    finally:
        lease.release()
        drive(client.close())
    print(f"The ledger is installed in {address}.")
