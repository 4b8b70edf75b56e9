"""A user's statement inside a transaction, and the shapes in which its result is returned."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from ridethrough.dialects.base import Effect, Fault
from ridethrough.drivers.base import NativeLink, NativeStatement
from ridethrough.engine.commit import commit, lone_key
from ridethrough.engine.line import Line
from ridethrough.engine.savepoints import require_turn
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import UsageError

T = TypeVar("T")

_BATCH = 1000


class Request(NamedTuple):
    sql: Any
    params: Any
    row_factory: Any = None


@dataclass(frozen=True)
class Result:
    rowcount: int
    """The rows that the statement changed or returned, or -1 if it has no count."""
    lastrowid: int | None = None
    """On MySQL and SQLite, the id that an INSERT made. Elsewhere None: use RETURNING or OUTPUT."""


Load = Callable[[NativeStatement, Any, Request], T]


def load_result(statement: NativeStatement, result: Any, request: Request) -> Result:
    return Result(statement.rowcount(result), statement.lastrowid(result))


def load_all(statement: NativeStatement, result: Any, request: Request) -> list[Any]:
    return statement.rows(result, request.row_factory)


def load_one(statement: NativeStatement, result: Any, request: Request) -> Any:
    return next(iter(statement.rows(result, request.row_factory, limit=1)), None)


def load_value(statement: NativeStatement, result: Any, request: Request) -> Any:
    return statement.value(result)


link_of: Callable[[Line], NativeLink] = attrgetter("link")


def encode(transaction: Transaction, request: Request) -> NativeStatement:
    transaction.require_usable()
    if transaction.is_ending:
        raise UsageError("This transaction is being committed. Await every task before the function returns.")
    require_turn(transaction)
    statement = link_of(transaction.line).encode(request.sql, request.params)
    if statement.text.session_state and not transaction.lease.pinned:
        raise UsageError(
            f"{statement.text.session_state} sets state that would stay on one pooled connection and vanish "
            "with it. Use on_connect= for every connection, `with db.session():` to hold one, or on "
            "PostgreSQL the form that ends with the transaction (SET LOCAL, ON COMMIT DROP, "
            "pg_advisory_xact_lock)."
        )
    if statement.text.copies:
        raise UsageError(
            "COPY with STDIN or STDOUT needs the driver's own call: tx.connection.cursor().copy()."
        )
    return statement


async def execute(transaction: Transaction, request: Request, load: Load[T]) -> T:
    statement = encode(transaction, request)
    return load(statement, (await transaction.execute(statement))[0], request)


def can_stream(transaction: Transaction, statement: NativeStatement) -> bool:
    return statement.text.is_query and transaction.dialect.STREAMS


async def may_write(transaction: Transaction, statement: NativeStatement) -> bool:
    is_known = lone_key(statement) in transaction.client.hidden_writers
    return is_known or Effect.WRITES in await transaction.effect_of(statement.text)


async def batches(
    transaction: Transaction, request: Request, alone: bool = False
) -> AsyncGenerator[list[Any], None]:
    """Rows from a cursor on the server, so that other statements can run between them.

    A stream that is `alone` hands rows over before its transaction ends, so it must not write.
    """
    statement = encode(transaction, request)
    if not can_stream(transaction, statement):
        yield await execute(transaction, request, load_all)
        return
    dialect, number, key = transaction.dialect, transaction.next_number(), lone_key(statement)
    fetch, guard = dialect.fetch(number, _BATCH), dialect.READ_GUARD if alone else ()
    try:
        result = (await transaction.execute(statement.as_cursor(number), [fetch, *guard]))[1]
        while len(rows := load_all(statement, result, request)) == _BATCH:
            yield rows
            require_turn(transaction)
            result = (await transaction.execute(fetch, guard))[0]
    except Exception as error:
        if dialect.fault(error) is not Fault.WROTE:
            raise
        transaction.client.remember_writer(key)
        raise UsageError(
            "This query began to write in mid-stream. Nothing was committed. Use fetch_all."
        ) from None
    transaction.pending.append(dialect.close_cursor(number))
    if alone:
        await commit(transaction)
    yield rows
