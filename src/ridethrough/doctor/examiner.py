"""What the doctor asks of one kind of database."""

from typing import Any, ClassVar, Protocol

from ridethrough.doctor.facts import Basics, Flaw, Follower, Ledger, Remedies, Standby, Synchrony, Unseen


class Examiner(Protocol):
    """Reads one server, through the driver's own connection. Any method may raise the driver's error."""

    REMEDIES: ClassVar[Remedies]
    unseen: list[Unseen]
    """What the account's rights have hidden so far."""

    def __init__(self, connection: Any) -> None: ...
    def basics(self) -> Basics: ...
    def followers(self) -> list[Follower] | None: ...
    def synchrony(self) -> Synchrony: ...
    def ledger(self) -> Ledger: ...
    def omission(self) -> Flaw | None:
        """What keeps this session's writes out of a primary's log."""

    def write_barrier(self, position: Any) -> Flaw | None:
        """What stops this account's writes, or would after a promotion. The primary is given no position."""

    def position(self) -> Any:
        """The end of a primary's log."""

    def standby(self, position: Any) -> Standby:
        """Measured against a primary's position, or None if there is no primary."""
