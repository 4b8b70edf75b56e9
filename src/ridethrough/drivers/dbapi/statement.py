"""A user's statement for a DB-API cursor, and what came back."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ridethrough.dialects.base import Row, Text
from ridethrough.dialects.plain import PlainDialect
from ridethrough.errors import UsageError


class Fetched(NamedTuple):
    """A row factory is given this in place of a cursor."""

    description: Any = None
    rows: Sequence[Any] = ()
    rowcount: int = -1
    lastrowid: int | None = None


def fetched_from(cursor: Any, rows: Sequence[Any]) -> Fetched:
    count = len(rows) if cursor.description and cursor.rowcount < 0 else cursor.rowcount
    return Fetched(cursor.description, rows, count, getattr(cursor, "lastrowid", None) or None)


def row_of(result: Fetched | None) -> Row:
    values = result.rows[0] if result and result.rows else ()
    return [
        None if value is None else value.decode() if isinstance(value, bytes) else str(value)
        for value in values
    ]


def _as_it_is_now(value: Any) -> Any:
    """The caller may fill a list or a buffer again before the statement is sent."""
    if isinstance(value, dict):
        return {key: _as_it_is_now(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_as_it_is_now, value))
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


class DbapiStatement:
    is_many = is_queued = False
    cursor_number: int | None = None

    def __init__(self, dialect: PlainDialect, sql: Any, params: Any, row_factory: Any = None) -> None:
        if not isinstance(sql, str | bytes):
            raise UsageError(f"A statement must be text, not {type(sql).__name__}.")
        self.sql, self.params = sql, params
        self.template = sql if isinstance(sql, bytes) else sql.encode(errors="replace")
        self.text: Text = dialect.read_text(self.template)
        self._row_factory = row_factory

    def run_on(self, cursor: Any) -> Any:
        if self.is_many:
            return cursor.executemany(self.sql, self.params)
        return cursor.execute(self.sql) if self.params is None else cursor.execute(self.sql, self.params)

    def for_each(self, rows: list[Any]) -> list[Self]:
        many = copy.copy(self)
        many.is_many, many.params = True, rows
        return [many]

    def for_queue(self) -> Self:
        self.is_queued, self.params = True, _as_it_is_now(self.params)
        return self

    def as_cursor(self, number: int) -> Self:
        self.cursor_number = number
        return self

    def rowcount(self, result: Fetched) -> int:
        return result.rowcount

    def lastrowid(self, result: Fetched) -> int | None:
        return result.lastrowid

    def rows(self, result: Fetched, row_factory: Any, limit: int | None = None) -> list[Any]:
        rows = self._rows(result)[:limit]
        if (row_factory := row_factory or self._row_factory) is None:
            return list(rows if not rows or type(rows[0]) is tuple else map(tuple, rows))
        if row_factory is dict:
            names = [column[0] for column in result.description]
            return [dict(zip(names, row, strict=True)) for row in rows]
        return list(map(row_factory(result), rows))

    def value(self, result: Fetched) -> Any:
        rows = self._rows(result)
        return rows[0][0] if rows else None

    def _rows(self, result: Fetched) -> Sequence[Any]:
        if not result.description:
            raise UsageError("The statement produced no rows. Use execute, whose result has lastrowid.")
        return result.rows
