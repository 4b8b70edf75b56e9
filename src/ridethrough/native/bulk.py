"""`execute_many`, `insert_many` and `upsert_many`, inside a transaction."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from ridethrough.dialects.base import Fault
from ridethrough.engine.savepoints import require_turn, savepoint
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import InvalidValue, UsageError
from ridethrough.native.statements import Request, Result, encode, execute, load_all

if TYPE_CHECKING:
    from ridethrough.drivers.psycopg.bulk import Target
    from ridethrough.drivers.psycopg.link import PsycopgLink

Table = str | Sequence[str]
Names = str | Sequence[str]

_STATEMENTS_AT_ONCE = 1000
_INSERTS_AT_ONCE = 100
_ROWS_AT_ONCE = 200_000
"""Of an iterator, which is not held whole."""
_WORTH_COPYING = 100
"""For fewer rows, asking about the table costs more than COPY saves."""


def copies_of(rows: Iterable[Any]) -> Iterator[Any]:
    """A generator may fill and yield the same list or dict again and again."""
    return (row.copy() if isinstance(row, list | dict) else row for row in rows)


def _chunks(rows: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(rows) if isinstance(rows, list | tuple) else copies_of(rows)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


async def execute_many(transaction: Transaction, sql: Any, rows: Iterable[Any]) -> Result:
    count = 0
    with _all_or_nothing(transaction):
        for chunk in _chunks(rows, _STATEMENTS_AT_ONCE):
            first = encode(transaction, Request(sql, chunk[0]))
            statements = first.for_each(chunk)
            transaction.before_statement(first.template, first.text)
            results = (await transaction.send(list(statements))).results[-len(chunk) :]
            count += sum(max(0, first.rowcount(result)) for result in results)
    return Result(count)


async def insert_many(
    transaction: Transaction,
    table: Table,
    columns: Sequence[str],
    rows: Iterable[Any],
    conflict: Names | None,
    returning: Names | None,
) -> Any:
    from ridethrough.drivers.psycopg.bulk import Target

    transaction.require_usable()
    require_turn(transaction)
    _names("table", table)
    columns = _names("columns", columns)
    conflicting = () if conflict is None else _names("conflict", conflict)
    returned = () if returning is None else _names("returning", returning)
    target = Target(cast("PsycopgLink", transaction.line.link).connection, table, columns)
    ending, count, given = target.ending(conflicting, returned), 0, 0
    answers: list[Any] = []
    with _all_or_nothing(transaction):
        for part in _chunks(rows, _ROWS_AT_ONCE):
            part, given = _in_column_order(part, columns), given + len(part)
            if not ending and len(part) >= _WORTH_COPYING and await _copies_alike(transaction, target, part):
                count += await _copy(transaction, target, part)
                continue
            for chunk in _chunks(part, _INSERTS_AT_ONCE * target.rows_at_once):
                for statement, result in await _insert(transaction, target, chunk, ending, bool(conflicting)):
                    count += statement.rowcount(result)
                    answers += statement.tuples(result) if returned else ()
            if returned and len(answers) != given:
                transaction.misuse(
                    "A trigger or rule skipped rows, so what was returned does not match the input."
                )
    if returning is None:
        return Result(count)
    return [value for (value,) in answers] if isinstance(returning, str) else answers


async def _copies_alike(transaction: Transaction, target: "Target", rows: list[Any]) -> bool:
    from psycopg.rows import tuple_row

    from ridethrough.drivers.psycopg.bulk import COLUMN_TYPES

    column_types = await execute(transaction, Request(COLUMN_TYPES, (target.name,), tuple_row), load_all)
    return target.copies_alike(dict(column_types), rows)


async def _copy(transaction: Transaction, target: "Target", rows: list[Any]) -> int:
    transaction.expect_write()
    link = cast("PsycopgLink", transaction.line.link)
    return await transaction.run_foreign(lambda: link.copy_in(target.copy_sql(), target.copy_data(rows)))


async def _insert(
    transaction: Transaction, target: "Target", rows: list[Any], ending: str, upserts: bool
) -> list[tuple[Any, Any]]:
    """Each statement with its result."""

    async def send(size: int) -> list[tuple[Any, Any]]:
        statements = [target.insert(chunk, ending) for chunk in _chunks(rows, size)]
        transaction.before_statement(statements[0].template, statements[0].text)
        results = (await transaction.send(list(statements))).results
        return list(zip(statements, results[-len(statements) :], strict=True))

    if not upserts:
        return await send(target.rows_at_once)
    try:
        async with savepoint(transaction):
            return await send(target.rows_at_once)
    except Exception as error:
        if transaction.doom or transaction.dialect.fault(error) is not Fault.SAME_ROW_TWICE:
            raise
    return await send(1)  # one statement cannot change a row twice; one by one, the last row for a key wins


@contextmanager
def _all_or_nothing(transaction: Transaction) -> Iterator[None]:
    """A bad row that only the client saw must not leave the rows before it to be committed."""
    try:
        yield
    except Exception as error:
        transaction.doom = transaction.doom or error
        raise


def _names(what: str, names: Names) -> tuple[str, ...]:
    found = (names,) if isinstance(names, str) else tuple(names)
    if not found or not all(isinstance(name, str) and name and "\0" not in name for name in found):
        raise InvalidValue(f"{what} takes a name, or a list of one or more names.")
    return found


def _in_column_order(rows: list[Any], columns: Sequence[str]) -> list[Any]:
    kinds = set(map(type, rows))
    if not kinds <= {tuple, list}:
        if any(issubclass(kind, str | bytes) or not hasattr(kind, "__getitem__") for kind in kinds):
            raise UsageError("Each row must be a tuple, a list or a dict. For one column, write (value,).")
        rows = [[row[name] for name in columns] if isinstance(row, Mapping) else list(row) for row in rows]
    if (widths := set(map(len, rows))) != {len(columns)}:
        raise UsageError(
            f"There are {len(columns)} columns, and a row with {(widths - {len(columns)}).pop()} values."
        )
    return rows
