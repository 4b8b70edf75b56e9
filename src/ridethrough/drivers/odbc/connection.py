"""What a program or SQLAlchemy holds in place of pyodbc's connection and cursors.

ODBC cannot say whether a transaction is open, and its handles must not be touched while a call that was
given up on still runs. So these keep pyodbc's interface, and pass each statement to the link.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import pyodbc

from ridethrough.drivers.dbapi.statement import Fetched
from ridethrough.drivers.odbc.channel import Action, for_each

if TYPE_CHECKING:
    from ridethrough.drivers.odbc.link import OdbcLink


class Connection:
    OperationalError = pyodbc.OperationalError
    link: "OdbcLink"
    autocommit = True
    """Without it, the link begins a transaction before the first statement."""
    _driver_connection: Any

    def __init__(self, connection: Any, link: "OdbcLink") -> None:
        vars(self).update(_driver_connection=connection, link=link)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver_connection, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "autocommit":
            if value and not self.autocommit:
                self.commit()  # as ODBC does
            vars(self)[name] = bool(value)
        else:
            setattr(self._driver_connection, name, value)

    @property
    def closed(self) -> bool:
        return self.link.is_closed()

    def cursor(self) -> "Cursor":
        return Cursor(self)

    def execute(self, sql: str, *params: Any) -> "Cursor":
        return self.cursor().execute(sql, *params)

    def commit(self) -> None:
        self.link.end_for_program(commit=True)

    def rollback(self) -> None:
        self.link.end_for_program(commit=False)

    def close(self) -> None:
        self.link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if not self.autocommit:
            self.link.end_for_program(commit=kind is None)


class Cursor:
    """All of a statement's results are here once `execute` returns, and any error among them is raised."""

    arraysize = 1
    fast_executemany = False

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.messages: list[Any] = []
        self.input_sizes: Any = None
        self._show([Fetched()])

    def execute(self, sql: str, *params: Any) -> Self:
        return self._run(sql, [lambda cursor: cursor.execute(sql, *params)])

    def executemany(self, sql: str, rows: Iterable[Any]) -> None:
        def all_at_once(cursor: Any) -> None:
            cursor.fast_executemany = True
            cursor.executemany(sql, rows)

        self._run(sql, [all_at_once] if self.fast_executemany else for_each(sql, rows), is_many=True)
        self.rowcount = -1

    def __getattr__(self, name: str) -> Callable[..., Self]:
        """`tables`, `columns` and the other questions to the catalogue."""
        question = getattr(pyodbc.Cursor, name)
        return lambda *args, **kwargs: self._run("SELECT", [lambda cursor: question(cursor, *args, **kwargs)])

    def _run(self, sql: str, actions: list[Action], is_many: bool = False) -> Self:
        if self.input_sizes is not None:
            actions = [partial(self._with_sizes, action) for action in actions]
        link = self.connection.link
        self._show([Fetched()])
        self._show(link.run_for_program(sql, actions, is_many) or [Fetched()])
        self.messages = link.channel.messages
        return self

    def _with_sizes(self, action: Action, cursor: Any) -> None:
        cursor.setinputsizes(self.input_sizes)
        action(cursor)

    def _show(self, results: Iterable[Fetched]) -> None:
        self._later = deque(results)
        self.nextset()

    def nextset(self) -> bool:
        has_more = bool(self._later)
        result = self._later.popleft() if has_more else Fetched()
        self.description, self.rowcount, self._rows = result.description, result.rowcount, deque(result.rows)
        return has_more

    def fetchmany(self, size: int | None = None) -> list[Any]:
        if self.description is None:
            raise pyodbc.ProgrammingError("No results. The statement was not a query.")
        return [self._rows.popleft() for _ in range(min(size or self.arraysize, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchval(self) -> Any:
        return row[0] if (row := self.fetchone()) else None

    def skip(self, count: int) -> None:
        if count:
            self.fetchmany(count)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def setinputsizes(self, sizes: Any) -> None:
        self.input_sizes = sizes

    def setoutputsize(self, *ignored: object) -> None:
        pass

    def cancel(self) -> None:
        self.connection.link.channel.cancel()

    def commit(self) -> None:
        self.connection.commit()

    def rollback(self) -> None:
        self.connection.rollback()

    def close(self) -> None:
        self._show([Fetched()])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.connection.__exit__(kind)
