"""All that the drills need to know of one kind of database."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ridethrough.native.blocking import Transaction

ANSWER_WITHIN = 1.0
"""Seconds after which a server that was asked for its role counts as silent."""
LOG_IN_WITHIN = 2

Connection = Any
"""The driver's own."""
Cluster = Any
"""One of the lab's clusters, which all have the same members."""


class Host(NamedTuple):
    name: str
    connect: Callable[[], Connection]
    """A plain connection in autocommit, whatever the server's role."""


class Role(NamedTuple):
    identity: str
    """Changes when another server takes over, also behind one name."""
    process: str
    """The same for one running server in one role, by whichever of its addresses it is reached."""
    is_writable: bool
    waiter: str | None
    """Names the commit that has waited longest for a synchronous standby, if any waits."""


class Adapter(Protocol):
    name: str
    errors: type[Exception]
    """The base of the driver's errors."""
    connection_errors: tuple[type[Exception], ...]
    """What a usual retry loop catches."""
    create_table: str
    insert: str
    select_rows: str
    """Gives client, number, id and when it was written. These three have a place for `{table}`."""
    seal: Any
    """What a relay knows ridethrough's question to the ledger by."""

    def new_cluster(self, synchronous: bool, settings: Mapping[str, object]) -> Cluster: ...

    def hosts(self, url: str) -> list[Host]: ...

    def password(self, url: str) -> str: ...

    def password_used(self, connection: Connection) -> str:
        """Wherever the driver found it: in the URL, the environment or a file."""

    def version(self, connection: Connection) -> tuple[str, str]:
        """The product's name and its number."""

    def role(self, connection: Connection) -> Role:
        """Raises one of `errors` if no answer comes within `ANSWER_WITHIN`."""

    def objection(self, connection: Connection, table: str) -> str | None:
        """Why writing to this new table would do harm."""

    def order(self, tx: Transaction, sql: str, values: tuple[str, int]) -> int:
        """Run `insert` through ridethrough, and return the new id."""

    def order_plainly(self, connection: Connection, sql: str, values: tuple[str, int]) -> int:
        """The same with the driver alone, as one transaction."""

    def connect_to_primary(self, url: str) -> Connection:
        """As an application does without ridethrough: the first host that is writable."""

    def pool(self, url: str) -> AbstractContextManager[Callable[[], AbstractContextManager[Connection]]]:
        """The usual source of connections for a retry loop."""

    def kill_a_connection(self, node: Any) -> int:
        """End one of ridethrough's connections from the server's side. Returns how many were ended."""


def query(connection: Connection, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []
