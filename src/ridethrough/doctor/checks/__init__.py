"""The judgements, each written once for every database. A check says OK only of what it saw."""

from ridethrough.doctor.checks import connections, hosts, ledger, replication, timeouts, writes

CHECKS = [
    hosts.reachable,
    hosts.one_primary,
    hosts.poolers,
    writes.accepted,
    writes.replicated,
    replication.successors,
    replication.standbys,
    replication.synchrony,
    ledger.usable,
    connections.in_use,
    connections.budget,
    timeouts.policy,
    timeouts.http,
    hosts.unseen,
]
