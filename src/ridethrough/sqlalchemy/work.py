"""One statement of SQLAlchemy's, as the engine's `Work`."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ridethrough.coroutines import drive
from ridethrough.dialects.base import Dialect
from ridethrough.sqlalchemy import private


class Work:
    def __init__(
        self, dialect: Dialect, context: Any, run: Callable[..., None], sql: str, params: Any, is_plain: bool
    ) -> None:
        self.sql, self.params = sql, params
        self.template = sql.encode(errors="replace")
        self.text = dialect.read_text(self.template)
        self.is_plain = is_plain and not private.is_server_side(context)
        self._context, self._run = context, run
        self._fairy = private.fairy_of(context)
        self._connection = self._fairy.dbapi_connection

    def cursor(self) -> Any:
        cursor = self._dbapi_cursor()
        return private.inner_cursor(cursor) if self._context.dialect.is_async else cursor

    def run(self) -> None:
        self._run(self._dbapi_cursor())

    def note_filled(self) -> None:
        context = self._context
        if context.dialect.is_async and context.dialect.name == "postgresql":
            if (inner := self.cursor()).description is not None:
                private.buffer_rows(context.cursor, drive(inner.fetchall()))
        elif context.dialect.driver != "psycopg" and context.cursor.description is not None:
            context.cursor = _Rows(context.cursor)

    def _dbapi_cursor(self) -> Any:
        context = self._context
        if self._fairy.dbapi_connection is not self._connection or isinstance(context.cursor, _Rows):
            self._connection = self._fairy.dbapi_connection
            sizes = getattr(context.cursor, "input_sizes", None)
            context.cursor = context.create_cursor()
            if sizes:  # they decide the parameters' types on SQL Server
                context.cursor.setinputsizes(sizes)
        return context.cursor


class _Rows:
    """A cursor's rows, kept where the loss of its connection cannot take them."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor
        self._rows = deque(cursor.fetchall())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def fetchone(self) -> Any:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int = 1) -> list[Any]:
        return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))
