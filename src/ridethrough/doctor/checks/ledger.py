"""Whether this account's lost commits could be settled."""

import shlex
from collections.abc import Iterator

from ridethrough.doctor.facts import Cluster
from ridethrough.doctor.findings import Code, Finding, Level
from ridethrough.doctor.plan import Plan


def usable(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if not cluster.primary or (ledger := cluster.primary.ledger) is None:
        return
    install = f"Have the database's owner run: ridethrough install {shlex.quote(cluster.url)}"
    if not ledger.is_installed and ledger.obstacle:
        message = f"The ledger is missing, and {ledger.obstacle}, so every write raises SetupError."
        yield Finding(Level.CRITICAL, Code.LEDGER_MISSING, message, f"{ledger.remedy} {install}".strip())
    elif not ledger.is_installed:
        message = "The ledger is not installed yet. This account may install it, and will on first use."
        yield Finding(Level.NOTE, Code.LEDGER_MISSING, message, "None is needed.")
    elif ledger.obstacle:
        message = f"Writes fail, because the ledger cannot be used: {ledger.obstacle}."
        yield Finding(Level.CRITICAL, Code.LEDGER_UNUSABLE, message, ledger.remedy)
    elif ledger.hazard:
        message = f"The ledger could give a wrong answer about a lost commit, because {ledger.hazard}."
        yield Finding(Level.CRITICAL, Code.LEDGER_UNUSABLE, message, ledger.remedy)
    elif (ledger.format or 0) < cluster.ledger_format:
        message = f"The ledger has format {ledger.format}, and writes need {cluster.ledger_format}."
        yield Finding(Level.CRITICAL, Code.LEDGER_UNUSABLE, message, install)
    else:
        message = f"The ledger is installed, in format {ledger.format}, and this account may use it."
        yield Finding(Level.OK, Code.LEDGER, message)
