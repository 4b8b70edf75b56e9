"""The commands that look after a real database."""

import json
import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

from ridethrough.cli.doctor_view import print_report
from ridethrough.cli.keeper import Keeper, dialect_for
from ridethrough.doctor.findings import Code, Level
from ridethrough.doctor.plan import Plan
from ridethrough.doctor.report import EXIT_STATUS, judge
from ridethrough.doctor.survey import survey
from ridethrough.errors import Error

commands = typer.Typer()


class _Monitored(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # A mistyped option exits with 2, which monitoring would take for a critical finding.
            if getattr(error, "exit_code", 0):
                vars(error)["exit_code"] = EXIT_STATUS[Level.UNKNOWN]
            raise


def _seconds(meaning: str) -> Any:
    return typer.Option(metavar="SECONDS", help=meaning)


@commands.command(cls=_Monitored)
def doctor(
    url: Annotated[
        str, typer.Argument(envvar="DATABASE_URL", help="The application's own URL, with all its hosts.")
    ] = "",
    processes: Annotated[int | None, typer.Option(help="The application's, on all machines.")] = None,
    pool_size: Annotated[int, typer.Option(help="The most connections in each one's pool.")] = Plan.pool_size,
    failover_time: Annotated[float | None, _seconds("From the primary's death to a promotion.")] = None,
    policy_timeout: Annotated[float, _seconds("The RetryPolicy's timeout.")] = Plan.policy_timeout,
    max_retries: Annotated[int, typer.Option(help="The RetryPolicy's.")] = Plan.max_retries,
    deadline: Annotated[float | None, _seconds("The deadline() around calls, if they have one.")] = None,
    http_timeout: Annotated[float | None, _seconds("When a proxy or client gives a request up.")] = None,
    max_lag: Annotated[float, _seconds("How far a standby may be behind.")] = Plan.max_lag,
    wait: Annotated[float, _seconds("How long a host may take to answer.")] = Plan.wait,
    ignore: Annotated[
        list[Code] | None,
        typer.Option(metavar="CODE", help="Leave a finding out of the exit status. May be repeated."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Say what would happen if the primary died now. It only reads.

    Exit status: 0 all is well, 1 a warning, 2 critical, 3 something could not be seen.
    """
    try:
        plan = Plan(
            processes=processes,
            pool_size=pool_size,
            policy_timeout=policy_timeout,
            max_retries=max_retries,
            deadline=deadline,
            http_timeout=http_timeout,
            failover_time=failover_time,
            max_lag=max_lag,
            wait=wait,
        )
        report = judge(survey(url, plan.wait), plan, ignore or ())
    except Error as error:
        if as_json:
            print(json.dumps({"status": Level.UNKNOWN, "error": str(error)}, indent=2))
        print(f"ridethrough: {error}", file=sys.stderr)
        raise typer.Exit(EXIT_STATUS[Level.UNKNOWN]) from None
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        print_report(Console(), report)
    raise typer.Exit(EXIT_STATUS[report.status])


@commands.command()
def install(
    url: Annotated[
        str, typer.Argument(envvar="DATABASE_URL", help="The database, with its owner's login.")
    ] = "",
    print_sql: Annotated[bool, typer.Option("--print", help="Print the SQL instead of running it.")] = False,
    subscribers_ready: Annotated[
        bool, typer.Option("--subscribers-ready", help="Every subscriber to FOR ALL TABLES has the ledger.")
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the ledger, with all its keys.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Remove it without asking.")] = False,
) -> None:
    """Install the ledger, where the application's own role may not. Or remove it."""
    if print_sql:
        dialect = dialect_for(url)
        steps = dialect.remove() if remove else dialect.install(subscribers_ready)
        sys.stdout.write("".join(f"{command.sql.decode()};\n" for command in steps))
        return
    with Keeper(url, "removed" if remove else "installed") as keeper:
        if not remove:
            keeper.run(keeper.dialect.install(subscribers_ready))
            print(f"The ledger is installed in {keeper.address}.")
            return
        if not yes:
            typer.echo(
                f"This destroys every idempotency key and batch's progress in {keeper.address}, so that work "
                "could run twice, and leaves every commit in doubt unknown. (--yes skips this question.)",
                err=True,
            )
            typer.confirm("Remove the ledger?", abort=True, err=True)
        keeper.run(keeper.dialect.remove())
        print(f"There is now no ledger in {keeper.address}. A program that still runs may install it again.")


@commands.command()
def prune(
    url: Annotated[str, typer.Argument(envvar="DATABASE_URL", help="The database.")] = "",
    keep_days: Annotated[
        int, typer.Option(min=1, max=3650, help="How long a commit in doubt can still be settled.")
    ] = 7,
) -> None:
    """Delete the ledger's idle slots, and its keys and finished batches that have expired."""
    with Keeper(url, "pruned") as keeper:
        slots, keys = keeper.prune(keep_days * 86400)
    counted = "all" if keys is None else f"{keys:,}"
    print(f"Deleted {slots:,} idle slots and {counted} expired keys and batches in {keeper.address}.")
