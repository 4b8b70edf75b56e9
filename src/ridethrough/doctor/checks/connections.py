"""Whether every process would get its connections, on whichever host is the primary."""

from collections.abc import Iterator

from ridethrough.doctor.facts import Cluster, Host, Limit
from ridethrough.doctor.findings import Code, Finding, Level
from ridethrough.doctor.plan import Plan

_NEARLY_FULL = 0.9


def _limits(cluster: Cluster) -> list[tuple[Host, Limit]]:
    hosts = [host for host in (cluster.primary, *cluster.standbys) if host]
    return [(host, limit) for host in hosts if host.basics for limit in host.basics.limits]


def in_use(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    for host, limit in _limits(cluster):
        if limit.taken and limit.taken + 1 >= _NEARLY_FULL * limit.allowed:  # with the doctor's own
            yield Finding(
                Level.WARNING,
                Code.CONNECTIONS_IN_USE,
                f"{host.name} has {limit.taken} of the {limit.allowed} connections allowed by {limit.name}.",
                "Raise that limit, shrink the pools, or end connections that have leaked.",
                host.name,
            )


def budget(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if plan.processes is None:
        remedy = "Pass --processes, counted over all machines, and --pool-size."
        yield Finding(Level.SKIPPED, Code.CONNECTION_BUDGET, "The connection budget was not checked.", remedy)
        return
    needed = plan.processes * (plan.pool_size + 1)  # the one more asks the server what it is
    need = f"{plan.processes} x ({plan.pool_size} + 1) = {needed} connections"
    # After a failover, the primary's other clients move too.
    moving = {limit.name: limit for host, limit in _limits(cluster) if host is cluster.primary}
    tightest: dict[str, tuple[int, Host, Limit]] = {}
    for host, limit in _limits(cluster):
        others = limit.taken_by_others or 0
        if host is not cluster.primary and limit.name in moving:
            others += moving[limit.name].taken_by_others or 0
        if host.name not in tightest or limit.allowed - others < tightest[host.name][0]:
            tightest[host.name] = (limit.allowed - others, host, limit)

    for room, host, limit in tightest.values():
        has = f"{limit.allowed} by {limit.name}, less {limit.allowed - room} for other clients"
        message = f"The application needs {need}, and {host.name} has room for {max(room, 0)} ({has})."
        if host.via == "pooler":
            message = f"The application needs {need}, and the limits of the pooler at {host.name} are hidden."
            yield Finding(
                Level.UNKNOWN, Code.CONNECTION_BUDGET, message, cluster.remedies.pooler_limits, host.name
            )
        elif needed > room:
            fitting = room // plan.processes - 1
            smaller = f"Lower pool_size to {fitting}" if fitting > 0 else "Run fewer processes"
            remedy = f"{smaller}, raise that limit by {needed - room}, or put a pooler in front."
            yield Finding(Level.WARNING, Code.CONNECTION_BUDGET, message, remedy, host.name)
        elif limit.taken_by_others is not None:
            yield Finding(Level.OK, Code.CONNECTION_BUDGET, message, host=host.name)
