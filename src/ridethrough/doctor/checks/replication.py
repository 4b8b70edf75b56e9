"""Whether anything could take over, and what it would lack."""

from collections.abc import Iterator

from ridethrough.doctor.facts import Cluster, Follower, Host, Lag, Standby
from ridethrough.doctor.findings import Code, Finding, Level
from ridethrough.doctor.plan import Plan

_AS_GOOD_AS_NEVER = 3600.0
"""Seconds of stopped writes, by the end of which a person will have come."""


def successors(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if (primary := cluster.primary) is None:
        return
    if cluster.absent and not cluster.standbys:
        message = "No standby in the URL answers, so the application has none to move to."
        yield Finding(Level.CRITICAL, Code.NO_STANDBY, message, "Bring one back.")
        return
    if primary.followers is None:
        return
    if not primary.followers and not cluster.standbys:
        yield Finding(
            Level.CRITICAL,
            Code.NO_STANDBY,
            f"No standby follows {primary.name}, so nothing can take over.",
            "Add a standby, and list it in the URL. If the storage is replicated instead, out of the "
            "database's sight, pass --ignore no-standby.",
        )
        return
    count, suspects = _unlisted(cluster)
    if count <= 0:
        return
    listed = ", ".join(f"{each.name} at {each.address}" if each.address else each.name for each in suspects)
    which = listed if count == len(suspects) else f"{count} of {listed}"
    if len({host.server for host in cluster.hosts}) == 1 and (primary.via or primary.is_named):
        yield Finding(
            Level.UNKNOWN,
            Code.SINGLE_ADDRESS,
            f"The URL leads only to the primary, by way of a {primary.via or 'name'}. Whether that would "
            f"move to a standby ({which}) cannot be seen from here.",
            "List every host in the URL. Or prove that it moves with ridethrough drill --url, and then "
            "pass --ignore single-address.",
        )
    else:
        yield Finding(
            Level.WARNING if cluster.standbys else Level.CRITICAL,
            Code.STANDBY_NOT_IN_URL,
            f"The URL lacks a standby: {which}. If that were promoted, the application would not find it.",
            "Add it to the URL's hosts. If it is never promoted, or the URL's address moves with the "
            "primary, pass --ignore standby-not-in-url.",
        )


def _unlisted(cluster: Cluster) -> tuple[int, list[Follower]]:
    """By counting: a standby's name and address on its primary need not be anything that the URL has."""
    feeding = [host for host in (cluster.primary, *cluster.standbys) if host]
    followers = [follower for host in feeding for follower in host.followers or ()]
    # A host that is down or cut off may still be listed, until its primary notices.
    count = len(followers) - len(cluster.standbys) - len(cluster.absent)
    for host in cluster.standbys:
        if same := [each for each in followers if host.basics and each.name == host.basics.name]:
            followers.remove(same[0])
    return count, followers


def standbys(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    for host in cluster.standbys:
        if host.server and host.server.hindrance:
            message = f"{host.name} is {host.server.hindrance}. Until then it is not used as a primary."
            remedy = "If it was promoted, let it apply its log. If not, make it read-only."
            yield Finding(Level.CRITICAL, Code.HALF_PROMOTED, message, remedy, host.name)
        if host.standby:
            yield from _receiving(cluster, plan, host, host.standby)
            yield from _applying(cluster, plan, host, host.standby)


def _is_too_old(lag: Lag, plan: Plan) -> bool:
    return lag.is_behind and (lag.seconds is None or lag.seconds > plan.max_lag)


def _receiving(cluster: Cluster, plan: Plan, host: Host, standby: Standby) -> Iterator[Finding]:
    if (primary := cluster.primary) is None:
        return
    lag, remedies = standby.unreceived, cluster.remedies
    if standby.has_diverged:
        yield Finding(
            Level.CRITICAL,
            Code.DIVERGED,
            f"{host.name} has another history than the primary, {primary.name}, and must not be promoted.",
            f"Point it at the primary. If it will not follow: {remedies.rejoin}",
            host.name,
        )
    elif standby.is_receiving is False or (primary.followers == [] and standby.is_receiving):
        others = any(other.standby and other.standby.is_receiving for other in cluster.standbys)
        yield Finding(
            Level.WARNING if others and primary.followers else Level.CRITICAL,
            Code.NOT_REPLICATING,
            f"{host.name} receives nothing from the primary. Promoting it would lose what it lacks: {lag}.",
            remedies.reconnect,
            host.name,
        )
    elif _is_too_old(lag, plan):
        yield Finding(
            Level.WARNING,
            Code.LAG,
            f"{host.name} is behind, and promoting it would lose {lag}.",
            "Check the network to it, its disk, and the primary's rate of writes. --max-lag sets the limit.",
            host.name,
        )
    elif standby.omission or primary.omission:
        return  # its position in the log says nothing of what it has
    elif lag.is_known and standby.is_receiving:
        yield Finding(Level.OK, Code.LAG, f"{host.name} is receiving, and lacks {lag}.", host=host.name)
    elif not (host.unseen or primary.unseen):
        message = f"Could not see how far {host.name} is behind: it follows another server than the primary."
        yield Finding(
            Level.UNKNOWN, Code.NOT_SEEN, message, "Turn on GTIDs, which every server shares.", host.name
        )


def _applying(cluster: Cluster, plan: Plan, host: Host, standby: Standby) -> Iterator[Finding]:
    backlog = f"what it has received and not applied: {standby.unapplied}"
    if standby.held_back:
        message = f"On {host.name}, {standby.held_back}. A failover must wait for {backlog}."
        yield Finding(Level.WARNING, Code.APPLY_LAG, message, cluster.remedies.resume, host.name)
    elif _is_too_old(standby.unapplied, plan) and cluster.primary:
        yield Finding(
            Level.WARNING,
            Code.APPLY_LAG,
            f"A failover to {host.name} must wait for {backlog}.",
            "Look for long queries that hold it up there, and for a slow disk. --max-lag sets the limit.",
            host.name,
        )


def synchrony(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if not cluster.primary or (sync := cluster.primary.synchrony) is None:
        return
    remedies = cluster.remedies
    counts = (
        f"Commits wait for {sync.required} of the standbys, and {sync.ready} can confirm ({sync.setting})."
    )
    if not sync.required:
        yield Finding(
            Level.WARNING,
            Code.ASYNCHRONOUS,
            f"Commits wait for no standby ({sync.setting}), so a failover can lose acknowledged ones.",
            f"{remedies.make_synchronous} To accept the loss, pass --ignore asynchronous.",
        )
    elif sync.has_given_up:
        yield Finding(
            Level.CRITICAL,
            Code.FALLS_BACK,
            f"Commits should wait for a standby, but the primary has given up waiting ({sync.setting}).",
            f"Bring a standby back. {remedies.never_give_up}",
        )
    elif sync.gives_up_after < _AS_GOOD_AS_NEVER:
        yield Finding(
            Level.WARNING,
            Code.FALLS_BACK,
            f"After {sync.gives_up_after:g} s without a standby's answer, commits are acknowledged anyway "
            f"({sync.setting}). A primary that is cut off and then replaced loses those.",
            remedies.never_give_up,
        )
    elif sync.ready < sync.required:
        remedy = "Bring a standby back, or correct the setting. Turning it off trades safety for service."
        yield Finding(Level.CRITICAL, Code.WRITES_STOPPED, f"No write can finish now. {counts}", remedy)
    elif sync.ready == sync.required:
        yield Finding(
            Level.WARNING,
            Code.NO_SPARE_STANDBY,
            f"Losing one standby stops all writes. {counts}",
            "Add a standby that counts too. If a manager such as Patroni swaps another in by itself, pass "
            "--ignore no-spare-standby.",
        )
    elif sync.is_certain:
        yield Finding(Level.OK, Code.SYNCHRONOUS, f"Writes outlast the loss of one standby. {counts}")
