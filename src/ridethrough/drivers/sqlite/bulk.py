"""Upserts and returned values on SQLite."""

from collections.abc import Sequence

from ridethrough.drivers.base import Rows, Written
from ridethrough.drivers.dbapi.bulk import Target
from ridethrough.drivers.upserts import upsert_ending
from ridethrough.engine.transaction import Transaction


class SQLiteTarget(Target):
    async def write(
        self, transaction: Transaction, rows: Rows, conflict: Sequence[str], returning: Sequence[str]
    ) -> Written:
        ending = upsert_ending(self._quote, self._columns, conflict, returning)
        if not returning:
            return await self._insert(transaction, rows, ending), []
        answers = []
        for row in rows:  # the order of what one statement returns is not promised
            answers += (await self._run(transaction, self._into + self._row + ending, row)).rows
        return len(answers), answers
