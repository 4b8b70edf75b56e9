"""One attempt at one transaction: begin, before a statement, on an error, commit, settle.

Whoever owns the control flow, a retry loop of ours or a framework's hooks, calls these same steps.
Our own commands wait in `_pending` and travel with the next statement, which saves their round trips.
"""

import enum
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from ridethrough.dialects.base import Command, Fault, Receipt, Text
from ridethrough.engine.client import Lease
from ridethrough.engine.line import Line
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Reply, Statement, Status
from ridethrough.engine.settle import note_interruption, settle, unknown
from ridethrough.engine.slots import Book
from ridethrough.errors import DeadlineExceeded, Error, UsageError
from ridethrough.events import CommitResolved
from ridethrough.policy import RetryPolicy
from ridethrough.transient import Transient, classify, diagnose

T = TypeVar("T")
Hook = Callable[[], object]


class Phase(enum.Enum):
    NEW = enum.auto()
    OPEN = enum.auto()
    COMMITTED = enum.auto()
    ROLLED_BACK = enum.auto()


class Savepoint(NamedTuple):
    number: int
    hooks: int
    barred: bool


class Transaction:
    def __init__(
        self, lease: Lease, line: Line, book: Book, policy: RetryPolicy, options: Options, attempt: int = 1
    ) -> None:
        self.lease = lease
        self.line = line
        self.options = options
        self.attempt = attempt
        self.phase = Phase.NEW
        self.hooks: list[Hook] = []
        self.doom: Exception | None = None
        """Why this attempt cannot commit, even if the body caught it."""
        self.wrote = False
        self.escaped = False
        """Some of its work may be saved already, so it must not run again."""
        self.maybe_committed = False
        """It is declared idempotent, and the reply to its COMMIT was lost."""
        self.slot_refused = False
        self._client = client = lease.client
        self._dialect = client.dialect
        self._book = book
        self._policy = policy
        lease.in_transaction = True
        self._slot = client.ledger.slots.take(book, client.now())
        self._pending: list[Command] = []
        self._queries = 0
        self._numbers = 0
        self.lent = self._barred = self._sent = False

    # Statements

    async def execute(self, statement: Statement | Command, then: Command | None = None) -> Any:
        """Send a statement through the link, and return the last result."""
        if isinstance(statement, Command):
            self._begin()
        else:
            self.before_statement(statement.sql, statement.text)
            if statement.text.is_script:
                await self.flush()
        return (await self._send([statement, then] if then else [statement])).results[-1]

    async def execute_alone(self, statement: Statement, load: Callable[[Any], T]) -> T:
        """Run the transaction's only statement. A plain query is committed in the same round trip."""
        text, dialect = statement.text, self._dialect
        key = hash((0, statement.sql))
        if text.is_query and not text.session_state and self.options[:2] == (None, False):
            if key not in self._client.hidden_writers:
                reply = await self.line.exchange([statement, dialect.READ_GUARD])
                if reply.error is None:
                    self._end(Phase.COMMITTED)
                    return load(reply.results[0])
                if len(reply.results) != 1 or dialect.fault(reply.error) is not Fault.WROTE:
                    self.fail(reply.error)
                self._client.remember_writer(key)
            self._expect_write()
        try:
            return load(await self.execute(statement))
        except Exception as error:
            if dialect.fault(error) is not Fault.NEEDS_AUTOCOMMIT or self.options.read_only:
                raise
        if lost := (await self.line.exchange([dialect.ROLLBACK])).error:
            self.doom = None
            self.fail(lost)
        return load(await self._execute_unprotected(statement))

    async def run_foreign(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Let the driver do something of its own inside this transaction."""
        if self.doom and (self.escaped or isinstance(self.doom, Error)):
            raise self.doom
        await self.flush()
        try:
            result = await self.line.watch(operation)
        except Exception as error:
            self._check_intact(error)
            self.fail(error)
        except BaseException:
            self.interrupted()
            raise
        if self.doom and self.line.link.status() is Status.OPEN and not self._needs_rerun(self.doom):
            self.doom = None  # the driver went back to a savepoint of its own
        self._check_intact()
        return result

    def before_statement(self, sql: bytes, text: Text) -> None:
        if text.controls_transaction:
            raise UsageError(
                "BEGIN, COMMIT and ROLLBACK are ridethrough's to send. Put the statements in a "
                "@db.transactional function: returning commits, and raising rolls back."
            )
        if text.writes:
            self._expect_write()
        elif not self.wrote:
            self._queries = hash((self._queries, sql))
        self._begin()

    def lend(self) -> None:
        """The body has the driver's connection. We cannot see its SQL, so the server must stop a COMMIT."""
        self._begin()
        self.lent = True
        if not self._barred:
            self._barred = True
            self._pending.append(self._dialect.BAR_COMMIT)

    def defer(self, command: Command) -> None:
        self._pending.append(command)

    async def flush(self) -> None:
        if self._pending and self.line.link.status() is not Status.BUSY:
            await self._send([])

    def next_number(self) -> int:
        self._numbers += 1
        return self._numbers

    @property
    def is_open(self) -> bool:
        return self.phase is Phase.NEW or self.phase is Phase.OPEN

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
        if status is Status.FAILED or status is Status.LOST or self.phase is Phase.NEW:
            if self.doom and status is Status.LOST and not self.escaped and not isinstance(self.doom, Error):
                self.doom = None  # the loss matters more than an error that a savepoint was about to undo
            self.doom = self.doom or error
        raise error

    # Savepoints

    def savepoint(self) -> Savepoint:
        self._begin()
        savepoint = Savepoint(self.next_number(), len(self.hooks), self._barred)
        self._pending.append(self._dialect.savepoint(savepoint.number))
        return savepoint

    async def leave_savepoint(self, savepoint: Savepoint, failed: bool) -> None:
        """Keep or undo the savepoint's work. An error that its block swallowed is raised after all."""
        swallowed = None if failed else self.doom
        if failed or swallowed:
            await self._roll_back_to(savepoint)
        else:
            self._pending.append(self._dialect.release(savepoint.number))
        if swallowed:
            raise swallowed

    async def _roll_back_to(self, savepoint: Savepoint) -> None:
        dialect = self._dialect
        del self.hooks[savepoint.hooks :]
        if self.phase is not Phase.OPEN or (self.doom and self._needs_rerun(self.doom)):
            return
        if (start := dialect.savepoint(savepoint.number)) in self._pending:
            del self._pending[self._pending.index(start) :]
        else:
            self._pending.clear()
            earlier, self.doom = self.doom, None
            try:
                await self._send([dialect.rollback_to(savepoint.number), dialect.release(savepoint.number)])
            except Exception:  # the block's own error goes on; this one dooms the attempt
                self.doom = self.doom if self.line.is_lost else earlier or self.doom
                return
        self._barred = savepoint.barred
        if self.lent:
            self.lend()

    # Ending

    async def commit(self) -> None:
        """Return if it committed. Raise CommitUnknown if that cannot be told, and anything else if not."""
        if self.is_open and not self.doom and not self._sent:
            self._end(Phase.COMMITTED)
        if self.phase is Phase.COMMITTED:
            return
        self._require_committable()
        if self._barred:
            self._pending.append(self._dialect.UNBAR_COMMIT)
        suspected = self.lent or self._queries in self._client.hidden_writers
        if self.wrote or (suspected and self._book.identity) or not await self._commit_read():
            await self._commit_write()

    async def roll_back(self) -> None:
        """End an attempt that failed. This raises no error of its own: closing the line also rolls back."""
        if not self.is_open:
            return
        line = self.line
        try:
            if line.link.status() in (Status.OPEN, Status.FAILED):
                await line.exchange([self._dialect.ROLLBACK])
        except Error:
            pass
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End an attempt without waiting for anything."""
        if not self.is_open:
            return
        line = self.line
        if line.link.status() is not Status.IDLE and self.lease.line is line:
            if self.phase is Phase.OPEN:
                self._client.ledger.orphan(self._slot, line.server)
            if line.is_lost and self.doom and classify(self.doom):
                self.lease.drop(self.doom)
            else:
                self.lease.discard()
        self._end(Phase.ROLLED_BACK)

    def _require_committable(self) -> None:
        if self.doom:
            if not self._policy.classify(self.doom) and not isinstance(self.doom, Error):
                self.doom.add_note(
                    "The body caught this error, but the server had rolled the transaction back. "
                    "To carry on after an error, catch it outside `with tx.savepoint():`."
                )
            raise self.doom
        self.require_open()
        status = self.line.link.status()
        if status is Status.LOST:
            self.fail(self.line.lost_error())
        if status is Status.BUSY:
            raise UsageError("The body returned while a statement was still running. Nothing was committed.")
        if status is Status.FAILED:
            raise UsageError(
                "A statement on tx.connection failed and the body went on. Nothing was committed."
            )

    async def _commit_read(self) -> bool:
        """Commit if the server agrees that nothing was written. Losing this reply loses nothing."""
        dialect, number = self._dialect, self.next_number()
        steps = [*self._pending, dialect.savepoint(number), dialect.READ_GUARD, dialect.COMMIT]
        self._pending = [dialect.rollback_to(number)]
        reply = await self.line.exchange(steps)
        if reply.error is None:
            self._end(Phase.COMMITTED)
            return True
        if dialect.fault(reply.error) is not Fault.WROTE:
            self.fail(reply.error)
        self._client.remember_writer(self._queries)
        self._expect_write()
        return False

    async def _commit_write(self) -> None:
        client, dialect, line, slot = self._client, self._dialect, self.line, self._slot
        receipt = None
        if self._book.identity:
            receipt = Receipt(slot.id, slot.acked + 1, line.server.timeline or 0, self._book.identity)
            self._pending.append(dialect.mark(receipt))
        steps = [*self._pending, dialect.COMMIT]
        self._pending = []
        reply = await self._send_for_good(steps, receipt)
        error = reply.error
        if error is None and not reply.unreplicated and not client.gate.topology.is_former(line.server):
            if receipt and dialect.is_true(line.link.row(reply.results[-2])):
                client.ledger.slots.acknowledge(slot, line.server, client.now())
        elif error and not line.is_lost and self._is_refusal(reply, steps):
            self._refused(error, at_mark=bool(receipt) and len(reply.results) == len(steps) - 2)
        else:
            await self._settle(receipt, error)
        self._end(Phase.COMMITTED)

    async def _send_for_good(self, steps: Sequence[Command | Statement], receipt: Receipt | None) -> Reply:
        """Send what commits. Whatever interrupts the wait leaves the outcome open."""
        try:
            return await self.line.exchange(steps, committing=True)
        except DeadlineExceeded:  # raised only before sending
            raise
        except BaseException as interruption:
            self._slot.in_doubt, self._slot.reusable = True, False
            if isinstance(interruption, Exception):  # from a signal handler, as with a task's time limit
                raise unknown(self._client, receipt, "the wait was interrupted") from interruption
            note_interruption(interruption, receipt)
            raise

    def _is_refusal(self, reply: Reply, steps: Sequence[Command]) -> bool:
        assert reply.error
        return (
            len(reply.results) < len(steps) - 1
            or self._dialect.confirms_rollback(reply.error)
            or (not self._book.identity and self._policy.classify(reply.error) is Transient.NOT_APPLIED)
        )

    def _refused(self, error: Exception, at_mark: bool) -> NoReturn:
        if at_mark and self._dialect.fault(error) in (Fault.SLOT_REFUSED, Fault.NO_LEDGER):
            # The ledger was purged or dropped, or a pooler has moved this line to another server.
            diagnose(error, Transient.NOT_APPLIED)
            self.slot_refused, self._slot.reusable = True, False
            self._client.ledger.recheck()
        self.doom = error
        raise error

    async def _settle(self, receipt: Receipt | None, error: Exception | None) -> None:
        client, slot = self._client, self._slot
        started = client.now()
        if error is None:
            error = self.line.link.lost_error()
            error.add_note("The server reported a commit that its standby or successor did not confirm.")
        slot.in_doubt = True
        client.ledger.orphan(slot, self.line.server)
        self.lease.drop(error)
        if receipt is None:
            self.maybe_committed = self.options.idempotent
            self.doom = error
            if self.options.idempotent:
                raise error
            raise unknown(client, None, "there is no ledger to ask") from error
        committed, server = await settle(client, receipt, self._policy.timeout)
        if committed:
            client.ledger.slots.acknowledge(slot, server, client.now())
        client.reporter.emit(CommitResolved(committed, client.now() - started))
        if not committed:
            self.doom = error
            raise error

    async def _execute_unprotected(self, statement: Statement) -> Any:
        """VACUUM, a CALL that commits and the like run outside any transaction, and so outside the ledger."""
        self.doom = None
        reply = await self._send_for_good([statement], None)
        if (error := reply.error) is None:
            self._end(Phase.COMMITTED)
            return reply.results[0]
        self.doom = error
        if self.options.idempotent:
            self.maybe_committed = self.line.is_lost
            raise error
        if self.line.is_lost:
            raise unknown(self._client, None, "it runs outside a transaction, and so the ledger") from error
        self.escaped = True
        error.add_note(
            "This statement runs outside a transaction: what it committed before failing is saved."
        )
        raise error

    # The rest

    def _begin(self) -> None:
        self.require_usable()
        if self.phase is Phase.NEW:
            self.phase = Phase.OPEN
            dialect, options = self._dialect, self.options
            self._pending += (
                dialect.begin(options.isolation, options.read_only),
                dialect.label(self.line.application, self._slot.tag),
            )

    def _expect_write(self) -> None:
        if self._book.problem and not (self.options.idempotent or self.options.read_only):
            raise self._client.ledger.missing(self._book)
        self.wrote = True

    async def _send(self, steps: list[Command | Statement]) -> Reply:
        if self.line.waiting_since is not None:
            raise UsageError(
                "A transaction runs one statement at a time. Await each before starting the next."
            )
        pending, self._pending, self._sent = self._pending, [], True
        try:
            reply = await self.line.exchange([*pending, *steps])
        except Exception as error:
            self.doom = error
            raise
        except BaseException:
            self.interrupted()
            raise
        if reply.error is not None:
            self.doom = self.doom or reply.error
            raise reply.error
        self._check_intact()
        return reply

    def interrupted(self) -> None:
        self.doom = UsageError(
            "A statement was cancelled, which rolled its transaction back, and the body went on. "
            "Let the cancellation through, or limit the statement with SET LOCAL statement_timeout."
        )

    def _check_intact(self, cause: Exception | None = None) -> None:
        """The tag lasts exactly as long as the transaction that we began, and reading it is free."""
        link = self.line.link
        status = link.status()
        if status is Status.IDLE or (
            status is Status.OPEN and not link.application_name().endswith(self._slot.tag)
        ):
            self.escaped = True
            self.doom = UsageError(
                "The body tried to end its transaction, or changed application_name, and is not run again. "
                "Return to commit, and raise to roll back. Nothing was committed, unless the body "
                "sent ROLLBACK, more work and COMMIT as one string."
            )
            raise self.doom from cause

    def _needs_rerun(self, error: Exception) -> bool:
        fault = self._dialect.fault(error)
        return self.escaped or self.line.is_lost or fault is Fault.CONFLICT or fault is Fault.STALE_PLAN

    def _end(self, phase: Phase) -> None:
        self.phase = phase
        self.lease.in_transaction = False
        self._pending = []
        self._client.ledger.slots.give_back(self._slot)
        if phase is Phase.COMMITTED:
            self._client.reporter.counts["transactions"] += 1
