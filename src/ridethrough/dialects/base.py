"""What the engine needs to know of a database, and the values that the two exchange."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

Row = Sequence[str | None]
"""The first row of a command's result, as text."""


class Command(NamedTuple):
    """One of our own statements."""

    name: str
    sql: bytes
    params: tuple[bytes, ...] = ()
    recurs: bool = False
    """The same text is sent often, so it is worth preparing."""
    answers: bool = False
    """Its row is needed even when other commands follow it."""


class Text(NamedTuple):
    """What a user's SQL plainly does. Only the server can prove that it wrote nothing."""

    writes: bool = False
    is_query: bool = False
    """A single SELECT or the like, which a cursor can hold."""
    is_script: bool = False
    """Several statements in one string."""
    controls_transaction: bool = False
    copies: bool = False
    """It sends or receives data outside its result, which only the driver's own call can do."""
    session_state: str | None = None
    """The words that set state which outlives the transaction."""
    may_set_state: bool = False
    """That depends on a parameter."""
    redefines: bool = False
    """It may change a table, and with it the types that prepared statements have inferred."""
    undoes: bool = False
    """It goes back to a savepoint."""


class Fault(enum.Enum):
    """Errors that the engine answers in a way of their own."""

    CONFLICT = enum.auto()
    """Only running the whole transaction again helps, even if a savepoint caught it."""
    STALE_PLAN = enum.auto()
    READ_ONLY = enum.auto()
    CROWDED = enum.auto()
    """The server is well, and has no connection to spare."""
    NEEDS_AUTOCOMMIT = enum.auto()
    WROTE = enum.auto()
    """The read guard found a write."""
    SLOT_REFUSED = enum.auto()
    STALE_SERVER = enum.auto()
    NO_LEDGER = enum.auto()
    TOO_BIG = enum.auto()
    """It ran out of time or room, which less work at once may not."""
    SAME_ROW_TWICE = enum.auto()


@dataclass(frozen=True)
class Server:
    """One run of one server process. A restart or a promotion makes another."""

    cluster: str
    started: str
    timeline: int | None
    """None on a standby."""
    writable: bool


class Role(NamedTuple):
    """A new connection's first answer."""

    server: Server
    backend: int
    ledger_stamp: str | None
    """Differs once the database or its ledger has been dropped and made again."""


class Activity(NamedTuple):
    """What a server is doing for this role."""

    working: frozenset[int]
    """The backends that are running a statement, or were a moment ago."""
    blocked: frozenset[int]
    """Those of them that are waiting to send to their client, or to hear the rest of a request."""
    commits_stalled: bool
    """Commits are waiting for a synchronous standby that does not answer."""


class Receipt(NamedTuple):
    """All that is needed to ask whether one commit happened."""

    slot: str
    count: int  # type: ignore[assignment]
    """The slot's count if it did."""
    timeline: int
    ledger: str


class Dialect(Protocol):
    LEDGER_FORMAT: int

    def fault(self, error: BaseException) -> Fault | None: ...
    def server_answered(self, error: BaseException) -> bool: ...
    def confirms_rollback(self, error: BaseException) -> bool:
        """Whether this answer to COMMIT, on a live connection, proves that nothing was committed."""

    COMMIT: Command
    ROLLBACK: Command
    READ_GUARD: Command
    """Fails with Fault.WROTE if the transaction has written."""
    BAR_COMMIT: Command
    """Makes any COMMIT fail until UNBAR_COMMIT."""
    UNBAR_COMMIT: Command
    SHOW_ISOLATION: Command

    def begin(self, isolation: str | None, read_only: bool | None, deferrable: bool) -> Command: ...
    def label(self, application: str, tag: str) -> Command:
        """Show the tag for as long as this transaction lasts."""

    def savepoint(self, number: int) -> Command: ...
    def release(self, number: int) -> Command: ...
    def rollback_to(self, number: int) -> Command: ...
    def fetch(self, cursor: int, rows: int) -> Command: ...
    def close_cursor(self, cursor: int) -> Command: ...

    ROLE: Command
    STILL_STANDBY: Command
    """A cheaper ROLE, for a server known to be a standby. It answers with a boolean."""

    def read_role(self, row: Row) -> Role: ...
    def activity(self, recent: float) -> Command: ...
    def read_activity(self, row: Row) -> Activity: ...
    def is_true(self, row: Row) -> bool: ...

    FIND_LEDGER: Command
    HELLO: Command
    """Answers with the ledger's identity, its format and the server's time in milliseconds."""

    def install(self, subscribers_ready: bool = False) -> list[Command]: ...
    def mark(self, receipt: Receipt) -> Command:
        """Answers whether it marked: a read-only transaction cannot."""

    def seal(self, receipt: Receipt) -> list[Command]:
        """A whole transaction, whose last command but one answers with the slot's final count."""

    def evict(self, tags: Sequence[str]) -> list[Command]: ...
    def counts(self, slots: Sequence[str]) -> Command:
        """Answers with each slot's count, in order, separated by commas; empty where unknown."""

    def tidy(self, retired: Sequence[str]) -> list[Command]: ...

    def claim(self, place: tuple[str, str], fingerprint: str, seconds: float, wait: bool) -> Command:
        """Answers with new and the key's owner, replay and the result (both in hex), mismatch or busy."""

    def complete(self, owner: str, place: tuple[str, str], result: bytes) -> Command: ...
    def advance(
        self, place: tuple[str, str], move: tuple[int, str, int, str], seconds: float | None
    ) -> Command:
        """Answers whether the batch moved, and its position, digest and whether it had finished before."""
