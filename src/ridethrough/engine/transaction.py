"""One attempt at one transaction: begin, before a statement, on an error. `commit.py` ends it.

Whoever owns the control flow, a retry loop of ours or a framework's hooks, calls these same steps.
Our own commands wait in `pending` and travel with the next statement, which saves their round trips.
"""

import enum
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ridethrough.dialects.base import Command, Effect, Fault, Receipt, Row, Text
from ridethrough.engine.client import Lease
from ridethrough.engine.leftovers import Leftovers
from ridethrough.engine.line import Line
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Reply, Statement, Status, Wanted
from ridethrough.engine.slots import Book
from ridethrough.errors import Error, UsageError
from ridethrough.policy import RetryPolicy
from ridethrough.transient import Transient, classify, diagnose

if TYPE_CHECKING:
    from ridethrough.engine.savepoints import Savepoint

T = TypeVar("T")
Hook = Callable[[], object]


class Phase(enum.Enum):
    NEW = enum.auto()
    OPEN = enum.auto()
    COMMITTED = enum.auto()
    ROLLED_BACK = enum.auto()


class Transaction:
    doom: Exception | None = None
    """Why this attempt cannot commit, even if the body caught it."""
    wrote = False
    queries = 0
    """A hash of the statements that looked like reads."""
    sent = False
    is_ending = False
    """The body has returned, and a task that it left behind must add nothing."""
    lent = False
    """The body has the driver's connection, so we do not see all its SQL."""
    barred = False
    marked = False
    escaped = False
    """Some of its work may be saved already, so it must not run again."""
    leftovers: Leftovers | None = None
    maybe_committed = False
    """It is declared idempotent, and the reply to its COMMIT was lost."""
    slot_refused = False
    reruns_free = False
    """It failed for a reason of our own making."""
    open_claims = 0
    savepoint: "Savepoint | None" = None
    _numbers = 0

    def __init__(
        self, lease: Lease, line: Line, book: Book, policy: RetryPolicy, options: Options, attempt: int = 1
    ) -> None:
        self.lease = lease
        self.line = line
        self.book = book
        self.policy = policy
        self.options = options
        self.attempt = attempt
        self.phase = Phase.NEW
        self.is_open = lease.in_transaction = line.in_transaction = True
        self.hooks: list[Hook] = []
        self.pending: list[Command | Statement] = []
        self.queued: list[Text] = []
        """Of the statements among them."""
        self.client = client = lease.client
        self.dialect = client.dialect
        self.slot = client.ledger.slots.take(book, client.now())

    def begin(self) -> None:
        self.require_usable()
        if self.phase is Phase.NEW:
            self.phase = Phase.OPEN
            options = self.options
            self.pending += (
                self.dialect.begin(options.isolation, options.read_only, options.deferrable),
                *self.dialect.label(self.line.application, self.slot.tag),
            )

    def before_statement(self, sql: bytes, text: Text) -> None:
        if text.controls_transaction:
            raise UsageError(
                "BEGIN, COMMIT and ROLLBACK are ridethrough's to send. Put the statements in a "
                "@db.transactional function: returning commits, and raising rolls back."
            )
        if text.commits:
            raise UsageError(
                "This statement cannot be part of a transaction: the server would commit first, or refuse "
                "it. Run it on the database, outside any transactional function."
            )
        if text.writes:
            self.expect_write()
        elif not self.wrote:
            self.queries = hash((self.queries, sql))
        self.begin()

    def expect_write(self) -> None:
        if self.book.problem and not (self.options.idempotent or self.options.read_only):
            raise self.client.ledger.missing(self.book)
        self.wrote = True

    async def effect_of(self, text: Text) -> Effect:
        self.require_usable()
        if text.redefines:
            self.client.catalogue.forget()
        if not text.names or self.options.read_only or self.doom:
            return Effect.NONE
        return await self.client.catalogue.effect_of(text.names, self._ask_aside)

    async def look_into(self, text: Text) -> Sequence[Command]:
        """Take in what the catalogue says of a statement. Returns what must follow it, even if it fails."""
        had_written, effect = self.wrote, await self.effect_of(text)
        if effect and (text.writes or Effect.WRITES in effect):
            self.wrote = True
            if Effect.LASTS in effect:
                self._note_lasting_write()
        if not text.may_commit or self.doom:
            return ()
        self.expect_write()
        self.begin()
        if (receipt := self.receipt()) is None:
            self._note_lasting_write()  # with no ledger, nothing can tell
            return ()
        self.leftovers = self.leftovers or Leftovers(self.client)
        mark, check = self.leftovers.set_canary(self.book, receipt)
        self.pending.append(mark)
        return [check] * had_written

    def _note_lasting_write(self) -> None:
        if not (self.options.idempotent or self.options.read_only):
            self.leftovers = self.leftovers or Leftovers(self.client)
            self.leftovers.note_lasting_write()

    async def ask(self, command: Command) -> Row:
        return self.line.link.row((await self.execute(command))[0])

    async def _ask_aside(self, command: Command) -> Row:
        """A question that need not wait for BEGIN."""
        self._require_line_free()
        try:
            return await self.line.ask(command)
        except Exception as error:
            self.fail(error)
        except BaseException:
            self.interrupted()
            raise

    async def execute(self, statement: Statement | Command, then: Sequence[Command] = ()) -> list[Any]:
        """Send a statement through the link. Returns its result, and those of the commands after it."""
        if isinstance(statement, Command):
            self.begin()
            return (await self.send([statement, *then])).results[-1 - len(then) :]
        return await self.execute_all([statement], then)

    async def execute_all(self, statements: Sequence[Statement], then: Sequence[Command] = ()) -> list[Any]:
        """The same for several runs of one statement."""
        first = statements[0]
        text = first.text
        afterwards = await self.look_into(text) if text.names or text.may_commit else ()
        self.before_statement(first.template, text)
        if text.is_script:
            await self.flush()
        try:
            return (await self.send([*statements, *then])).results[-len(statements) - len(then) :]
        finally:
            self.pending += afterwards

    def queue(self, statement: Statement) -> None:
        """Send it with the next round trip, which may be the commit's."""
        text = statement.text
        if text.is_script or text.may_commit:
            raise UsageError("queue takes one statement that cannot commit by itself. Use execute.")
        self.before_statement(statement.template, text)
        self.expect_write()
        self.pending.append(statement)
        self.queued.append(text)

    async def take_pending(self) -> tuple[list[Command | Statement], int]:
        """The steps that are waiting, and how many must succeed for every queued statement to have."""
        needed = 0
        if self.queued:
            for text in set(self.queued):
                if text.names:
                    await self.look_into(text)
            self.queued = []
            needed = max(
                (n for n, step in enumerate(self.pending, 1) if not isinstance(step, Command)), default=0
            )
        pending, self.pending, self.sent = self.pending, [], True
        return pending, needed

    def fail_queued(self, error: Exception) -> NoReturn:
        """Whoever gets this error did not send its statement, so catching it must not lose that one."""
        if not self.line.is_lost:
            error.add_note("This is the error of a statement that was queued earlier.")
            self.doom = self.doom or error
        self.fail(error)

    async def run_foreign(self, operation: Callable[[], Awaitable[T]], text: Text | None = None) -> T:
        """Let the driver do something of its own inside this transaction. `text` is its SQL's, if seen."""
        if text:
            afterwards = await self.look_into(text)
            self.before_statement(b"", text)
            try:
                return await self.run_foreign(operation)
            finally:
                self.pending += afterwards
        if self.doom and (self.escaped or isinstance(self.doom, Error)):
            raise self.doom
        await self.flush()
        self.sent = True
        try:
            result = await self.line.watch(operation)
        except Exception as error:
            self.check_intact(error)
            self.fail(error)
        except BaseException:
            self.interrupted()
            raise
        if self.doom and self.line.link.status() is Status.OPEN and not self.needs_rerun(self.doom):
            self.doom = None  # the driver went back to a savepoint of its own
        self.check_intact()
        return result

    def lend(self) -> None:
        """The body has the driver's connection. We cannot see its SQL, so the server must stop a COMMIT."""
        self.begin()
        self.lent = True
        if not self.barred:
            self.barred = True
            self.pending += self.dialect.BAR_COMMIT

    async def flush(self) -> None:
        if self.pending and self.line.link.status() is not Status.BUSY:
            await self.send([])

    async def send(self, steps: list[Command | Statement]) -> Reply:
        self._require_line_free()
        pending, needed = await self.take_pending()
        try:
            reply = await self.line.exchange([*pending, *steps])
        except Exception as error:
            self.doom = error
            raise
        except BaseException:
            self.interrupted()
            raise
        if reply.error is not None:
            (self.fail_queued if len(reply.results) < needed else self.fail)(reply.error)
        self.check_intact()
        return reply

    def _require_line_free(self) -> None:
        if self.line.waiting_since is not None:
            self.misuse("A transaction runs one statement at a time. Finish each before starting the next.")

    def receipt(self) -> Receipt | None:
        """What to ask the ledger about this commit. A read-only transaction can leave no mark there."""
        if not self.book.identity or self.options.read_only:
            return None
        return Receipt(self.slot.id, self.slot.acked + 1, self.line.server.timeline or 0, self.book.identity)

    def next_number(self) -> int:
        self._numbers += 1
        return self._numbers

    # On an error

    def require_usable(self) -> None:
        self.require_open()
        if self.doom:
            raise self.doom

    def require_open(self) -> None:
        if not self.is_open:
            raise UsageError(
                "This transaction has ended. Use `tx` only inside the function that was given it."
            )

    def fail(self, error: Exception) -> NoReturn:
        status = self.line.link.status()
        if (fault := self.dialect.fault(error)) is Fault.UNKNOWN_NAME:  # it may be about to be created
            self.client.catalogue.forget()
        if fault is Fault.UNDONE:
            self.doom = UsageError(
                "A procedure rolled back the transaction that called it, and with it the work that came "
                "before. Have it raise an error instead, or call it on its own."
            )
            raise self.doom from error
        if status is Status.LOST and not self.escaped and not isinstance(self.doom, Error):
            self.doom = error  # the loss matters more than an error that a savepoint was about to undo
        elif status is not Status.OPEN and status is not Status.BUSY:
            self.doom = self.doom or error
        raise error

    def misuse(self, message: str) -> NoReturn:
        """Refuse, in a way that the body cannot catch and then commit."""
        self.doom = UsageError(f"{message} Nothing was committed.")
        raise self.doom

    def interrupted(self) -> None:
        self.doom = UsageError(
            "A statement was cancelled, which rolled its transaction back, and the body went on. "
            "Let the cancellation through, or give the statement a timeout on the server."
        )

    def note_ledger_error(self, error: Exception) -> None:
        """The ledger was purged or dropped, or a pooler has moved this line to another server."""
        if self.dialect.fault(error) in (Fault.SLOT_REFUSED, Fault.NO_LEDGER):
            diagnose(error, Transient.NOT_APPLIED)
            self.slot_refused = self.reruns_free = True
            self.slot.reusable = False
            self.client.ledger.recheck()

    def is_intact(self) -> bool:
        """The tag lasts exactly as long as the transaction that we began, and reading it is free."""
        link = self.line.link
        if (status := link.status()) is Status.OPEN:
            return link.holds(self.slot.tag)
        return status is not Status.IDLE

    def check_intact(self, cause: Exception | None = None) -> None:
        if not self.is_intact():
            self.escaped = True
            self.doom = UsageError(
                "The body tried to end its transaction, or changed application_name, and is not run again. "
                "Return to commit, and raise to roll back. Nothing was committed, unless the body "
                "sent ROLLBACK, more work and COMMIT as one string."
            )
            raise self.doom from cause

    def needs_rerun(self, error: Exception) -> bool:
        """Whether going back to a savepoint is not enough."""
        if self.escaped or self.line.is_lost or isinstance(error, Error):
            return True
        return self.dialect.fault(error) in (Fault.CONFLICT, Fault.STALE_PLAN)

    # Ending without a commit

    async def roll_back(self) -> None:
        """This raises no error of its own: closing the line also rolls back."""
        if not self.is_open:
            return
        try:
            if self.line.link.status() in (Status.OPEN, Status.FAILED) and self.line.waiting_since is None:
                await self.line.exchange([self.dialect.ROLLBACK])
            if self.doom and await self._is_demotion(self.doom):
                diagnose(self.doom, Transient.NOT_APPLIED)
                self.lease.drop(self.doom, retire_others=True)
        except Error:
            pass
        finally:
            self.abandon()
        if self.leftovers:
            await self.leftovers.inquire(
                self.line if self.lease.line is self.line else None, self.policy.timeout
            )
            self.escaped |= bool(self.leftovers.reason)

    def explain(self, raised: Exception) -> Exception:
        """After a rollback: the error to go on with, which says so if some of the work was not undone."""
        return (
            self.leftovers.explain(raised, self.line.is_lost) if self.leftovers and self.escaped else raised
        )

    async def restart(self) -> None:
        """Undo all that was sent, and begin again on the same line."""
        self.doom = None
        if lost := (await self.line.exchange([self.dialect.ROLLBACK])).error:
            self.fail(lost)
        self.phase, self.sent = Phase.NEW, False

    def abandon(self) -> None:
        """End the attempt without waiting for anything."""
        if not self.is_open:
            return
        line = self.line
        if line.link.status() is not Status.IDLE and self.lease.line is line:
            self.client.ledger.orphan(self.slot, line)
            if line.is_lost and self.doom and classify(self.doom):
                self.lease.drop(self.doom)
            else:
                self.lease.discard()
        self.end(Phase.ROLLED_BACK)

    def end(self, phase: Phase) -> None:
        self.phase = phase
        self.is_open = self.lease.in_transaction = self.line.in_transaction = False
        self.pending = []
        self.client.ledger.slots.give_back(self.slot)
        if phase is Phase.COMMITTED:
            self.client.reporter.counts["transactions"] += 1
            if self.leftovers and self.wrote:
                self.leftovers.note_commit(self.line)

    async def _is_demotion(self, error: Exception) -> bool:
        """Whether the server has changed its role. The user's own READ ONLY gives the same error."""
        line, dialect = self.line, self.dialect
        is_read_only = dialect.fault(error) is Fault.READ_ONLY and not self.options.read_only
        if not (is_read_only or self.slot_refused) or self.client.gate.topology.wanted is not Wanted.PRIMARY:
            return False
        try:
            return (await dialect.role(line.ask)).server != line.server
        except Error:
            raise
        except Exception:
            return True
