"""Savepoints, and keeping other tasks' work out of them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from ridethrough.engine.transaction import Phase, Transaction


class Savepoint:
    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.parent = transaction.savepoint
        self.number = transaction.next_number()
        self.hooks = len(transaction.hooks)
        self.barred = transaction.barred
        self.released = False


_entered: ContextVar[tuple[Savepoint, ...]] = ContextVar("ridethrough_savepoints", default=())


def require_turn(transaction: Transaction) -> None:
    """The server has one stack of savepoints. Work from outside the open one would be undone with it."""
    entered = _entered.get()
    if entered or transaction.savepoint:
        ours = (each for each in reversed(entered) if each.transaction is transaction and not each.released)
        if next(ours, None) is not transaction.savepoint and transaction.is_open:
            transaction.misuse(
                "A task used the transaction while another had a savepoint open, or after its own savepoint "
                "was rolled back. Run savepoints and nested transactional functions one after the other."
            )


@asynccontextmanager
async def savepoint(transaction: Transaction) -> AsyncIterator[None]:
    require_turn(transaction)
    transaction.begin()
    point = transaction.savepoint = Savepoint(transaction)
    transaction.pending.append(transaction.dialect.savepoint(point.number))
    outer = _entered.get()
    _entered.set((*outer, point))
    try:
        yield
        if transaction.doom:  # the block swallowed it
            raise transaction.doom
        require_turn(transaction)
        if transaction.queued:  # its errors belong to this block
            await transaction.flush()
        point.released = True
        transaction.pending.append(transaction.dialect.release(point.number))
    except Exception:
        await _roll_back_to(transaction, point)
        raise
    except BaseException:
        transaction.interrupted()
        raise
    finally:
        transaction.savepoint = point.parent
        _entered.set(outer)


async def _roll_back_to(transaction: Transaction, point: Savepoint) -> None:
    dialect, pending, earlier = transaction.dialect, transaction.pending, transaction.doom
    del transaction.hooks[point.hooks :]
    if transaction.phase is not Phase.OPEN or (earlier and transaction.needs_rerun(earlier)):
        return
    if (start := dialect.savepoint(point.number)) in pending:
        del pending[pending.index(start) :]
    else:
        pending.clear()
        transaction.doom = None
        try:
            await transaction.send([dialect.rollback_to(point.number), dialect.release(point.number)])
        except Exception as error:  # the block's own error goes on; this one dooms the attempt
            transaction.doom = error if transaction.needs_rerun(error) else earlier or error
            return
    transaction.barred = point.barred
    if transaction.lent and not transaction.doom:
        transaction.lend()
