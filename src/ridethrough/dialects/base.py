"""What the engine needs to know of a database, and the values that the two exchange."""

import enum
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
    tidy_up: bytes = b""
    """Restores a setting that it changes, should it fail half way."""
    named: bool = False
    """Its row has each column's name before its value."""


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
    commits: bool = False
    """The server commits before it, as MySQL does for DDL."""
    may_commit: bool = False
    """It runs code that is free to commit or roll back."""
    names: frozenset[str] = frozenset()
    """What it may refer to, where only the catalogue can tell what that does."""


class Fault(enum.Enum):
    """Errors that the engine answers in a way of their own."""

    CONFLICT = enum.auto()
    """Only running the whole transaction again helps, even if a savepoint caught it."""
    LOCK_TIMEOUT = enum.auto()
    UNDONE = enum.auto()
    """A procedure rolled back the work that came before it."""
    UNKNOWN_NAME = enum.auto()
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

    cluster: str = field(compare=False)
    """Empty while it cannot be told."""
    started: str
    timeline: int | None
    """None on a standby."""
    writable: bool
    presumed: bool = field(default=False, compare=False)
    """The timeline is what it would be if this server was promoted, and not just left writable."""
    is_unrecorded: bool = field(default=False, compare=False)
    """The ledger has yet to be told of that timeline."""
    node: str = field(default="", compare=False)
    """The same across its restarts, where that can be told."""
    hindrance: str = field(default="", compare=False)
    """Why it is not a primary, where that is not plain."""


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


class Orphan(NamedTuple):
    """A transaction whose client has gone."""

    tag: str
    backend: int | None


class Effect(enum.Flag):
    """What naming a table, view or routine can do, beyond what the statement's text shows."""

    NONE = 0
    WRITES = enum.auto()
    LASTS = enum.auto()
    """A write to it stays even if its transaction is rolled back."""


Ask = Callable[[Command], Awaitable[Row]]
Commands = Sequence[Command]


class Dialect(Protocol):
    SYSTEM: str
    """OpenTelemetry's name for the database."""
    RETRIES: bool
    """False: every policy is ignored, and each error reaches the caller."""
    STREAMS: bool
    """False: an open cursor would block writers, so a stream is read whole."""
    LEDGER_FORMAT: int
    """0 for none. Any other is a promise to be a `LedgerDialect`."""

    @property
    def read_text(self) -> Callable[[bytes], Text]: ...
    async def effects(self, ask: Ask, names: frozenset[str]) -> Mapping[str, Effect]:
        """Of those of a text's `names` that have any."""

    def fault(self, error: BaseException) -> Fault | None: ...
    def server_answered(self, error: BaseException) -> bool: ...
    def confirms_rollback(self, error: BaseException) -> bool:
        """Whether this answer to COMMIT, on a live connection, proves that nothing was committed."""

    COMMIT: Command
    ROLLBACK: Command
    READ_GUARD: Commands
    """Fails with Fault.WROTE if the transaction has written. Empty where text and `effects` tell."""
    BAR_COMMIT: Commands
    """Makes any COMMIT fail until UNBAR_COMMIT. Empty where the link does the refusing."""
    UNBAR_COMMIT: Commands

    def around_read(self, may_write: bool) -> tuple[Commands, Commands]:
        """Before and after a lone query, so that it fails with Fault.WROTE instead of writing."""

    def begin(self, isolation: str | None, read_only: bool | None, deferrable: bool) -> Command: ...
    def label(self, application: str, tag: str) -> Commands:
        """Show the tag for as long as this transaction lasts."""

    def savepoint(self, number: int) -> Command: ...
    def release(self, number: int) -> Command: ...
    def rollback_to(self, number: int) -> Command: ...
    def fetch(self, cursor: int, rows: int) -> Command: ...
    def close_cursor(self, cursor: int) -> Command: ...
    async def isolation(self, ask: Ask) -> str | None:
        """The level of a transaction that was begun without one, if that can be told."""

    async def role(self, ask: Ask) -> Role: ...
    async def is_still_standby(self, ask: Ask) -> bool:
        """A cheaper `role`, for a server known to be a standby."""

    async def activity(self, ask: Ask, recent: float) -> Activity: ...
    def evict(self, orphans: Sequence[Orphan]) -> Sequence[Commands]:
        """Round trips that end these transactions. Each may fail without harm."""

    def claim(self, place: tuple[str, str], fingerprint: str, seconds: float, wait: bool) -> Command:
        """Answers with new and the key's owner, replay and the result (both in hex), mismatch or busy."""

    def complete(self, owner: str, place: tuple[str, str], result: bytes) -> Command: ...
    def advance(
        self, place: tuple[str, str], move: tuple[int, str, int, str], seconds: float | None
    ) -> Command:
        """Answers whether the batch moved, and its position, digest and whether it had finished before."""

    def after_chunk(self, place: tuple[str, str]) -> Commands:
        """Where something can commit half a chunk, `advance` answers "half" until this has committed too."""


class LedgerDialect(Dialect, Protocol):
    """Booleans in answers are "t" and "f"."""

    FIND_LEDGER: Command

    def hello(self, server: Server) -> Command:
        """Answers with the ledger's identity, its format and the server's time in milliseconds."""

    def install(self, subscribers_ready: bool = False) -> list[Command]: ...
    def mark(self, receipt: Receipt) -> Command:
        """Where a link hears every answer, it says whether it marked: a read-only transaction cannot."""

    def seal(self, receipt: Receipt) -> list[Command]:
        """A whole transaction, whose last command but one answers with the slot's final count."""

    def counts(self, slots: Sequence[str]) -> Command:
        """Answers with each slot's count, in order, separated by commas; empty where unknown."""

    def tidy(self, retired: Sequence[str]) -> list[Command]: ...
    def prune(self, keep_seconds: float, limit: int) -> list[Command]:
        """One round. Its last command but one answers with the slots and the keys that it deleted."""

    def remove(self) -> list[Command]: ...


class CanaryDialect(LedgerDialect, Protocol):
    """One whose texts can say `may_commit`."""

    def canary(self, receipt: Receipt) -> Command:
        """A mark that can be repeated, after which nothing commits by itself."""

    def require_canary(self, receipt: Receipt) -> Command:
        """Fails with Fault.UNDONE if the canary has been rolled back."""
