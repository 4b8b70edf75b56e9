"""What `Database` needs from a driver, beyond the engine's `Link`."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from ridethrough.dialects.base import Dialect, Text
from ridethrough.engine.client import Client
from ridethrough.engine.ports import Dial, Endpoint, Link, Statement, Wanted
from ridethrough.engine.transaction import Transaction
from ridethrough.runtime.base import SocketRuntime
from ridethrough.runtime.process import reset_after_fork, shared_gate
from ridethrough.runtime.threads import THREADS

Rows = Sequence[Sequence[Any]]
Written = tuple[int, list[Any]]
"""How many rows, and a tuple for each if any column was to be returned."""


class Watch(Protocol):
    def __call__(
        self, operation: Callable[[], Awaitable[Any]], text: Text | None = None, /
    ) -> Awaitable[Any]:
        """Run a wait of the driver's own. `text` is its statement's, if the link can see that."""


class Address(Protocol):
    """Its `str` has no password."""

    @property
    def hosts(self) -> list[Endpoint]: ...
    @property
    def wanted(self) -> Wanted: ...
    def url(self) -> str:
        """With no login at all."""


class Driver(NamedTuple):
    address: Address
    dialect: Dialect
    login: Hashable
    """Equal for drivers that can share a gate."""
    dialler: Callable[[SocketRuntime], Dial]

    def new_client(self, runtime: SocketRuntime, **options: Any) -> Client:
        address, dialect = self.address, self.dialect
        gate = shared_gate(self.login, address.hosts, address.wanted, dialect, self.dialler(THREADS))
        client = Client(gate, dialect, self.dialler(runtime), runtime, public_url=address.url(), **options)
        reset_after_fork(client)
        return client


class NativeStatement(Statement, Protocol):
    def for_each(self, rows: list[Any]) -> Sequence["NativeStatement"]:
        """What runs it once with each row's parameters."""

    def for_queue(self) -> "NativeStatement":
        """It is sent later, and nobody wants its result."""

    def as_cursor(self, number: int) -> "NativeStatement":
        """Its rows wait for the dialect's `fetch`."""

    def rowcount(self, result: Any) -> int: ...
    def lastrowid(self, result: Any) -> int | None: ...
    def rows(self, result: Any, row_factory: Any, limit: int | None = None) -> list[Any]: ...
    def value(self, result: Any) -> Any: ...


class Target(Protocol):
    """A table and some of its columns."""

    async def write(
        self, transaction: Transaction, rows: Rows, conflict: Sequence[str], returning: Sequence[str]
    ) -> Written: ...


class NativeLink(Link, Protocol):
    connection: Any

    def encode(self, sql: Any, params: Any) -> NativeStatement: ...
    def target(self, table: Sequence[str], columns: Sequence[str]) -> Target: ...
    def use_row_factory(self, row_factory: Any) -> None: ...
    def finish_set_up(self) -> None:
        """`on_connect` has run."""

    def lend(self, watch: Watch, autocommit: bool) -> None:
        """The program has the driver's connection until `take_back`."""

    def take_back(self, keep_changes: bool = False) -> None: ...
    def unguarded_connection(self) -> Any: ...
