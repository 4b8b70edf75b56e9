"""What the engine needs from a driver and from threads or asyncio.

The engine is `async def` throughout. Blocking front ends give it ports that never suspend.
"""

import enum
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol

from ridethrough.dialects.base import Command, Row, Text


class Endpoint(NamedTuple):
    """A host from the URL. `address` is None until a name has been resolved."""

    host: str
    port: int
    address: str | None = None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host or "the default socket"
        return f"{host}:{self.port}" if self.port else host


class Wanted(enum.Enum):
    """The kind of server that a URL asks for."""

    PRIMARY = "primary"
    STANDBY = "standby"
    READ_ONLY = "read-only"
    PREFER_STANDBY = "prefer-standby"
    ANY = "any"


class Status(enum.Enum):
    IDLE = enum.auto()
    OPEN = enum.auto()
    FAILED = enum.auto()
    """In a transaction that the server has rolled back."""
    BUSY = enum.auto()
    LOST = enum.auto()


class Statement(Protocol):
    """A user's SQL and parameters, ready for the link that encoded them."""

    @property
    def template(self) -> bytes:
        """The same for every run of the statement."""

    @property
    def text(self) -> Text: ...


class Reply(NamedTuple):
    results: list[Any]
    """One for each step that succeeded, so their number tells which step failed."""
    error: Exception | None = None
    unreplicated: bool = False
    """A COMMIT stopped waiting for the synchronous standby, and still reported success."""


class Link(Protocol):
    """One connection. Only `cut`, `is_starved`, `heard_at` and `hears_all` are used from other threads."""

    heard_at: float
    """When bytes last moved."""
    answers_all: bool
    """Whether every command's row comes back, or only the last's and those that say they answer."""
    wrote_unseen: bool
    """The driver has run what may be a write in this transaction, and the server cannot be asked."""

    @property
    def hears_all(self) -> bool:
        """False if bytes may have moved lately that `heard_at` does not show."""

    async def exchange(self, steps: Sequence[Command | Statement]) -> Reply:
        """Send the steps in one round trip. None runs after one that fails.

        Steps outside BEGIN and COMMIT form one transaction. The driver's errors are returned, not raised.
        """

    def row(self, result: Any) -> Row: ...
    def status(self) -> Status: ...
    def application_name(self) -> str: ...
    def holds(self, tag: str) -> bool:
        """Whether the open transaction is still the one that was labelled with this tag."""

    def identify(self, backend: int) -> bool:
        """Learn which backend answered, and say whether it is this link's own and not a pooler's."""

    def lost_error(self) -> Exception:
        """The driver's error for a connection that is gone."""

    def is_closed(self) -> bool: ...
    def has_input(self) -> bool: ...
    def is_starved(self) -> bool:
        """Whether a reply is due and none of it is coming in."""

    def cut(self) -> None:
        """Make the present wait, and any later one, fail as a lost connection."""

    def close(self, cancel: bool = False) -> None:
        """Close without waiting. `cancel` also asks the server to stop a running statement."""


Dial = Callable[[Endpoint, Callable[[], bool]], Awaitable[Link]]
"""Connect, within the connect timeout. Fails as timed out as soon as the function given returns true."""


class Signal(Protocol):
    def set(self) -> None:
        """End the present wait, or else the next one. Any thread may call this."""

    async def wait(self, seconds: float) -> None: ...


class Runtime(Protocol):
    def now(self) -> float: ...
    def signal(self) -> Signal: ...


class Background(Runtime, Protocol):
    """A runtime for work that belongs to no caller."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> None: ...
    async def resolve(self, host: str, port: int) -> list[str]: ...
