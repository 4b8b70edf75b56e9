"""A transaction that a framework begins and ends."""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from ridethrough.dialects.base import Text
from ridethrough.engine.guests.ports import GuestLink, Work
from ridethrough.engine.guests.unit import current_unit, refuse_stray_write
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Status
from ridethrough.engine.transaction import Phase, Transaction
from ridethrough.errors import Error

_NAMES_LEDGER = re.compile(r"\bridethrough\b")


link_of: Callable[[Line], GuestLink] = attrgetter("link")


class GuestTransaction(Transaction):
    """The framework's rules hold: the server answers a statement after an error, and savepoints are SQL."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.line.application = self.line.link.application_name().removesuffix(self.slot.tag)
        self.settings: list[bytes] = []
        self._marks_early = False
        self.has_work = False
        """Some statement in it has succeeded."""
        if unit := current_unit():
            unit.transactions.append(self)

    def adopt(self) -> None:
        """The driver began this transaction, out of our sight."""
        self.phase, self.sent, self.has_work = Phase.OPEN, True, True
        self.label()

    def label(self, prefix: str = "") -> None:
        if self.line.link.status() is not Status.FAILED:
            self.pending += self.dialect.label(self.line.application, prefix + self.slot.tag)

    @property
    def marked(self) -> bool:  # type: ignore[override]
        # The label is set together with the mark, so whatever undoes one undoes the other.
        link = link_of(self.line)
        return link.commits_alone and link.holds("+" + self.slot.tag)

    def before_statement(self, sql: bytes, text: Text) -> None:
        super().before_statement(sql, text)
        commits_alone = link_of(self.line).commits_alone
        self._marks_early = text.writes and commits_alone and not self.doom and not self.marked
        if self._marks_early and (receipt := self.receipt()):
            self.pending.append(self.client.ledger.dialect.mark(receipt))
            self.label("+")

    def expect_write(self) -> None:
        refuse_stray_write()
        super().expect_write()

    def require_usable(self) -> None:
        if self.doom and (self.line.is_lost or isinstance(self.doom, Error)):
            raise self.doom

    def check_intact(self, cause: Exception | None = None) -> None:
        """The guest looks before each step instead, and lets the framework carry on."""

    async def run(self, work: Work, strict: bool) -> None:
        self.require_usable()
        link = link_of(self.line)
        statement = link.bind(work, with_commands=not self.sent or (work.text.writes and link.commits_alone))
        try:
            (result,) = await self.execute(statement)
        except Exception as error:
            # An early mark and the statement fail as one string; only the mark's errors name the ledger.
            if self._marks_early and _NAMES_LEDGER.search(str(error).partition("\n")[0]):
                self.note_ledger_error(error)
            raise
        self.has_work = True
        statement.deliver(result)
        if self.doom and not (strict and self.needs_rerun(self.doom)):
            self.doom = None  # that was a rollback to a savepoint
