"""A drill on the user's own cluster, where the failover is theirs to trigger."""

import dataclasses
import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from ridethrough.deadlines import deadline
from ridethrough.drill.answers import duration
from ridethrough.drill.checkouts import OURS
from ridethrough.drill.databases import adapter_for
from ridethrough.drill.databases.base import Adapter, query
from ridethrough.drill.report import Expected, Limits, Report
from ridethrough.drill.run import Run
from ridethrough.drill.status import Show, Status
from ridethrough.drill.watch import Lookout
from ridethrough.errors import Error, SetupError
from ridethrough.native.blocking import Database
from ridethrough.policy import RetryPolicy

_EVERY = 0.1
_ORDERS_BEFORE = 12
_CHORE_WITHIN = 10.0
_OUTPUT_KEPT = 500
_PASSWORD = re.compile(
    r"""(://[^\s:/]*:)\S+(?=@)
    |((?:password|_pwd)["']?\s*[=:]\s*|--password\s+|\s-p|\s(?:-u|--user)[\s=]*[^\s:]+:)
     ('[^']*'|"[^"]*"|\S+)""",
    re.IGNORECASE | re.VERBOSE,
)
_PASSWORD_VARIABLES = ("PGPASSWORD", "MYSQL_PWD")
_HAS_TABLE = "SELECT 1 FROM information_schema.tables WHERE table_name = %s"


@dataclass(frozen=True)
class OwnCluster:
    url: str = field(repr=False)
    command: str | None = field(repr=False)
    wait: float
    """Seconds for the command and the failover together."""
    observe: float
    """Seconds of orders after the failover."""
    timeout: float
    """The retry policy's."""
    password_used: str = field(default="", repr=False)

    def masked(self, text: str) -> str:
        """For the terminal. No mask finds every password, so the command and its output enter no report."""
        known = {adapter_for(self.url).password(self.url), self.password_used}
        known |= {os.environ.get(name, "") for name in _PASSWORD_VARIABLES}
        for password in sorted(filter(None, known), key=len, reverse=True):
            text = text.replace(password, "***")
        return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


def run_on_own_cluster(own: OwnCluster, limits: Limits, show: Show) -> Report:
    adapter, table = adapter_for(own.url), f"ridethrough_drill_{secrets.token_hex(4)}"
    leftovers: list[str] = []
    warnings: list[str] = []
    with ExitStack() as stack:
        try:
            stack.enter_context(_scratch_table(own, adapter, table, show, leftovers, warnings))
            run = Run(adapter, [Lookout(host) for host in adapter.hosts(own.url)], table, _EVERY, show, stack)
            with closing(run.find_primary().host.connect()) as connection:
                own = dataclasses.replace(own, password_used=adapter.password_used(connection))
                if objection := adapter.objection(connection, table):
                    raise SetupError(objection)
            run.open_shop(OURS, own.url, RetryPolicy(timeout=own.timeout))
            run.begin()
        except adapter.errors as error:
            raise SetupError(f"The drill could not start: {own.masked(str(error))}") from None
        show(Status(f"Placing an order every {duration(_EVERY)} in the table {table}."))
        _play(own, run, show)
        report = run.report("own", "Failover of your own cluster", Expected(), limits)
        if len(writable := run.watch.writable()) > 1:
            warnings.append(
                f"The drill ended with {len(writable)} writable primaries: {' and '.join(writable)}. "
                "Any client that reaches the old one can write to it. Stop it, or make it a standby, now."
            )
            show(Status(f"WARNING: {warnings[0]}"))
    return dataclasses.replace(report, problems=report.problems + leftovers, warnings=warnings)


