"""How the doctor's report looks in a terminal."""

import re

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ridethrough.doctor.findings import Level
from ridethrough.doctor.report import Report

_STYLES = {
    Level.CRITICAL: "bold red",
    Level.WARNING: "yellow",
    Level.UNKNOWN: "magenta",
    Level.NOTE: "cyan",
    Level.SKIPPED: "dim",
    Level.OK: "green",
}


def print_report(console: Console, report: Report) -> None:
    # Monitoring shows only the first line. No line is broken, so that a remedy can be copied or searched for.
    def line(*parts: str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    line((report.status.upper(), _STYLES[report.status]), ": ", _plain(report.outlook), "\n")
    if not console.is_terminal:
        console.width = max(console.width, 200)
    console.print(_hosts(report))
    line()
    for finding in report.results:
        label = ("ignored", "dim") if finding.ignored else (finding.level.value, _STYLES[finding.level])
        line((label[0].ljust(9), label[1]), (f"{finding.code}: ", "bold"), _plain(finding.message))
        if finding.remedy and not finding.ignored:
            line(" " * 9, ("Remedy: ", "dim"), _plain(finding.remedy))


def _hosts(report: Report) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("host", "role", "timeline", "server", "not received", "not applied"):
        table.add_column(heading, overflow="fold")
    for host in report.cluster.hosts:
        lags = (host.standby.unreceived, host.standby.unapplied) if host.standby else ("", "")
        role = f"{host.role}, via a {host.via}" if host.via else host.role
        timeline = host.timeline or ("not seen" if host.server else "")
        cells = (host.name, role, timeline, host.basics.version if host.basics else "", *lags)
        table.add_row(*(Text(_plain(str(cell))) for cell in cells))
    return table


def _plain(text: str) -> str:
    """A server's words must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)
