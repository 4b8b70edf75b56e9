"""Who answers, and as what."""

from collections.abc import Iterable, Iterator

from ridethrough.doctor.facts import Cluster, Host
from ridethrough.doctor.findings import Code, Finding, Level
from ridethrough.doctor.plan import Plan


def names(hosts: Iterable[Host]) -> str:
    return " and ".join(host.name for host in hosts)


def reachable(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    for host in cluster.absent:
        if host.refuses_login:
            yield Finding(
                Level.CRITICAL,
                Code.LOGIN_REFUSED,
                f"{host.name} refuses this login, so the application cannot use it: {host.error}",
                "Check the URL's user, password, database and TLS options, and that host's access rules.",
                host.name,
            )
        else:
            yield Finding(
                Level.WARNING,
                Code.HOST_DOWN,
                f"{host.name} cannot be reached: {host.error}",
                "Start it or open the way to it. If it is gone for good, take it out of the URL.",
                host.name,
            )
    if not cluster.absent:
        yield Finding(Level.OK, Code.HOSTS, "Every host in the URL answers.")


def one_primary(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    clusters = {host.server.cluster: host for host in cluster.hosts if host.server and host.server.cluster}
    if len(clusters) > 1:
        yield Finding(
            Level.CRITICAL,
            Code.MIXED_CLUSTERS,
            f"{names(clusters.values())} belong to different clusters, so every call raises SetupError.",
            "List only one primary and its standbys in a URL.",
        )
    for host in cluster.having("read-only"):
        yield Finding(
            Level.WARNING,
            Code.DEMOTED,
            f"{host.name} is read-only and follows no primary, so it neither serves nor keeps up.",
            f"If it should be the primary, make it writable. If not: {cluster.remedies.rejoin}",
            host.name,
        )
    if (primary := cluster.primary) is None:
        yield _no_primary(cluster)
    elif len(clusters) <= 1:
        yield from _rivals(cluster, primary)


def _no_primary(cluster: Cluster) -> Finding:
    if not cluster.wants_primary and cluster.having("standby"):
        return Finding(
            Level.UNKNOWN,
            Code.NO_PRIMARY,
            "This URL is for reading, and none of its hosts is the primary.",
            "Run the doctor on the URL that the application writes to.",
        )
    return Finding(
        Level.CRITICAL,
        Code.NO_PRIMARY,
        "No host in the URL answers as a writable primary, so calls wait and then fail.",
        "Start the primary, promote a standby, or add the present primary to the URL.",
    )


def _rivals(cluster: Cluster, primary: Host) -> Iterator[Finding]:
    for rival in cluster.having("primary"):
        if rival is primary:
            continue
        if rival.is_presumed:
            message = f"{names([rival, primary])} are both writable, so every call raises SetupError."
            remedy = f"If {rival.name} is a standby, make it read-only. If it was promoted, stop the other."
        elif rival.timeline == primary.timeline:
            message = (
                f"{names([rival, primary])} are both primaries on timeline {primary.timeline}. Their data is "
                "diverging, and every call raises SetupError."
            )
            remedy = f"Choose one. For the other: {cluster.remedies.rejoin}"
        else:
            message = (
                f"{rival.name} is a former primary (timeline {rival.timeline}) that still takes writes, "
                f"beside {primary.name} (timeline {primary.timeline}). A client that reaches only it uses it."
            )
            remedy = cluster.remedies.rejoin
        yield Finding(Level.CRITICAL, Code.TWO_PRIMARIES, message, remedy, rival.name)
    if ahead := [host for host in cluster.standbys if (host.timeline or 0) > (primary.timeline or 0)]:
        yield Finding(
            Level.CRITICAL,
            Code.STALE_PRIMARY,
            f"{primary.name} is on timeline {primary.timeline}, but {ahead[0].name} has followed a newer "
            f"primary, on timeline {ahead[0].timeline}. What is written now goes to a former primary.",
            f"Bring the newer primary into the URL. For {primary.name}: {cluster.remedies.rejoin}",
            primary.name,
        )


def poolers(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    for host in cluster.hosts:
        if host.via == "pooler":
            yield Finding(
                Level.NOTE,
                Code.POOLER,
                f"{host.name} is a pooler. Commits are settled through it, but session settings may not "
                "last, and a message lost on the way is noticed only by TCP's timeouts.",
                "Put a deadline() around calls, set defaults on the account instead of in on_connect, and "
                "have the failover repoint the pooler.",
                host.name,
            )


def unseen(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    """One finding for each remedy, since one grant usually shows everything."""
    hidden: dict[str, list[str]] = {}
    for host in cluster.hosts:
        for what, remedy in host.unseen:
            hidden.setdefault(remedy, []).append(f"on {host.name}, {what}")
    for remedy, things in hidden.items():
        yield Finding(Level.UNKNOWN, Code.NOT_SEEN, f"Could not see: {'; '.join(things)}.", remedy)
