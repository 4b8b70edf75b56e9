"""A user's statement on its way to the server, and its rows on their way back, by psycopg's own rules."""

from collections.abc import Sequence
from typing import Any, Self

from psycopg import ProgrammingError, pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult
from psycopg.rows import dict_row, tuple_row

from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Text
from ridethrough.dialects.postgresql.text import read_text
from ridethrough.drivers.psycopg import private


class PsycopgStatement:
    __slots__ = (
        "_connection",
        "_query",
        "_transformer",
        "formats",
        "params",
        "sql",
        "template",
        "text",
        "types",
    )

    recurs = True

    def __init__(self, connection: Any, sql: Any, params: Any) -> None:
        self._connection = connection
        self._transformer = Transformer(connection)
        self._query = query = private.convert(self._transformer, sql, params)
        self.sql, self.params, self.types, self.formats = (
            query.query,
            query.params,
            query.types,
            query.formats,
        )
        self.template, self.text = self.sql, read_text(self.sql)

    def for_each(self, rows: list[Any]) -> list[Self]:
        """The same statement with each row's parameters."""
        statements, query = [], self._query
        for row in rows:
            query.dump(row)
            statements.append(each := self.__class__.__new__(self.__class__))
            each.sql, each.params, each.types, each.formats = (
                self.sql,
                query.params,
                query.types,
                query.formats,
            )
            each.template, each.text = self.template, self.text
        return statements

    def tuples(self, result: PGresult) -> list[Any]:
        return self.rows(result, tuple_row)

    def for_queue(self) -> Self:
        return self

    def as_cursor(self, number: int) -> "PsycopgStatement":
        self.sql = postgresql.declare_prefix(number) + self.sql
        return self

    def rowcount(self, result: PGresult) -> int:
        if result.status == pq.ExecStatus.TUPLES_OK:
            return result.ntuples
        return -1 if result.command_tuples is None else result.command_tuples

    def lastrowid(self, result: PGresult) -> None:
        return None

    def rows(self, result: PGresult, row_factory: Any, limit: int | None = None) -> list[Any]:
        if result.status != pq.ExecStatus.TUPLES_OK:
            status = (result.command_status or b"").decode()
            raise ProgrammingError(
                f"the statement produced no rows ({status}): use execute, or add RETURNING"
            )
        make_row: Any = tuple
        if (row_factory := row_factory or self._connection.row_factory) is not tuple_row:
            cursor = self._connection.cursor()
            cursor.pgresult = result
            make_row = (dict_row if row_factory is dict else row_factory)(cursor)
        self._transformer.set_pgresult(result)
        count = result.ntuples if limit is None else min(limit, result.ntuples)
        return self._transformer.load_rows(0, count, make_row)

    def value(self, result: PGresult) -> Any:
        rows = self.rows(result, tuple_row, limit=1)
        return rows[0][0] if rows and rows[0] else None


class NumberedStatement(PsycopgStatement):
    """SQL of our own making, with `$1` placeholders.

    Its values are encoded when the link first asks for them, while the server works on the one before.
    """

    def __init__(self, connection: Any, sql: bytes, text: Text, rows: Sequence[Sequence[Any]]) -> None:
        self._connection, self._transformer, self._rows = connection, Transformer(connection), rows
        self.sql, self.template, self.text = sql, sql, text

    def __getattr__(self, name: str) -> Any:
        if name not in ("params", "types", "formats"):
            raise AttributeError(name)
        values = [value for row in self._rows for value in row]
        self.params = self._transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        self.types, self.formats = self._transformer.types or (), self._transformer.formats
        return getattr(self, name)