def _play(own: OwnCluster, run: Run, show: Show) -> None:
    for _ in range(_ORDERS_BEFORE):
        run.order_and_pause()
    if failed := next((call for call in run.shops[0].calls if call.error), None):
        raise SetupError(f"Writes fail already, so no failover was begun: {own.masked(str(failed.error))}")
    if run.watch.takeover:
        raise SetupError("The primary changed before the failover was begun. Is the address load-balanced?")
    with run.ordering():
        ends = run.now() + own.wait
        if own.command is None:
            run.mark(f"Trigger the failover now. Waiting up to {duration(own.wait)} for a new primary.")
        else:
            run.mark("The failover command is run.", "command")
            if problems := _run_command(own, own.command, run, show):
                run.problems += problems
                ends = min(ends, run.now() + own.observe)  # it may have done harm before it failed
        if run.wait(lambda: run.watch.takeover, ends - run.now()):
            run.done = 0.5
            run.wait(lambda: False, own.observe)
    run.done = 1.0
    run.wait_for_calls(2 * own.timeout + 1)  # settling a commit gets a timeout of its own


def _run_command(own: OwnCluster, command: str, run: Run, show: Show) -> list[str]:
    """Returns what went wrong, if anything did."""
    # A file and not a pipe, which a server started by the command would keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            has_ended = run.wait(lambda: process.poll() is not None, own.wait)
        finally:
            if process.poll() is None:
                _terminate(process.pid)
        if has_ended and process.returncode == 0:
            run.mark("The command has ended.")
            return []
        output.seek(0)
        said = " ".join(own.masked(output.read()).split())[-_OUTPUT_KEPT:]
    how = (
        f"ended with status {process.returncode}" if has_ended else f"was stopped after {duration(own.wait)}"
    )
    run.mark(f"The command {how}.")
    if said:
        show(Status(f"It said: {said}"))
    return [f"The failover command {how}."]


def _terminate(pid: int) -> None:
    shell = psutil.Process(pid)
    for process in [shell, *shell.children(recursive=True)]:
        with suppress(psutil.Error):
            process.terminate()


@contextmanager
def _scratch_table(
    own: OwnCluster, adapter: Adapter, table: str, show: Show, leftovers: list[str], warnings: list[str]
) -> Iterator[None]:
    drop = f"DROP TABLE IF EXISTS {table}"
    policy = RetryPolicy(timeout=min(own.timeout, _CHORE_WITHIN))
    # Open throughout, so that it knows the new primary from an old one that has come back.
    with Database(own.url, ledger=False, pool_size=1, policy=policy) as db:
        db.fetch_value("SELECT 1")  # an address that does not work leaves nothing to clean up
        try:
            db.execute(adapter.create_table.format(table=table), idempotent=True)
            yield
        finally:
            leftovers.append(f"The drill's table could not be removed. Run: {drop}")
            try:
                with suppress(Error, adapter.errors), deadline(_CHORE_WITHIN):
                    db.execute(drop, idempotent=True)
                    leftovers.clear()
            finally:  # also after a second Ctrl-C
                if leftovers:
                    show(Status(leftovers[0]))
                else:
                    _tell_where_it_remains(own, adapter, table, show, warnings)


def _tell_where_it_remains(
    own: OwnCluster, adapter: Adapter, table: str, show: Show, warnings: list[str]
) -> None:
    """The DROP reaches the primary and its standbys, and no old primary."""
    keeping, silent = [], []
    for host in adapter.hosts(own.url):
        try:
            with closing(host.connect()) as connection:
                if adapter.role(connection).is_writable and query(connection, _HAS_TABLE, [table]):
                    keeping.append(host.name)
        except adapter.errors:
            silent.append(host.name)
    said = f"The table {table} is removed{' from the primary' if silent else ''}."
    if keeping:
        said = (
            f"The drill's table remains on {' and '.join(keeping)}. "
            f"Unless that is rebuilt as a standby, run there: DROP TABLE IF EXISTS {table}"
        )
        warnings.append(said)
    show(Status(said))
    if silent:
        show(Status(f"It may remain on {' and '.join(silent)}, which did not answer."))
