"""The hooks that a framework calls for one connection: a statement, commit and rollback."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from ridethrough.dialects.base import Command, Fault, Row
from ridethrough.engine.call import Call
from ridethrough.engine.client import Client
from ridethrough.engine.commit import commit
from ridethrough.engine.errands import Body, Errand, ask_in
from ridethrough.engine.functions import require_same_isolation
from ridethrough.engine.guests import unmanaged
from ridethrough.engine.guests.alone import run_alone
from ridethrough.engine.guests.lease import GuestLease
from ridethrough.engine.guests.ports import Work
from ridethrough.engine.guests.transaction import GuestTransaction, link_of
from ridethrough.engine.guests.unit import Unit, note_saved
from ridethrough.engine.line import Line
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Status
from ridethrough.engine.transaction import Phase, Transaction
from ridethrough.errors import CommitUnknown, DeadlineExceeded, UsageError
from ridethrough.policy import Budget, RetryPolicy, default_policy

_AUTOCOMMIT = Options()


class Guest:
    def __init__(self, client: Client, policy: RetryPolicy | None, reconnect: Callable[[], None]) -> None:
        self.client = client
        self.policy = policy
        self.lease = GuestLease(client, reconnect)
        self.transaction: GuestTransaction | None = None
        self.unit: Unit | None = None
        """The rerunnable function whose own connection this is."""
        self.unmanaged = False
        """The program is sending BEGIN and COMMIT itself."""
        self._failure: Exception | None = None

    @property
    def in_transaction(self) -> bool:
        line = self.lease.line
        return bool(
            self.transaction or self._failure or (line and link_of(line).driver_status() is Status.OPEN)
        )

    @property
    def is_dead(self) -> bool:
        return self.lease.line is None or self.lease.line.is_lost

    async def prepare(self) -> None:
        """Before the framework makes a cursor: replace a connection that we have closed."""
        if self.is_dead and not (self.transaction or self._failure or self.unmanaged):
            await self.lease.live_line(self._budget())

    async def execute(self, work: Work) -> None:
        text = work.text
        if self._failure:
            raise self._failure
        self._heed_locks()
        if self.unmanaged or text.controls_transaction or (text.commits and self.in_transaction):
            await self._run_unmanaged(work)
        elif transaction := self.transaction and self._ours():
            await self._run_in(transaction, work)
        else:
            await self._run_first(work)
        self.lease.pinned |= text.may_set_state
        if text.session_state or text.undoes:
            self.lease.note_state(work, self.transaction, self.unmanaged)

    async def begin(self) -> None:
        """Send BEGIN now, where work on the driver's own connection would otherwise commit by itself."""

        async def step(transaction: Transaction) -> None:
            transaction.begin()
            await transaction.flush()

        budget = self._budget()
        line = await self.lease.live_line(budget)
        if not (self.in_transaction or link_of(line).begins_by_itself):
            await self._begin_with(step, budget, self._options(line) or _AUTOCOMMIT)

    async def require_isolation(self, wanted: str) -> None:
        """For a function that joins the open transaction."""

        async def ask(command: Command) -> Row:
            return await (transaction or self.lease.require_line()).ask(command)

        await self.prepare()
        transaction = self._ours()
        options = transaction.options if transaction else self._options(self.lease.require_line())
        if actual := (options and options.isolation) or await self.client.dialect.isolation(ask):
            require_same_isolation(wanted, actual)

    async def run_errand(self, errand: Errand, body: Body) -> Any:
        return await errand.around(self._ask, partial(self.unit.as_one, body) if self.unit else body)

    async def _ask(self, make: Callable[[Transaction], Command]) -> tuple[Transaction, Row]:
        """For an errand: send a command of ours in the framework's transaction."""
        if self._failure:
            raise self._failure
        if transaction := self._ours() or await self._adopt():
            return await ask_in(transaction, make)
        budget = self._budget()
        options = self._options(await self.lease.live_line(budget))
        if options is None or self.unmanaged:
            raise UsageError("A key needs a transaction that the framework has begun.")
        answer: tuple[Transaction, Row] = await self._begin_with(
            lambda each: ask_in(each, make), budget, options
        )
        return answer

    async def commit(self, driver_commit: Callable[[], None]) -> None:
        """Return only if it committed."""
        try:
            if self._failure:
                raise self._failure
            self._require_may_commit()
            self._heed_locks()
            transaction = None if self.unmanaged else self._ours() or await self._adopt()
            if transaction is None:
                await self._commit_unmanaged(driver_commit)
                return
            await self.client.reporter.measure("COMMIT", commit(transaction))
        except Exception as error:
            if isinstance(error, CommitUnknown):
                note_saved()
            failed = self.transaction
            await self.roll_back(None)
            if failed and (final := failed.explain(error)) is not error:
                raise final from error
            raise
        except BaseException:
            self._abandon()
            raise
        for sql in transaction.settings:
            self.lease.remember_setting(sql)
        if transaction.wrote or self.unit:
            note_saved()
        self._finish()

    async def roll_back(self, driver_rollback: Callable[[], None] | None) -> None:
        """This never fails for a lost connection, which has rolled back."""
        line, transaction = self.lease.line, self.transaction
        if (
            line
            and not (transaction or self.unmanaged or self._failure)
            and line.link.status() is Status.IDLE
        ):
            if driver_rollback:  # a pool does this on every return; it sends nothing, so needs no watching
                driver_rollback()
            return
        try:
            if driver_rollback and line and not line.is_lost:
                await line.watch(partial(link_of(line).call, driver_rollback))
        except Exception:
            if transaction is None:
                self.lease.discard()
        except BaseException:
            self._abandon()
            raise
        try:
            if transaction:
                await transaction.roll_back()
            elif line and line.is_lost:
                self.lease.drop(line.link.lost_error())
        finally:
            self._finish()

    async def set_mode(self, driver_set: Callable[[], None]) -> None:
        """For a driver that asks the server. If that fails, the replacement is given the mode instead."""
        if (line := self.lease.line) and not line.is_lost:
            try:
                await line.watch(partial(link_of(line).call, driver_set))
            except DeadlineExceeded:
                line.cut("time ran out")
            except Exception:
                if not line.is_lost:
                    raise
            if not self.in_transaction:  # a pool does this last, before the connection lies idle
                self.lease.release()

    def arrive(self, line: Line) -> None:
        self.lease.line, self.lease.latest = line, link_of(line)
        link_of(line).catalogue = self.client.catalogue

    def leave(self) -> None:
        """The framework is closing the connection, or giving it away."""
        line, self.lease.line = self.lease.line, None
        if (transaction := self.transaction) and transaction.is_open:
            if line:
                self.client.ledger.orphan(transaction.slot, line)
            transaction.end(Phase.ROLLED_BACK)
        self._finish()

    def forget_state(self) -> None:
        """The program no longer counts on this session, as after a request or a return to the pool."""
        self.lease.unpin()

    def _heed_locks(self) -> None:
        if (line := self.lease.line) and link_of(line).bars_ledger and not self.unmanaged:
            self._let_go()
            self.unmanaged = True

    def _require_may_commit(self) -> None:
        if self.unit and self.unit.must_not_commit:
            raise UsageError("A function with a key, or a batch's, must not commit by itself. Use flush().")

    def _budget(self) -> Budget:
        return self.unit.budget if self.unit else Budget(self.policy or default_policy(), self.client.now())

    def _ours(self) -> GuestTransaction | None:
        """The open transaction, unless the program has ended it on the driver's connection."""
        transaction = self.transaction
        if transaction and transaction.sent and not transaction.pending and not transaction.is_intact():
            self._let_go()
        return self.transaction

    def _let_go(self) -> None:
        note_saved()
        if transaction := self.transaction:
            transaction.slot.reusable = False
            self.lease.pinned |= bool(transaction.settings)
            transaction.end(Phase.ROLLED_BACK)
        self.transaction = None

    async def _adopt(self) -> GuestTransaction | None:
        line = self.lease.line
        if line is None or (status := link_of(line).driver_status()) is Status.IDLE:
            return None
        if (options := link_of(line).mode()) is None:
            return None
        if status is Status.LOST or line.is_lost:  # work that we did not see may have gone with it
            self._failure = line.lost_error()
            raise self._failure
        book = self.client.ledger.book_for(line) or await self.lease.book_from_elsewhere(self._budget())
        self.transaction = GuestTransaction(self.lease, line, book, self._budget().policy, options)
        self.transaction.adopt()
        if self.unit:
            self.unit.owned.append(self.transaction)
        return self.transaction

    def _options(self, line: Line) -> Options | None:
        options = link_of(line).mode()
        if self.unit is None or (wanted := self.unit.options) is None:
            return options
        options = options or _AUTOCOMMIT
        return options._replace(
            isolation=wanted.isolation or options.isolation,
            read_only=wanted.read_only or options.read_only,
            idempotent=wanted.idempotent,
        )

    async def _run_in(self, transaction: GuestTransaction, work: Work) -> None:
        try:
            await transaction.run(work, strict=self.unit is not None)
        except Exception as error:
            if not (transaction.leftovers and transaction.line.is_lost):
                raise
            self._failure = error
            await transaction.roll_back()
            final = transaction.explain(error)
            raise final from final.__cause__

    async def _run_first(self, work: Work) -> None:
        """A statement outside a transaction, or the first of one, can run again on another connection."""
        if adopted := await self._adopt():
            await self._run_in(adopted, work)
            return
        budget = self._budget()
        line = await self.lease.live_line(budget)
        if link_of(line).driver_status() in (Status.OPEN, Status.FAILED):
            await self._run_unmanaged(work)  # in autocommit, inside the driver's own transaction block
            return
        if work.text.commits:
            self._require_may_commit()
        if (options := self._options(line)) is None or work.text.commits:
            await self._run_alone(work, budget)
            return

        await self._begin_with(lambda transaction: transaction.run(work, strict=False), budget, options)

    async def _begin_with(
        self, step: Callable[[Any], Awaitable[Any]], budget: Budget, options: Options
    ) -> Any:
        answers = []

        async def first(transaction: Any) -> Exception | None:
            try:
                answers.append(await step(transaction))
            except Exception as error:
                if _is_about_the_connection(transaction, error):
                    raise
                return error  # the transaction stays as it is, failed or not, as the framework expects
            return None

        try:
            call = Call(self.lease, budget, options, GuestTransaction)
            error, transaction = await call.run(first, commit=False)
        except Exception as failure:
            self._failure = failure  # later statements must not start a transaction without this one
            raise
        self.transaction = cast(GuestTransaction, transaction)
        if self.unit:
            self.unit.owned.append(transaction)
        if error:
            raise error
        return answers[-1]

    async def _run_alone(self, work: Work, budget: Budget) -> None:
        try:
            call = Call(self.lease, budget, _AUTOCOMMIT, GuestTransaction)
            _, transaction = await call.run(partial(run_alone, work))
        except CommitUnknown:
            note_saved()
            raise
        if transaction.wrote:
            note_saved()

    async def _run_unmanaged(self, work: Work) -> None:
        if self.lease.line is None:
            await self.prepare()
        self.lease.require_line()
        if (text := work.text).controls_transaction or text.commits:
            self._require_may_commit()
            if self.transaction and self.transaction.doom and text.commits:
                raise self.transaction.doom
            self._let_go()
            self.client.catalogue.forget()
            self.unmanaged |= text.controls_transaction
        if await unmanaged.execute(self.lease, work):
            self.unmanaged = False

    async def _commit_unmanaged(self, driver_commit: Callable[[], None]) -> None:
        line = self.lease.line
        if self.unmanaged or (line and link_of(line).driver_status() in (Status.OPEN, Status.FAILED)):
            await unmanaged.commit(self.lease, driver_commit)
        self._finish()

    def _abandon(self) -> None:
        if self.transaction:
            self.transaction.abandon()
        self._finish()

    def _finish(self) -> None:
        self.transaction, self._failure, self.unmanaged = None, None, False
        self.lease.release()


def _is_about_the_connection(transaction: Transaction, error: Exception) -> bool:
    fault = transaction.dialect.fault(error)
    return (
        transaction.line.is_lost or transaction.slot_refused or fault in (Fault.STALE_PLAN, Fault.READ_ONLY)
    )
