"""What the engine needs from a framework and its driver."""

from collections.abc import Callable
from typing import Any, Protocol

from ridethrough.dialects.base import Text
from ridethrough.engine.catalogue import Catalogue
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Link, Statement, Status


class Work(Protocol):
    """One statement that a framework wants to run."""

    sql: Any
    params: Any
    template: bytes
    text: Text
    is_plain: bool
    """It is one `execute` on an ordinary cursor, so a link may send it itself."""

    def cursor(self) -> Any:
        """The driver's cursor, made anew if the connection has been replaced."""

    def run(self) -> None:
        """Run it as the framework would have."""

    def note_filled(self) -> None:
        """The cursor has its result: take its rows now, if they could not be read later."""


class GuestStatement(Statement, Protocol):
    def deliver(self, result: Any) -> None: ...


class GuestLink(Link, Protocol):
    connection: Any
    catalogue: Catalogue | None
    """Set by its guest, for a link that sees the statements on the driver's own connection."""
    undoes_settings: bool
    """Whether a rollback undoes SET."""

    @property
    def commits_alone(self) -> bool:
        """Whether the driver must send COMMIT itself, so that nothing can travel with it."""

    @property
    def begins_by_itself(self) -> bool:
        """Whether the driver sends BEGIN before any statement, even one that the framework does not see."""

    @property
    def bars_ledger(self) -> bool:
        """The session has locked some tables, and may use no other."""

    def mode(self) -> Options | None:
        """The transactions that the driver is set to begin, or None for autocommit."""

    def driver_status(self) -> Status:
        """The status as the driver last saw it, even if we have cut the socket since."""

    def bind(self, work: Work, with_commands: bool) -> GuestStatement: ...
    async def call(self, operation: Callable[[], object]) -> None:
        """Run one of the driver's own waits, so that `cut` can end it."""

    def sent_sql(self, work: Work) -> bytes: ...
    def carried_over(self) -> list[bytes]:
        """SQL that gives a replacement what this session had come to know by itself."""

    def forget_prepared(self) -> None: ...
