"""A PostgreSQL primary with streaming standbys."""

from collections.abc import Mapping
from typing import Any

from ridethrough.lab.base_cluster import BaseCluster
from ridethrough.lab.binaries import POSTGRESQL, version_of
from ridethrough.lab.node import Node, url_for
from ridethrough.lab.processes import wait_until


class Cluster(BaseCluster[Node]):
    """PostgreSQL servers, running when it is made and gone when it is closed."""

    _protocol = "postgresql"

    @property
    def version(self) -> str:
        return version_of(POSTGRESQL)

    def url_via(self, *hosts: Any, database: str = "postgres") -> str:
        return url_for([host.port for host in hosts], self.password, database)

    def wait_for_standbys(self) -> None:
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

    def _new_node(self, name: str, settings: Mapping[str, object]) -> Node:
        return Node(self, name, self.password, settings)

    def _create(self) -> None:
        self.primary.create()
        for node in self.nodes[1:]:
            self.rejoin(node)

    def _rebuild(self, node: Node) -> None:
        node.copy(self.primary)
        self._require_standby(self.primary)

    def _is_replicating(self) -> bool:
        return bool(self.primary.query("SELECT FROM pg_stat_replication"))
