"""Committing. Each function here returns if it committed, raises CommitUnknown if that cannot be told,
and raises anything else only if it did not.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ridethrough.dialects.base import Command, Effect, Fault, Receipt
from ridethrough.engine.ports import Reply, Statement, Status
from ridethrough.engine.settle import note_interruption, settle, unknown
from ridethrough.engine.transaction import Phase, Transaction
from ridethrough.errors import DeadlineExceeded, Error, UsageError
from ridethrough.events import CommitResolved
from ridethrough.transient import Transient, diagnose

T = TypeVar("T")


async def commit(transaction: Transaction) -> None:
    transaction.is_ending = True
    if transaction.is_open and not (transaction.doom or transaction.sent or transaction.queued):
        transaction.end(Phase.COMMITTED)
    if transaction.phase is Phase.COMMITTED:
        return
    _require_committable(transaction)
    if transaction.barred:
        transaction.pending += transaction.dialect.UNBAR_COMMIT
    if transaction.leftovers:
        transaction.pending += transaction.leftovers.before_commit()
    transaction.wrote |= transaction.line.link.wrote_unseen
    if transaction.wrote or _is_suspect(transaction) or not await _commit_read(transaction):
        await _commit_write(transaction)


def lone_key(statement: Statement) -> int:
    """What `Transaction.queries` is after this statement alone."""
    return hash((0, statement.template))


async def execute_alone(transaction: Transaction, statement: Statement, load: Callable[[Any], T]) -> T:
    """Run the transaction's only statement. A plain query is committed in the same round trip."""
    text, dialect, client = statement.text, transaction.dialect, transaction.client
    if text.is_query and not text.session_state:
        if (key := lone_key(statement)) not in client.hidden_writers:
            may_write = bool(text.names) and Effect.WRITES in await transaction.effect_of(text)
            before, after = dialect.around_read(may_write)
            reply = await transaction.line.exchange([*before, statement, *after])
            if reply.error is None:
                transaction.end(Phase.COMMITTED)
                return load(reply.results[len(before)])
            if dialect.fault(reply.error) is not Fault.WROTE:
                transaction.fail(reply.error)
            client.remember_writer(key)
            if before:
                await transaction.restart()
        transaction.expect_write()
    if text.commits:
        return load(await execute_unprotected(transaction, statement))
    try:
        return load((await transaction.execute(statement))[0])
    except Exception as error:
        if dialect.fault(error) is not Fault.NEEDS_AUTOCOMMIT:
            raise
    return load(await execute_unprotected(transaction, statement))


async def execute_unprotected(transaction: Transaction, statement: Statement, is_atomic: bool = False) -> Any:
    """VACUUM, a CALL that commits and the like run outside any transaction, and so outside the ledger."""
    line = transaction.line
    transaction.client.catalogue.forget()
    await transaction.restart()  # a dead connection shows here, where running again is still safe
    transaction.wrote = True
    reply = await _send_for_good(transaction, [statement], None)
    if (error := reply.error) is None:
        transaction.end(Phase.COMMITTED)
        return reply.results[0]
    transaction.doom = error
    if transaction.options.idempotent:
        transaction.maybe_committed = line.is_lost
    elif line.is_lost:
        raise unknown(transaction.client, None, "it runs outside a transaction, and so the ledger") from error
    elif (
        statement.text.is_script
        or statement.text.may_commit
        or not (is_atomic or transaction.dialect.fault(error) is Fault.READ_ONLY)
    ):
        transaction.escaped = True
        error.add_note(
            "This statement runs outside a transaction: what it committed before failing is saved."
        )
    raise error


def _is_suspect(transaction: Transaction) -> bool:
    """Whether to mark without asking the server first. Only a link that hears the mark's answer may."""
    suspected = transaction.lent or transaction.queries in transaction.client.hidden_writers
    return suspected and transaction.line.link.answers_all and transaction.receipt() is not None


def _require_committable(transaction: Transaction) -> None:
    if doom := transaction.doom:
        if not transaction.policy.classify(doom) and not isinstance(doom, Error):
            doom.add_note(
                "This error was caught, but the server had rolled the transaction back. "
                "To carry on after an error, catch it outside a savepoint."
            )
        raise doom
    transaction.require_open()
    if transaction.open_claims:
        transaction.misuse("A function that has a key must not commit by itself.")
    status = transaction.line.link.status()
    if status is Status.LOST:
        transaction.fail(transaction.line.lost_error())
    if status is Status.IDLE and transaction.sent:
        transaction.check_intact()
    if status is Status.BUSY or transaction.savepoint:
        raise UsageError("The body returned while a statement or savepoint was open. Nothing was committed.")
    if status is Status.FAILED:
        raise UsageError("A statement on the driver's connection failed, unheeded. Nothing was committed.")


