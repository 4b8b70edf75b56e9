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

from ridethrough.dialects.base import Text
from ridethrough.drivers.psycopg import private
from ridethrough.drivers.psycopg.statement import NumberedStatement, PsycopgStatement

Rows = Sequence[Sequence[Any]]

# A COPY passes over views' and tables' rules, row security, and the guard on GENERATED ALWAYS.
COLUMN_TYPES = """SELECT a.attname::text, a.atttypid::regtype::text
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
_WRITE = Text(writes=True)


class Target:
    def __init__(self, connection: Any, table: str | Sequence[str], columns: Sequence[str]) -> None:
        self._connection = connection
        self.columns = columns
        self.name = self._quote(*([table] if isinstance(table, str) else table))
        self._into = f"{self.name} ({self._list(columns)})"
        self.rows_at_once = max(1, min(_MOST_ROWS, _MOST_PARAMETERS // len(columns)))

    def copies_alike(self, column_types: dict[str, str], rows: Rows) -> bool:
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

    def copy_sql(self) -> bytes:
        return f"COPY {self._into} FROM STDIN".encode(self._connection.info.encoding)

    def copy_data(self, rows: Rows) -> Iterator[bytearray]:
        transformer, buffer, format_row = Transformer(self._connection), bytearray(), private.format_copy_row
        for row in rows:
            format_row(row, transformer, buffer)
            if len(buffer) > _COPY_BYTES:
                yield buffer
                buffer = bytearray()
        yield buffer

    def ending(self, conflict: Sequence[str], returning: Sequence[str]) -> str:
        text = ""
        if conflict:
            # DO NOTHING would return no row for one that exists.
            changed = [name for name in self.columns if name not in conflict] or conflict[: bool(returning)]
            updates = ", ".join(f"{name} = excluded.{name}" for name in map(self._quote, changed))
            action = f"UPDATE SET {updates}" if updates else "NOTHING"
            text = f" ON CONFLICT ({self._list(conflict)}) DO {action}"
        return text + (f" RETURNING {self._list(returning)}" if returning else "")

    def insert(self, rows: Rows, ending: str) -> PsycopgStatement:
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
