"""Whether this account's writes work, would reach a standby, and would work there."""

from collections.abc import Iterator

from ridethrough.doctor.facts import Cluster
from ridethrough.doctor.findings import Code, Finding, Level
from ridethrough.doctor.plan import Plan


def accepted(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if not cluster.wants_primary:
        return
    primary = cluster.primary
    now = primary.write_barrier if primary else None
    if primary and now:
        message = f"Writes fail now on {primary.name}: {now.cause}."
        yield Finding(Level.CRITICAL, Code.READ_ONLY, message, now.remedy, primary.name)
    for host in cluster.standbys:
        if (barrier := host.write_barrier) and barrier != now:  # a role's setting is mended once for all
            message = f"Writes would fail on {host.name} after its promotion: {barrier.cause}."
            yield Finding(Level.CRITICAL, Code.STANDBY_UNWRITABLE, message, barrier.remedy, host.name)


def replicated(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if (primary := cluster.primary) and (omission := primary.omission):
        message = (
            f"{primary.name} keeps writes from its standbys, so a failover loses them: {omission.cause}."
        )
        yield Finding(Level.CRITICAL, Code.FILTERED, message, omission.remedy, primary.name)
    for host in cluster.standbys:
        if host.standby and (omission := host.standby.omission):
            message = f"{host.name} misses writes, so promoting it would lose them: {omission.cause}."
            yield Finding(Level.CRITICAL, Code.FILTERED, message, omission.remedy, host.name)