async def _commit_read(transaction: Transaction) -> bool:
    """Commit if the server agrees that nothing was written. Losing this reply loses nothing."""
    dialect, number = transaction.dialect, transaction.next_number()
    guard = [dialect.savepoint(number), *dialect.READ_GUARD] if dialect.READ_GUARD else []
    steps = [*transaction.pending, *guard, dialect.COMMIT]
    transaction.pending = [dialect.rollback_to(number)]
    reply = await transaction.line.exchange(steps)
    if reply.error is None:
        transaction.end(Phase.COMMITTED)
        return True
    if not guard or dialect.fault(reply.error) is not Fault.WROTE:
        transaction.fail(reply.error)
    transaction.client.remember_writer(transaction.queries)
    transaction.expect_write()
    return False


async def _commit_write(transaction: Transaction) -> None:
    client, dialect, line = transaction.client, transaction.dialect, transaction.line
    receipt = transaction.receipt()
    marks = [client.ledger.dialect.mark(receipt)] if receipt and not transaction.marked else []
    if transaction.queued and not receipt:  # a loss before COMMIT is sent leaves no doubt
        await transaction.flush()
    pending, needed = await transaction.take_pending()
    reply = await _send_for_good(transaction, [*pending, *marks, dialect.COMMIT], receipt)
    error = reply.error
    if error and len(reply.results) < needed and not line.is_lost:
        transaction.fail_queued(error)
    if error is None and not reply.unreplicated and not client.gate.topology.is_former(line.server):
        if receipt and (not marks or not line.link.answers_all or line.link.row(reply.results[-2])[0] == "t"):
            client.ledger.slots.acknowledge(transaction.slot, line.server, client.now())
    elif error and marks and dialect.fault(error) is Fault.WROTE:  # it is read-only, so the mark was needless
        transaction.wrote = False
        if error := (await line.exchange([dialect.ROLLBACK])).error:
            transaction.fail(error)
    elif error and line.link.status() is Status.FAILED:  # COMMIT was never reached
        transaction.note_ledger_error(error)
        transaction.fail(error)
    elif error and not line.is_lost and _is_rollback(transaction, error, receipt):
        transaction.fail(error)
    else:
        await _settle(transaction, receipt, error)
    transaction.end(Phase.COMMITTED)


def _is_rollback(transaction: Transaction, error: Exception, receipt: Receipt | None) -> bool:
    if transaction.dialect.confirms_rollback(error):
        return True
    return not receipt and transaction.policy.classify(error) is Transient.NOT_APPLIED


async def _send_for_good(
    transaction: Transaction, steps: Sequence[Command | Statement], receipt: Receipt | None
) -> Reply:
    """Send what commits. Whatever interrupts the wait leaves the outcome open."""
    try:
        return await transaction.line.exchange(steps, committing=True)
    except (DeadlineExceeded, UsageError):  # raised only before sending
        raise
    except BaseException as interruption:
        transaction.slot.in_doubt, transaction.slot.reusable = True, False
        if isinstance(interruption, Exception):  # from a signal handler, as with a task's time limit
            raise unknown(transaction.client, receipt, "the wait was interrupted") from interruption
        note_interruption(interruption, receipt)
        raise


async def _settle(transaction: Transaction, receipt: Receipt | None, error: Exception | None) -> None:
    client, slot, line = transaction.client, transaction.slot, transaction.line
    started = client.now()
    if error is None:
        error = line.link.lost_error()
        diagnose(error, Transient.MAYBE_APPLIED)
        error.add_note("The server reported a commit that its standby or successor did not confirm.")
    slot.in_doubt = True
    client.ledger.orphan(slot, line)
    transaction.lease.drop(error)
    if receipt is None:
        if not transaction.options.idempotent:
            raise unknown(client, None, "the ledger has no record to ask about") from error
        transaction.maybe_committed = True
    else:
        leftovers, transaction.leftovers = transaction.leftovers, None  # no second wait, should this one fail
        committed, server = await settle(client, receipt, transaction.policy.timeout)
        transaction.leftovers = leftovers
        if committed:
            client.ledger.slots.acknowledge(slot, server, client.now())
        client.reporter.emit(CommitResolved(committed, client.now() - started))
        if committed:
            return
    transaction.doom = error
    raise error
