"""Upserts and returned values on MySQL, which has no RETURNING and no conflict target."""

from collections.abc import Iterator, Sequence
from typing import Any

from ridethrough.dialects.mysql import errors
from ridethrough.drivers.base import Rows, Written
from ridethrough.drivers.dbapi.bulk import Target
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import UsageError

_PAIRS_AT_ONCE = 100
_OUT_OF_RANGE = 1690
_KEYS = """SELECT s.index_name, s.column_name, c.extra LIKE '%%auto_increment%%'
FROM information_schema.statistics s JOIN information_schema.columns c ON c.column_name = s.column_name
WHERE s.table_schema = COALESCE(%(schema)s, DATABASE()) AND s.table_name = %(table)s AND s.non_unique = 0
  AND c.table_schema = COALESCE(%(schema)s, DATABASE()) AND c.table_name = %(table)s"""


class MySQLTarget(Target):
    async def write(
        self, transaction: Transaction, rows: Rows, conflict: Sequence[str], returning: Sequence[str]
    ) -> Written:
        if not (conflict or returning):
            return await self._insert(transaction, rows, ""), []
        keys = await self._unique_keys(transaction)
        if conflict and keys and {name.lower() for name in conflict} not in map(set, keys):
            raise UsageError(f"The columns of conflict= must be those of a unique key of {self._table[-1]}.")
        ending = self._ending(conflict)
        if conflict and returning and (numbered := [name for key in keys[:1] for name in key if key[name]]):
            ending += ", {0} = LAST_INSERT_ID({0})".format(self._stored(numbered[0]))  # says which row it was
        try:
            if returning:
                return len(rows), await self._insert_and_read(
                    transaction, rows, ending, keys, conflict, returning
                )
            await self._insert(transaction, rows, ending)
        except Exception as error:
            if not conflict or errors.number(error) != _OUT_OF_RANGE or "~" not in str(error):
                raise
            message = "A row has the same value as another in a unique key other than that of conflict=."
            raise self._link.connection.IntegrityError(1062, message) from None
        return len(rows), []  # the server counts a changed row twice

    def _ending(self, conflict: Sequence[str]) -> str:
        if not conflict:
            return ""
        is_mariadb = "MariaDB" in self._link.connection.get_server_info()
        alias, new = ("", "VALUES({})") if is_mariadb else (" AS ridethrough_new", "ridethrough_new.{}")
        # The server updates on any unique key. This overflows if the row that it found is another one.
        same = " AND ".join(f"{self._stored(name)} <=> {new.format(self._quote(name))}" for name in conflict)
        first = self._stored(conflict[0])
        others = [self._quote(name) for name in self._columns if name not in conflict]
        updates = [
            f"{first} = IF(~0 + (NOT ({same})), {first}, {first})",
            *(f"{name} = {new.format(name)}" for name in others),
        ]
        return f"{alias} ON DUPLICATE KEY UPDATE {', '.join(updates)}"

    def _stored(self, column: str) -> str:
        return f"{self._name}.{self._quote(column)}"

    async def _unique_keys(self, transaction: Transaction) -> list[dict[str, bool]]:
        """The columns of each, and whether the server numbers them."""
        place = {"schema": self._table[0] if len(self._table) > 1 else None, "table": self._table[-1]}
        keys: dict[str, dict[str, bool]] = {}
        for key, column, is_numbered in (await self._run(transaction, _KEYS, place)).rows:
            keys.setdefault(key, {})[column.lower()] = bool(is_numbered)
        return sorted(keys.values(), key=lambda key: not any(key.values()))

    async def _insert_and_read(
        self,
        transaction: Transaction,
        rows: Rows,
        ending: str,
        keys: list[dict[str, bool]],
        conflict: Sequence[str],
        returning: Sequence[str],
    ) -> list[Any]:
        """Each row is read back by a unique key, many to a round trip."""
        places = {name.lower(): index for index, name in enumerate(self._columns)}
        usable = (
            key for key in keys if all(is_numbered or name in places for name, is_numbered in key.items())
        )
        named = (
            key
            for key in keys
            if [*key.values()] == [True] or set(key) == {name.lower() for name in conflict}
        )
        if (key := next(named if conflict else usable, None)) is None:
            raise UsageError("On MySQL, returning= needs an AUTO_INCREMENT key, or a unique one in columns.")
        where = " AND ".join(
            f"{self._quote(name)} = " + ("IF(%s, %s, LAST_INSERT_ID())" if is_numbered else "%s")
            for name, is_numbered in key.items()
        )
        read_back = f"SELECT {self._list(returning)} FROM {self._name} WHERE {where}"
        pair = f"{self._into}{self._row}{ending};\n{read_back}"

        def values(row: Sequence[Any]) -> Iterator[Any]:
            yield from row
            for name, is_numbered in key.items():
                yield from [row[places[name]] if name in places else None] * (2 if is_numbered else 1)

        answers: list[Any] = []
        for chunk in self._within_a_packet(rows, _PAIRS_AT_ONCE):
            statement: Any = self._link.encode(";\n".join([pair] * len(chunk)), None)
            statement.params, statement.keeps_all_results = (
                [each for row in chunk for each in values(row)],
                True,
            )
            answers += (await transaction.execute(statement))[0].rows
        return answers
