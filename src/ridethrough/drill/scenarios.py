"""The lab's scenarios."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ridethrough.drill import steps as do
from ridethrough.drill.report import Expected
from ridethrough.drill.steps import Step, orders, under_load


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    summary: str
    steps: Sequence[Step]
    expected: Expected = field(default_factory=Expected)
    synchronous: bool = True
    settings: Mapping[str, object] = field(default_factory=dict)
    behind_patroni: bool = False
    compare: bool = False
    """Whether the other two checkouts take part."""
    every: float = 0.04
    """Seconds from one order to the next."""


# fmt: off
COMPARISON = Scenario(
    "comparison", "Three checkouts, one failover",
    "Five replies to COMMIT are lost, and there is no primary for six seconds.",
    [*[orders(20), do.lose_reply] * 3, orders(20), do.kill, orders(60), do.promote,
     orders(30), do.lose_reply, orders(20), do.lose_reply, orders(10)],
    Expected(replies_lost=5), compare=True, every=0.1,
)

SCENARIOS = {scenario.name: scenario for scenario in [
    Scenario(
        "crash", "Crash and promote",
        "The primary is killed, and its synchronous standby is promoted.",
        [orders(20), under_load(do.kill), orders(25), under_load(do.promote), orders(20)],
    ),
    Scenario(
        "switchover", "Planned switchover",
        "The primary is shut down, replaced, and brought back as a standby.",
        [orders(15), under_load(do.stop), orders(8), under_load(do.promote, do.rejoin), orders(10)],
    ),
    Scenario(
        "frozen", "Frozen primary",
        "The primary hangs with its connections open, is replaced, and wakes up.",
        [orders(15), under_load(do.freeze, do.promote), orders(15), under_load(do.thaw), orders(15)],
    ),
    Scenario(
        "lost-replies", "Lost commit replies",
        "Five commits succeed, and their replies never arrive.",
        [orders(6), *[do.lose_reply, orders(6), do.finish_calls] * 5],
        Expected(takeover=False, replies_lost=5),
    ),
    Scenario(
        "async-loss", "Asynchronous loss",
        "Replication is cut, the primary dies, and 50 acknowledged orders vanish.",
        [orders(10), do.catch_up, do.cut_replication, orders(50), do.finish_calls, do.kill, orders(8),
         do.promote, orders(10)],
        Expected(lost=50), synchronous=False,
    ),
    Scenario(
        "sync-cut", "The same cut, with a synchronous standby",
        "The 50 orders wait instead of being acknowledged, and none is lost.",
        [orders(10), do.catch_up, do.cut_replication, orders(50), do.await_stalled_commits, do.kill,
         orders(8), do.promote, orders(10)],
    ),
    Scenario(
        "old-primary", "The old primary returns",
        "After a failover it comes back writable, is refused, and rejoins as a standby.",
        [orders(10), do.catch_up, do.kill, orders(8), do.promote, orders(12),
         under_load(do.revive, do.disconnect, do.await_refusal), orders(15), do.finish_calls, orders(3),
         under_load(do.rejoin), orders(8)],
        Expected(refusal=True), synchronous=False,
    ),
    Scenario(
        "storm", "Connection storm",
        "500 callers wait for a new primary that has only five connections to spare.",
        [orders(10), do.crowd_standby(leaving=5), do.kill, do.burst(500), orders(8), do.promote, orders(10),
         do.finish_calls, do.disperse, orders(8)],
        settings={"max_connections": 30},
    ),
    Scenario(
        "patroni", "Patroni behind HAProxy",
        "Patroni switches over, and the client knows only HAProxy's address. PostgreSQL only.",
        [orders(20), under_load(do.patroni_switchover), orders(20)],
        behind_patroni=True,
    ),
]}
# fmt: on
