"""A user's statement inside a transaction, and the shapes in which its result is returned."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from ridethrough.engine.transaction import Transaction
from ridethrough.errors import UsageError

if TYPE_CHECKING:
    from ridethrough.drivers.psycopg.link import PsycopgLink
    from ridethrough.drivers.psycopg.statement import PsycopgStatement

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
    """Always None on PostgreSQL: use RETURNING."""


Load = Callable[["PsycopgStatement", Any, Request], T]


def load_result(statement: "PsycopgStatement", result: Any, request: Request) -> Result:
    return Result(statement.rowcount(result))


def load_all(statement: "PsycopgStatement", result: Any, request: Request) -> list[Any]:
    return statement.rows(result, request.row_factory)


def load_one(statement: "PsycopgStatement", result: Any, request: Request) -> Any:
    return next(iter(statement.rows(result, request.row_factory, limit=1)), None)


def load_value(statement: "PsycopgStatement", result: Any, request: Request) -> Any:
    return statement.value(result)


def encode(transaction: Transaction, request: Request) -> "PsycopgStatement":
    transaction.require_usable()
    statement = cast("PsycopgLink", transaction.line.link).encode(request.sql, request.params)
    if statement.text.session_state and not transaction.lease.pinned:
        raise UsageError(
            f"{statement.text.session_state} sets state that would stay on one pooled connection and vanish "
            "with it. Use the form that ends with the transaction (SET LOCAL, ON COMMIT DROP, "
            "pg_advisory_xact_lock), on_connect= for every connection, or `with db.session():` to hold one."
        )
    if statement.text.copies:
        raise UsageError(
            "COPY with STDIN or STDOUT needs the driver's own call: tx.connection.cursor().copy()."
        )
    return statement


async def execute(transaction: Transaction, request: Request, load: Load[T]) -> T:
    statement = encode(transaction, request)
    return load(statement, await transaction.execute(statement), request)


async def batches(
    transaction: Transaction, request: Request, commit: bool = False
) -> AsyncGenerator[list[Any], None]:
    """Rows from a cursor on the server, so that other statements can run between them."""
    statement = encode(transaction, request)
    if not statement.text.is_query:
        yield load_all(statement, await transaction.execute(statement), request)
        return
    dialect, number = transaction.lease.client.dialect, transaction.next_number()
    fetch = dialect.fetch(number, _BATCH)
    result = await transaction.execute(statement.as_cursor(number), then=fetch)
    while len(rows := load_all(statement, result, request)) == _BATCH:
        yield rows
        result = await transaction.execute(fetch)
    transaction.defer(dialect.close_cursor(number))
    if commit:
        await transaction.commit()
    yield rows
