"""A MariaDB or MySQL primary with GTID standbys."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ridethrough.lab.base_cluster import BaseCluster
from ridethrough.lab.binaries import version_of
from ridethrough.lab.mysql.flavors import choose
from ridethrough.lab.mysql.node import MySQLNode, url_for
from ridethrough.lab.processes import wait_until


class MySQLCluster(BaseCluster[MySQLNode]):
    """MariaDB or MySQL servers, running when it is made and gone when it is closed.

    With `synchronous`, replication is semi-synchronous and never falls back.
    """

    _protocol = "mysql"

    def __init__(
        self,
        standbys: int = 1,
        *,
        synchronous: bool = True,
        settings: Mapping[str, object] | None = None,
        flavor: str | None = None,
    ) -> None:
        self._flavor = choose(flavor)
        self.flavor = self._flavor.name
        super().__init__(standbys, synchronous=synchronous, settings=settings)

    @property
    def version(self) -> str:
        return version_of(self._flavor.distribution)

    def url_via(self, *hosts: Any, database: str = "lab") -> str:
        return url_for([host.port for host in hosts], self.password, database, self.flavor)

    def promote(self, standby: MySQLNode | None = None) -> MySQLNode:
        old = self.primary
        promoted = super().promote(standby)
        old.configure_next_start(**{self._flavor.waits_for_standby: False})
        return promoted

    def wait_for_standbys(self) -> None:
        position = self.primary.written()
        running = [node for node in self.standbys if node.is_up]
        wait_until(lambda: all(node.is_receiving for node in running), "standbys to connect")
        if self.synchronous:
            wait_until(lambda: self.primary.acknowledging_standbys() >= len(running), "semi-synchrony")
        for node in running:
            node.wait_until_applied(position)

    def _new_node(self, name: str, settings: Mapping[str, object]) -> MySQLNode:
        return MySQLNode(self, name, self.password, settings, self._flavor)

    def _create(self) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda node: node.create(standby=node is not self.primary), self.nodes))
        self.standbys = self.nodes[1:]
        if self.standbys:
            self._require_standby(self.primary)
            self.restore_replication()

    def _rebuild(self, node: MySQLNode) -> None:
        """The copy is made by replaying the binary log, which every node has from its beginning."""
        node.create(standby=True)
        self._require_standby(self.primary)  # first, as MariaDB's standby asks only when it connects
        node.follow(self.primary)

    def _require_standby(self, node: MySQLNode) -> None:
        if self.synchronous:
            if node is not self.primary:  # or its applier would wait for standbys that it does not have yet
                node.apply_relay_log()
            node.configure(**{self._flavor.waits_for_standby: True})

    def _is_replicating(self) -> bool:
        return any(node.is_up and node.is_receiving for node in self.standbys)
