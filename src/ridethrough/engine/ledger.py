"""Keeping the ledger: installing it, counting lost commits, ending orphans and pruning.

These chores ride on callers' connections, between their transactions.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from typing import cast

from ridethrough.dialects.base import Command, Dialect, LedgerDialect, Orphan, Server
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Reply, Status
from ridethrough.engine.reporter import Reporter
from ridethrough.engine.slots import Book, Slot, Slots
from ridethrough.errors import Error, SetupError
from ridethrough.events import CommitsLost
from ridethrough.transient import classify

log = logging.getLogger("ridethrough")

_RECHECK_MISSING = 10.0
_KEYS_BETWEEN_CHORES = 1000
_PURGE_EVERY = 3600.0
_TIDY_AT_MOST_EVERY = 10.0


class Ledger:
    def __init__(
        self, dialect: Dialect, reporter: Reporter, now: Callable[[], float], enabled: bool, public_url: str
    ) -> None:
        self.enabled = enabled and bool(dialect.LEDGER_FORMAT)
        self.dialect = cast(LedgerDialect, dialect)  # with no ledger there is no receipt, and so no use of it
        self._reporter = reporter
        self._now = now
        self._public_url = public_url
        self.start_afresh()

    def start_afresh(self) -> None:
        self.slots = Slots()
        self.canaries = Slots()
        self._lock = threading.Lock()
        self._book: Book | None = None
        self._keys = 0
        self._stamp: str | None = None
        self._audited: Server | None = None
        self._orphans: list[tuple[Server, Orphan]] = []
        self._tidied_at = -math.inf
        self._chores_at = -math.inf

    def book_if_ready(self, line: Line, now: float) -> Book | None:
        """The book for this line, if `open` has nothing to do."""
        if line.ledger_stamp is not None:
            self._compare_stamp(line)
        book = self._book
        if book and now < self._chores_at and not self._orphans and book.server == line.server:
            return book
        return None

    def book_for(self, line: Line) -> Book | None:
        book = self._book
        return book if book and book.server == line.server else None

    async def open(self, line: Line) -> Book:
        await self._evict(line)
        now, book = self._now(), self._book
        if not book or book.server != line.server or self._is_worth_rechecking(book, now):
            book = self._book = await self._greet(line)
        if book.identity:
            await self._audit(line, book)
            if now - self._tidied_at > _PURGE_EVERY or self.slots.has_expired(now):
                await self.tidy(line)
        self._chores_at = now + _TIDY_AT_MOST_EVERY
        return book

    def _compare_stamp(self, line: Line) -> None:
        """Once for each new line: a test run, say, drops its database and makes another of the same name."""
        stamp, line.ledger_stamp = line.ledger_stamp, None
        if self._stamp is not None and stamp != self._stamp:
            self.recheck()
        self._stamp = stamp

    def note_key(self) -> None:
        """Each round of chores deletes more expired keys than were made since the last."""
        self._keys += 1
        if self._keys % _KEYS_BETWEEN_CHORES == 0:
            self._chores_at = self._tidied_at = -math.inf

    def recheck(self) -> None:
        self._book = None

    def orphan(self, slot: Slot, line: Line) -> None:
        """The slot's transaction may live on in the server, holding locks that a rerun would wait for."""
        slot.reusable = False
        self._orphans.append((line.server, Orphan(slot.tag, line.backend)))

    async def tidy(self, line: Line, leaving: bool = False) -> None:
        self._tidied_at = now = self._now()
        retired = [slot for each in (self.slots, self.canaries) for slot in each.pop_expired(now, leaving)]
        if retired or not leaving:
            await self._try(line, self.dialect.tidy(retired))

    def missing(self, book: Book) -> SetupError:
        self.recheck()
        return SetupError(
            f"A write needs ridethrough's ledger, and {book.problem}\n"
            f"Have the database's owner run: ridethrough install '{self._public_url}'\n"
            "Or pass ledger=False, and handle CommitUnknown when the reply to a COMMIT is lost."
        )

    def _is_worth_rechecking(self, book: Book, now: float) -> bool:
        return not book.identity and now - book.checked_at >= _RECHECK_MISSING

    async def _greet(self, line: Line) -> Book:
        dialect, server = self.dialect, line.server
        if not self.enabled or not server.writable:
            return Book(server, math.inf)
        if (await line.ask(dialect.FIND_LEDGER))[0] != "t":
            self._stamp = None
            if self._audited == server:
                self.slots.forget_commits()  # dropped by hand: its rows are gone, and no commit is lost
            elif not server.cluster and (lost := self.slots.forget_commits()):
                self._reporter.emit(CommitsLost(lost, str(line.endpoint)))  # not even the ledger had arrived
            if error := (await self._try(line, dialect.install())).error:
                return Book(server, self._now(), problem=f"it could not be installed: {_words(error)}")
        reply = await self._try(line, [dialect.hello(server)])
        if reply.error:
            return Book(server, self._now(), problem=f"it cannot be used: {_words(reply.error)}")
        identity, version, server_ms = line.link.row(reply.results[0])
        if int(version or 0) < dialect.LEDGER_FORMAT:
            return Book(server, self._now(), problem=f"the installed one has the older format {version}.")
        now = self._now()
        return Book(server, now, identity, clock_offset_ms=int(server_ms or 0) - now * 1000 + 1)

    async def _evict(self, line: Line) -> None:
        with self._lock:
            orphans, self._orphans = self._orphans, []
        if here := [orphan for server, orphan in orphans if server == line.server]:
            try:
                for commands in self.dialect.evict(here):
                    await self._try(line, commands)
            except BaseException:
                self._orphans += orphans
                raise

    async def _audit(self, line: Line, book: Book) -> None:
        """After a failover or a restart, see whether every acknowledged commit is still there."""
        if self._audited == book.server:
            return
        acked = {slot: slot.acked for slot in self.slots.unconfirmed(book)}
        if acked:
            row = await line.ask(self.dialect.counts([slot.id for slot in acked]))
            lost = 0
            with self._lock:  # several callers may have asked at once
                for (slot, expected), found in zip(acked.items(), str(row[0]).split(","), strict=True):
                    missing = max(0, expected - int(found or expected) - slot.reported_lost)
                    slot.reported_lost += missing
                    slot.confirmed_on = book.server
                    lost += missing
            if lost:
                self._reporter.emit(CommitsLost(lost, str(line.endpoint)))
        self._audited = book.server

    async def _try(self, line: Line, commands: Sequence[Command]) -> Reply:
        """Run a chore that the server may refuse. Only trouble that concerns the caller is raised."""
        reply = await line.exchange(commands, committing=True)
        if reply.error:
            if isinstance(reply.error, Error) or (line.is_lost and classify(reply.error)):
                raise reply.error
            log.debug("A ledger chore was refused: %s", reply.error)
            if line.link.status() is not Status.IDLE and (
                error := (await line.exchange([self.dialect.ROLLBACK])).error
            ):
                raise error
        return reply


def _words(error: Exception) -> str:
    return " ".join(line for line in str(error).splitlines() if not line.startswith("CONTEXT"))
