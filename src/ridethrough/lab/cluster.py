"""A primary with streaming standbys."""

import secrets
from collections.abc import Mapping
from typing import Any

from ridethrough.errors import UsageError
from ridethrough.lab.node import Node, url_for
from ridethrough.lab.processes import Workspace, wait_until
from ridethrough.lab.relay import Relay


class Cluster(Workspace):
    """Running when it is made, and gone when it is closed.

    With `synchronous`, commits wait for one standby whenever the primary has been given any.
    """

    def __init__(
        self, standbys: int = 1, *, synchronous: bool = True, settings: Mapping[str, object] | None = None
    ) -> None:
        super().__init__()
        self.password = secrets.token_hex(12)
        self.synchronous = synchronous
        with self.closing_on_error():
            self.nodes = [
                Node(self, f"node{n + 1}", self.password, settings or {}) for n in range(standbys + 1)
            ]
            self.primary = self.nodes[0]
            self.standbys: list[Node] = []
            self.primary.create()
            for node in self.nodes[1:]:
                self.rejoin(node)

    @property
    def url(self) -> str:
        """Every node, in a fixed order."""
        return self.url_via(*self.nodes)

    def url_via(self, *hosts: Any, database: str = "postgres") -> str:
        """A URL for these nodes, relays or proxies."""
        return url_for([host.port for host in hosts], self.password, database)

    def relay(self, node: Any = None) -> Relay:
        """A relay in front of a node, by default the primary. It closes with the cluster."""
        return self._cleanup.enter_context(Relay((node or self.primary).port))

    def promote(self, standby: Node | None = None) -> Node:
        """Promote a standby, by default the one that has received most. The old primary is left as it is."""
        running = [node for node in self.standbys if node.is_up]
        if not running:
            raise UsageError("No standby is running. Call rejoin(node) on a former primary first.")
        standby = standby or max(
            running, key=lambda node: node.value("SELECT pg_last_wal_receive_lsn() - '0/0'")
        )
        followers = [node for node in running if node is not standby]
        if followers:
            self._require_standby(standby)
        standby.promote()
        self.primary, self.standbys = standby, followers
        for node in followers:
            node.follow(standby)
        return standby

    def fail_over(self) -> Node:
        """Kill the primary and promote a standby."""
        self.primary.kill()
        return self.promote()

    def switch_over(self) -> Node:
        """Stop the primary cleanly, promote a standby, and bring the old primary back as a standby."""
        old = self.primary
        old.stop()
        self.promote()
        self.rejoin(old)
        return self.primary

    def rejoin(self, node: Node) -> None:
        """Make a node a standby of the present primary, from a fresh copy."""
        node.copy(self.primary)
        self.standbys = [*(other for other in self.standbys if other is not node), node]
        self._require_standby(self.primary)
        self.wait_for_standbys()

    def cut_replication(self) -> None:
        for node in self.standbys:
            node.follow(None)
        wait_until(lambda: not self.primary.query("SELECT FROM pg_stat_replication"), "replication to stop")

    def restore_replication(self) -> None:
        for node in self.standbys:
            node.follow(self.primary)
        self.wait_for_standbys()

    def wait_for_standbys(self) -> None:
        """Until every running standby has replayed all that the primary has written so far."""
        position = self.primary.value("SELECT pg_current_wal_flush_lsn()")
        caught_up = """SELECT count(*) FROM pg_stat_replication
            WHERE state = 'streaming' AND replay_lsn >= %s AND (sync_state <> 'async' OR NOT %s)"""
        expected = sum(node.is_up for node in self.standbys)
        wait_until(
            lambda: self.primary.value(caught_up, (position, self.synchronous)) >= expected,
            "standbys to catch up",
        )

    def _require_standby(self, node: Node) -> None:
        if self.synchronous:
            names = ", ".join(other.name for other in self.nodes if other is not node)
            node.configure(synchronous_standby_names=f"ANY 1 ({names})")
