"""`execute_many`, `insert_many` and `upsert_many`, inside a transaction."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ridethrough.engine.savepoints import require_turn
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import InvalidValue, UsageError
from ridethrough.native.statements import Request, Result, encode, link_of

Table = str | Sequence[str]
Names = str | Sequence[str]

_STATEMENTS_AT_ONCE = 1000
_ROWS_AT_ONCE = 200_000
"""Of an iterator, which is not held whole."""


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
            results = await transaction.execute_all(first.for_each(chunk))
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
    transaction.require_usable()
    require_turn(transaction)
    columns = _names("columns", columns)
    conflicting = () if conflict is None else _names("conflict", conflict)
    returned = () if returning is None else _names("returning", returning)
    target = link_of(transaction.line).target(_names("table", table), columns)
    count = given = 0
    answers: list[Any] = []
    with _all_or_nothing(transaction):
        for part in _chunks(rows, _ROWS_AT_ONCE):
            written, more = await target.write(
                transaction, _in_column_order(part, columns), conflicting, returned
            )
            count, given = count + written, given + len(part)
            answers += more
            if returned and len(answers) != given:
                transaction.misuse(
                    "What was returned does not match the input: a trigger or rule skipped rows, or "
                    "their key was not stored as it was given."
                )
    if returning is None:
        return Result(count)
    return [value for (value,) in answers] if isinstance(returning, str) else answers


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
