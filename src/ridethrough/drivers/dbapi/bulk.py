"""Many rows at once, as INSERT with many rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from ridethrough.dialects.plain import PlainDialect
from ridethrough.drivers.base import NativeLink, Rows, Written
from ridethrough.engine.batches import split_batch
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import UsageError

_MOST_ROWS = 500
_MOST_CHARACTERS = 200_000


class Target:
    def __init__(
        self, link: NativeLink, dialect: PlainDialect, table: Sequence[str], columns: Sequence[str]
    ) -> None:
        self._link, self._dialect, self._table, self._columns = link, dialect, table, columns
        self._name = ".".join(map(self._quote, table))
        self._into = f"INSERT INTO {self._name} ({self._list(columns)}) VALUES "
        self._row = f"({', '.join([dialect.PLACEHOLDER] * len(columns))})"

    async def write(
        self, transaction: Transaction, rows: Rows, conflict: Sequence[str], returning: Sequence[str]
    ) -> Written:
        if conflict or returning:
            raise UsageError(
                "upsert_many and returning= need SQL that ridethrough does not have for this database. "
                "Use execute_many with your own statement."
            )
        return await self._insert(transaction, rows, ""), []

    async def _insert(self, transaction: Transaction, rows: Rows, ending: str) -> int:
        count, size = 0, max(1, min(_MOST_ROWS, self._dialect.MOST_PARAMETERS // len(self._columns)))
        for chunk in self._within_a_packet(rows, size):
            sql = self._into + ", ".join([self._row] * len(chunk)) + ending
            count += (await self._run(transaction, sql, [value for row in chunk for value in row])).rowcount
        return count

    def _within_a_packet(self, rows: Rows, size: int) -> Iterator[Rows]:
        """Chunks of `size` rows, or fewer where their values are long."""
        for chunk in split_batch(rows, size):
            length = sum(len(value) for row in chunk for value in row if isinstance(value, str | bytes))
            if length > _MOST_CHARACTERS and size > 1:
                yield from self._within_a_packet(chunk, size // 2)
            else:
                yield chunk

    async def _run(self, transaction: Transaction, sql: str, params: Any) -> Any:
        return (await transaction.execute(self._link.encode(sql, params)))[0]

    def _quote(self, name: str) -> str:
        quoted = self._dialect.quote(name)
        return quoted.replace("%", "%%") if self._dialect.PLACEHOLDER == "%s" else quoted

    def _list(self, names: Sequence[str]) -> str:
        return ", ".join(map(self._quote, names))
