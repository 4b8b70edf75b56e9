"""The findings, summed up."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace

from ridethrough.doctor.checks import CHECKS
from ridethrough.doctor.facts import Cluster, Host
from ridethrough.doctor.findings import Code, Finding, Level
from ridethrough.doctor.plan import Plan

EXIT_STATUS = {Level.OK: 0, Level.WARNING: 1, Level.CRITICAL: 2, Level.UNKNOWN: 3}
"""As Nagios and its descendants read them."""


@dataclass(frozen=True)
class Report:
    cluster: Cluster
    results: list[Finding]
    """Worst first, down to the checks that passed."""

    @property
    def status(self) -> Level:
        counted = (each.level for each in self.results if not each.ignored and each.level in EXIT_STATUS)
        return next(counted, Level.OK)

    @property
    def outlook(self) -> str:
        """What would happen if the primary died now."""
        cluster, found = self.cluster, {each.code for each in self.results if each.level is not Level.OK}
        if (primary := cluster.primary) is None:
            return "No primary was found."
        if found & {Code.TWO_PRIMARIES, Code.STALE_PRIMARY, Code.MIXED_CLUSTERS}:
            return "The hosts disagree about which is the primary. Settle that before any failover."
        if Code.READ_ONLY in found:
            return f"This account's writes to {primary.name} fail already."
        if not cluster.standbys:
            if primary.followers is None:
                return f"If {primary.name} died now, whether a standby would take over could not be seen."
            if Code.SINGLE_ADDRESS in found:
                return f"If {primary.name} died now, calls would wait for that address to lead to a standby."
            return f"If {primary.name} died now, no host in the URL could take over, and calls would fail."
        if Code.FILTERED in found:
            return f"If {primary.name} died now, acknowledged commits could be lost: not all are replicated."
        if Code.STANDBY_UNWRITABLE in found:
            return f"If {primary.name} died now, a standby could be promoted on which writes would fail."
        diverged = {each.host for each in self.results if each.code is Code.DIVERGED}
        lags = [
            (host.standby.unreceived, host.name)
            for host in cluster.standbys
            if host.standby and host.standby.unreceived.is_known and host.name not in diverged
        ]
        if not lags:
            return f"If {primary.name} died now, what a standby would lose could not be seen."
        lag, best = min(lags, key=lambda each: (each[0].bytes or 0, each[0].transactions or 0))
        opening = f"If {primary.name} died now, calls would wait for a standby to be promoted."
        sync = primary.synchrony
        # The standby that confirmed the last commits may be one that is away, or not in the URL.
        is_cut_off = any(each.code is Code.NOT_REPLICATING and each.host == best for each in self.results)
        has_them = not lag.is_behind or not (cluster.absent or is_cut_off or Code.STANDBY_NOT_IN_URL in found)
        if sync and sync.required and not sync.has_given_up and has_them:
            certainty = "would be" if sync.is_certain and Code.NOT_SEEN not in found else "should be"
            return f"{opening} No acknowledged commit {certainty} lost, if that is the most advanced one."
        if lag.is_behind:
            return f"{opening} The most advanced, {best}, would lose {lag}."
        return f"{opening} {best} has everything at this instant, but commits in flight could be lost."

    def as_json(self) -> dict[str, object]:
        def having(*levels: Level) -> list[dict[str, object]]:
            return [asdict(each) for each in self.results if each.level in levels]

        return {
            "status": self.status,
            "outlook": self.outlook,
            "hosts": [_host_as_json(host) for host in self.cluster.hosts],
            "findings": having(Level.CRITICAL, Level.WARNING, Level.UNKNOWN, Level.NOTE),
            "skipped": having(Level.SKIPPED),
            "passed": having(Level.OK),
        }


def judge(cluster: Cluster, plan: Plan, ignore: Collection[Code] = ()) -> Report:
    results = [
        replace(finding, ignored=finding.code in ignore and finding.level is not Level.OK)
        for check in CHECKS
        for finding in check(cluster, plan)
    ]
    return Report(cluster, sorted(results, key=lambda finding: list(Level).index(finding.level)))


def _host_as_json(host: Host) -> dict[str, object]:
    standby = host.standby
    return {
        "host": host.name,
        "role": host.role,
        "timeline": host.timeline,
        "version": host.basics and host.basics.version,
        "via": host.via,
        "receiving": standby and standby.is_receiving,
        "unreceived": standby and standby.unreceived._asdict(),
        "unapplied": standby and standby.unapplied._asdict(),
        "error": host.error,
    }
