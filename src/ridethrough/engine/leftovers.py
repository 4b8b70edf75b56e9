"""Work that a rollback leaves in place: a write to a table that cannot roll back, or a procedure's commit.

To tell the second, a mark on another slot, the canary, goes in before the call. Whatever commits or undoes
the work does the same to it.
"""

from collections.abc import Sequence
from typing import cast

from ridethrough.dialects.base import CanaryDialect, Command, Receipt
from ridethrough.engine.client import Client
from ridethrough.engine.line import Line
from ridethrough.engine.settle import settle, unknown
from ridethrough.engine.slots import Book, Slot
from ridethrough.errors import Error
from ridethrough.policy import involves_doubt

_PARTLY_SAVED = "_ridethrough_partly_saved"


def is_partly_saved(error: BaseException) -> bool:
    return hasattr(error, _PARTLY_SAVED)


class Leftovers:
    """Of one transaction, which makes this only once it has cause to."""

    def __init__(self, client: Client) -> None:
        self.reason = ""
        """Why some of the work may be saved, once that is known."""
        self._client = client
        self._dialect = cast(CanaryDialect, client.dialect)
        self._slots = client.ledger.canaries
        self._canary: tuple[Slot, Receipt] | None = None

    def note_lasting_write(self) -> None:
        self.reason = "it used a table that cannot roll back, or a procedure whose commits cannot be watched"

    def set_canary(self, book: Book, receipt: Receipt) -> tuple[Command, Command]:
        """What marks it, and what checks afterwards that it has not been rolled back."""
        if self._canary is None:
            slot = self._slots.take(book, self._client.now())
            self._canary = slot, receipt._replace(slot=slot.id, count=slot.acked + 1)
        return self._dialect.canary(self._canary[1]), self._dialect.require_canary(self._canary[1])

    def before_commit(self) -> Sequence[Command]:
        """The mark again, in case a savepoint or a procedure undid it."""
        return [self._dialect.canary(self._canary[1])] if self._canary else []

    def note_commit(self, line: Line) -> None:
        if self._canary:
            self._slots.acknowledge(self._canary[0], line.server, self._client.now())
            self._slots.give_back(self._canary[0])

    async def inquire(self, line: Line | None, timeout: float) -> None:
        """After the rollback. `line` is the transaction's own, if that still works."""
        canary, self._canary = self._canary, None
        if canary and not self.reason and await self._may_have_committed(*canary, line, timeout):
            self.reason = "a procedure committed it part of the way through"

    def explain(self, raised: Exception, was_lost: bool) -> Exception:
        """The error to go on with."""
        if not self.reason or involves_doubt(raised) or is_partly_saved(raised):
            return raised
        if was_lost:
            doubt = unknown(self._client, None, f"its connection was lost, and {self.reason}")
            doubt.__cause__ = raised
            return doubt
        setattr(raised, _PARTLY_SAVED, True)
        raised.add_note(f"Part of this transaction may be saved, so it was not run again: {self.reason}.")
        return raised

    async def _may_have_committed(
        self, slot: Slot, receipt: Receipt, line: Line | None, timeout: float
    ) -> bool:
        try:
            reply = line and await line.exchange([self._dialect.counts([slot.id])])
            if not (line and reply) or reply.error:
                return (await settle(self._client, receipt, timeout))[0]
        except Error:
            return True
        if line.link.row(reply.results[0])[0] != str(slot.acked):
            return True
        self._slots.give_back(slot)
        return False
