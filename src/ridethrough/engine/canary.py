"""Finding out whether a procedure committed or rolled back the transaction that called it.

A mark on a second slot goes in before the call. Whatever commits or undoes the work does the same to it.
"""

from typing import cast

from ridethrough.dialects.base import CanaryDialect, Receipt
from ridethrough.engine.client import Client
from ridethrough.engine.line import Line
from ridethrough.engine.settle import settle
from ridethrough.engine.slots import Book
from ridethrough.errors import CommitUnknown


class Canary:
    def __init__(self, client: Client, book: Book, receipt: Receipt) -> None:
        self._client = client
        self._slots = client.ledger.canaries
        self._slot = slot = self._slots.take(book, client.now())
        self._receipt = receipt._replace(slot=slot.id, count=slot.acked + 1)
        dialect = cast(CanaryDialect, client.dialect)
        self.mark = dialect.canary(self._receipt)
        self.check = dialect.require_canary(self._receipt)

    def note_commit(self, line: Line) -> None:
        self._slots.acknowledge(self._slot, line.server, self._client.now())
        self._slots.give_back(self._slot)

    async def may_have_committed(self, line: Line | None, timeout: float) -> bool:
        """After the transaction has ended. `line` is its own, if that is still at hand."""
        if line:
            reply = await line.exchange([self._client.ledger.dialect.counts([self._receipt.slot])])
            if reply.error is None and line.link.row(reply.results[0])[0] == str(self._slot.acked):
                self._slots.give_back(self._slot)
                return False
            if reply.error is None:
                return True
        try:
            return (await settle(self._client, self._receipt, timeout))[0]
        except CommitUnknown:
            return True
