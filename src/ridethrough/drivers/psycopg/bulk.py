"""Many rows at once: COPY where it gives what INSERT would, and otherwise INSERT with many rows."""

import datetime
import decimal
import uuid
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

from psycopg import sql
from psycopg.adapt import Transformer
from psycopg.types.json import Json, Jsonb

from ridethrough.dialects.base import Fault, Text
from ridethrough.drivers.base import Rows, Written
from ridethrough.drivers.psycopg import private
from ridethrough.drivers.psycopg.statement import NumberedStatement, PsycopgStatement
from ridethrough.drivers.upserts import upsert_ending
from ridethrough.engine.batches import split_batch
from ridethrough.engine.savepoints import savepoint
from ridethrough.engine.transaction import Transaction

# A COPY passes over views' and tables' rules, row security, and the guard on GENERATED ALWAYS.
_COLUMN_TYPES = """SELECT a.attname::text, a.atttypid::regtype::text
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid
WHERE c.oid = pg_catalog.to_regclass(%s) AND c.relkind IN ('r', 'p')
  AND NOT (c.relhasrules OR c.relrowsecurity) AND a.attnum > 0 AND a.attidentity <> 'a'"""

# COPY reads each value as text of the column's type, where INSERT casts it. These pairs agree.
_WHOLE: set[type] = {int}
_AGREES: dict[str, set[type]] = {
    "smallint": _WHOLE,
    "integer": _WHOLE,
    "bigint": _WHOLE,
    "numeric": {int, decimal.Decimal},
    "double precision": {int, float, decimal.Decimal},
    "boolean": {bool},
    "bytea": {bytes},
    "uuid": {uuid.UUID},
    "date": {datetime.date},
    "timestamp with time zone": {datetime.datetime},
    "timestamp without time zone": {datetime.datetime},
    "json": {Json},
    "jsonb": {Json, Jsonb},
}
_ALWAYS = {str, type(None)}
_COPY_BYTES = 64 * 1024
_MOST_PARAMETERS = 30_000
_MOST_ROWS = 200
_INSERTS_AT_ONCE = 100
_WORTH_COPYING = 100
"""For fewer rows, asking about the table costs more than COPY saves."""
_WRITE = Text(writes=True)


class Target:
    def __init__(self, link: Any, table: Sequence[str], columns: Sequence[str]) -> None:
        self._link, self._connection = link, link.connection
        self.columns = columns
        self.name = self._quote(*table)
        self._into = f"{self.name} ({self._list(columns)})"
        self.rows_at_once = max(1, min(_MOST_ROWS, _MOST_PARAMETERS // len(columns)))

    async def write(
        self, transaction: Transaction, rows: Rows, conflict: Sequence[str], returning: Sequence[str]
    ) -> Written:
        ending = upsert_ending(self._quote, self.columns, conflict, returning)
        if not ending and len(rows) >= _WORTH_COPYING and await self._copies_alike(transaction, rows):
            transaction.expect_write()
            return await transaction.run_foreign(
                lambda: self._link.copy_in(self._copy_sql(), self._copy_data(rows))
            ), []
        count, answers = 0, []
        for chunk in split_batch(rows, _INSERTS_AT_ONCE * self.rows_at_once):
            for statement, result in await self._insert_all(transaction, chunk, ending, bool(conflict)):
                count += statement.rowcount(result)
                answers += statement.tuples(result) if returning else []
        return count, answers

    async def _insert_all(
        self, transaction: Transaction, rows: Rows, ending: str, upserts: bool
    ) -> list[tuple[PsycopgStatement, Any]]:
        """Each statement with its result."""

        async def send(size: int) -> list[tuple[PsycopgStatement, Any]]:
            statements = [self._insert(chunk, ending) for chunk in split_batch(rows, size)]
            return list(zip(statements, await transaction.execute_all(statements), strict=True))

        if not upserts:
            return await send(self.rows_at_once)
        try:
            async with savepoint(transaction):
                return await send(self.rows_at_once)
        except Exception as error:
            if transaction.doom or transaction.dialect.fault(error) is not Fault.SAME_ROW_TWICE:
                raise
        return await send(
            1
        )  # one statement cannot change a row twice; one by one, the last row for a key wins

    async def _copies_alike(self, transaction: Transaction, rows: Rows) -> bool:
        question = PsycopgStatement(self._connection, _COLUMN_TYPES, (self.name,))
        column_types = dict(question.tuples((await transaction.execute(question))[0]))
        for index, column in enumerate(self.columns):
            if (column_type := column_types.get(column)) is None:
                return False
            found = set(map(type, map(itemgetter(index), rows))) - _ALWAYS
            if not found <= _AGREES.get(column_type, set()):
                return False
            if found and column_type == "timestamp without time zone":  # COPY would drop an offset unheeded
                values = (row[index] for row in rows if type(row[index]) is datetime.datetime)
                if any(map(attrgetter("tzinfo"), values)):
                    return False
        return True

    def _copy_sql(self) -> bytes:
        return f"COPY {self._into} FROM STDIN".encode(self._connection.info.encoding)

    def _copy_data(self, rows: Rows) -> Iterator[bytearray]:
        transformer, buffer, format_row = Transformer(self._connection), bytearray(), private.format_copy_row
        for row in rows:
            format_row(row, transformer, buffer)
            if len(buffer) > _COPY_BYTES:
                yield buffer
                buffer = bytearray()
        yield buffer

    def _insert(self, rows: Rows, ending: str) -> PsycopgStatement:
        text = f"INSERT INTO {self._into} VALUES {_placeholders(len(rows), len(self.columns))}{ending}"
        encoded = text.encode(self._connection.info.encoding)
        return NumberedStatement(self._connection, encoded, _WRITE, rows)

    def _quote(self, *parts: str) -> str:
        return sql.Identifier(*parts).as_string(self._connection)

    def _list(self, names: Sequence[str]) -> str:
        return ", ".join(map(self._quote, names))


@lru_cache(maxsize=32)
def _placeholders(rows: int, width: int) -> str:
    return ",".join(f"({','.join(f'${row * width + n + 1}' for n in range(width))})" for row in range(rows))
