"""A primary with standbys, of any database, and the ways to change which is which."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

from ridethrough.errors import UsageError
from ridethrough.lab.base_node import BaseNode
from ridethrough.lab.processes import Workspace, wait_until
from ridethrough.lab.relay import Protocol, Relay

N = TypeVar("N", bound=BaseNode)


class BaseCluster(Workspace, ABC, Generic[N]):
    """Running when it is made, and gone when it is closed.

    With `synchronous`, commits wait for one standby whenever the primary has been given any.
    """

    _protocol: ClassVar[Protocol]

    def __init__(
        self, standbys: int = 1, *, synchronous: bool = True, settings: Mapping[str, object] | None = None
    ) -> None:
        if standbys < 0:
            raise UsageError(f"standbys must be 0 or more, not {standbys}.")
        super().__init__()
        self.password = secrets.token_hex(12)
        self.synchronous = synchronous
        with self.closing_on_error():
            self.nodes = [self._new_node(f"node{n + 1}", settings or {}) for n in range(standbys + 1)]
            self.primary = self.nodes[0]
            self.standbys: list[N] = []
            self._create()

    @property
    def url(self) -> str:
        """Every node, in a fixed order."""
        return self.url_via(*self.nodes)

    def relay(self, node: Any = None) -> Relay:
        """A relay in front of a node, by default the primary. It closes with the cluster."""
        return self._cleanup.enter_context(Relay((node or self.primary).port, protocol=self._protocol))

    def promote(self, standby: N | None = None) -> N:
        """Promote a standby, by default the one that has received most. The old primary is left as it is."""
        running = [node for node in self.standbys if node.is_up]
        if not running:
            raise UsageError("No standby is running. Call rejoin(node) on a former primary first.")
        standby = standby or max(running, key=lambda node: node.received())
        followers = [node for node in running if node is not standby]
        if followers:
            self._require_standby(standby)
        standby.promote()
        self.primary, self.standbys = standby, followers
        for node in followers:
            node.follow(standby)
        return standby

    def fail_over(self) -> N:
        """Kill the primary and promote a standby."""
        self.primary.kill()
        return self.promote()

    def switch_over(self) -> N:
        """Stop the primary cleanly, promote a standby, and bring the old primary back as a standby."""
        old = self.primary
        old.stop()
        self.promote()
        self.rejoin(old)
        return self.primary

    def rejoin(self, node: N) -> None:
        """Make a node a standby of the present primary, from a fresh copy."""
        if node is self.primary:
            raise UsageError(f"{node.name} is the primary. Call promote() before it rejoins.")
        self._rebuild(node)
        self.standbys = [*(other for other in self.standbys if other is not node), node]
        self.wait_for_standbys()

    def cut_replication(self) -> None:
        for node in self.standbys:
            node.follow(None)
        wait_until(lambda: not self._is_replicating(), "replication to stop")

    def restore_replication(self) -> None:
        for node in self.standbys:
            node.follow(self.primary)
        self.wait_for_standbys()

    @property
    @abstractmethod
    def version(self) -> str:
        """Such as "PostgreSQL 15.18"."""

    @abstractmethod
    def url_via(self, *hosts: Any, database: str = ...) -> str:
        """A URL for these nodes, relays or proxies."""

    @abstractmethod
    def wait_for_standbys(self) -> None:
        """Until every running standby has replayed all that the primary has written so far."""

    @abstractmethod
    def _new_node(self, name: str, settings: Mapping[str, object]) -> N: ...

    @abstractmethod
    def _create(self) -> None:
        """Start every node for the first time."""

    @abstractmethod
    def _rebuild(self, node: N) -> None:
        """Discard a node's data, and start it as a standby that the primary counts on."""

    @abstractmethod
    def _require_standby(self, node: N) -> None:
        """In a synchronous cluster, make this node's commits wait for a standby."""

    @abstractmethod
    def _is_replicating(self) -> bool: ...
