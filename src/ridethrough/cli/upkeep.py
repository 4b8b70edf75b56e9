"""The commands that look after a real database."""

import sys
from typing import Annotated

import psycopg
import typer

from ridethrough.coroutines import drive
from ridethrough.dialects import postgresql
from ridethrough.drivers.registry import open_driver
from ridethrough.engine.client import Lease
from ridethrough.errors import SetupError
from ridethrough.policy import Budget, RetryPolicy
from ridethrough.runtime.threads import THREADS

commands = typer.Typer()


@commands.command()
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
    steps = postgresql.install(subscribers_ready)
    if print_sql:
        sys.stdout.write("".join(f"{command.sql.decode()};\n" for command in steps))
        return
    driver = open_driver(url)
    client = driver.new_client(THREADS, pool_size=1, ledger=False)
    lease = Lease(client)
    try:
        line, _ = drive(lease.ready(Budget(RetryPolicy(timeout=10), client.now())))
        if error := drive(line.exchange(steps, committing=True)).error:
            raise error
    except psycopg.Error as error:
        raise SetupError(f"The ledger was not installed: {error}") from error
    finally:
        lease.release()
        drive(client.close())
    print(f"The ledger is installed in {driver.address}.")
