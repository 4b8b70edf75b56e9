"""A MySQL connection of `Database`'s own."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from ridethrough.dialects.base import Command
from ridethrough.dialects.mysql import MySQL
from ridethrough.dialects.mysql.text import Course, read_course
from ridethrough.drivers.base import Watch
from ridethrough.drivers.dbapi.statement import DbapiStatement, Fetched, fetched_from
from ridethrough.drivers.mysql.bulk import MySQLTarget
from ridethrough.drivers.mysql.link import MySQLLink
from ridethrough.drivers.mysql.wire import ready_to_join
from ridethrough.errors import UsageError


class _Statement(DbapiStatement):
    keeps_all_results = False
    link: "NativeMySQLLink"

    def for_queue(self) -> Self:
        self.is_queued, self.sql, self.params = True, self.link.merged(self), None
        return self

    @property
    def is_buffered(self) -> bool:
        return self.cursor_number is None


class NativeMySQLLink(MySQLLink):
    def __init__(self, connection: Any, dialect: MySQL) -> None:
        super().__init__(connection)
        self._dialect = dialect
        self._row_factory: Any = None
        self._watch: Watch | None = None
        self._in_transaction = self._is_unguarded = False
        self._streaming: tuple[int, Any] | None = None
        """The one cursor whose rows are still on their way."""
        self._unread: dict[int, tuple[Any, deque[Any]]] = {}

    def encode(self, sql: Any, params: Any) -> _Statement:
        statement = _Statement(self._dialect, sql, params, self._row_factory)
        if statement.text.is_script and params is not None:
            raise UsageError("Several statements in one string cannot have parameters. Send them one by one.")
        statement.link = self
        return statement

    def merged(self, statement: _Statement) -> Any:
        return self._driver.cursors.Cursor(self.connection).mogrify(statement.sql, statement.params)

    def target(self, table: Sequence[str], columns: Sequence[str]) -> MySQLTarget:
        return MySQLTarget(self, self._dialect, table, columns)

    def use_row_factory(self, row_factory: Any) -> None:
        self._row_factory = row_factory

    def finish_set_up(self) -> None:
        pass

    def _as_command(self, statement: _Statement) -> Command | None:
        if not statement.is_queued or not read_course(statement.template).is_one:
            return None
        sql = statement.sql
        data = sql.encode(self.connection.encoding, "surrogateescape") if isinstance(sql, str) else sql
        data = ready_to_join(data)
        return None if b";\n" in data else Command("queued", data)

    async def _execute(self, statement: _Statement) -> Fetched | None:
        driver = self._driver
        cursor = await driver.new_cursor(unbuffered=not statement.is_buffered)
        await driver.finish(statement.run_on(cursor))
        if statement.cursor_number is not None:
            self._streaming = (statement.cursor_number, cursor)
            return None
        result = fetched_from(cursor, await driver.finish(cursor.fetchall()) if cursor.description else ())
        if statement.keeps_all_results:
            rows = list(result.rows)
            while await driver.finish(cursor.nextset()):
                rows += await driver.finish(cursor.fetchall())
            return result._replace(rows=rows)
        if statement.text.is_script or statement.text.may_commit or statement.text.commits:
            await self.wire.drain()
        return result

    # Streams. Rows come only in one run, so a statement in mid-stream makes us hold the rest.

    async def _run_own(self, command: Command) -> Fetched | None:
        number = int(command.params[0])
        if command.name == "close_cursor":
            await self._make_way()
            self._unread.pop(number, None)
            return None
        count = int(command.params[1])
        if self._streaming and self._streaming[0] == number:
            cursor = self._streaming[1]
            return fetched_from(cursor, await self._driver.finish(cursor.fetchmany(count)))
        description, rows = self._unread[number]
        return Fetched(description, [rows.popleft() for _ in range(min(count, len(rows)))])

    async def _make_way(self) -> None:
        if streaming := self._streaming:
            self._streaming, (number, cursor) = None, streaming
            self._unread[number] = (cursor.description, deque(await self._driver.finish(cursor.fetchall())))
        if not self.wire.is_open:
            self._unread.clear()

    # The driver's own connection

    def lend(self, watch: Watch, autocommit: bool) -> None:
        self._watch, self._in_transaction = watch, not autocommit

    def take_back(self, keep_changes: bool = False) -> None:
        self._watch, self._in_transaction = None, False

    def unguarded_connection(self) -> Any:
        self._is_unguarded = True  # a session's connection is closed with it
        return self.connection

    async def _run_unseen(self, course: Course, send: Callable[[], Awaitable[Any]]) -> Any:
        async def in_turn() -> Any:
            await self._make_way()
            return await send()

        if self._watch:
            return await self._watch(in_turn, course.text)
        self._require_lent()
        return await in_turn()

    async def _on_end(self, command: Command) -> None:
        self._refuse_in_transaction()
        await super()._on_end(command)

    async def _on_autocommit(self, is_on: Any) -> None:
        self._refuse_in_transaction()
        await super()._on_autocommit(is_on)

    def _require_lent(self) -> None:
        if not (self._watch or self._is_unguarded):
            raise UsageError(
                "This connection went back to the pool. Use it only inside the function that was given it."
            )

    def _refuse_in_transaction(self) -> None:
        self._require_lent()
        if self._in_transaction:
            self.wire.failure = self.wire.failure or UsageError(
                "The body tried to end its transaction. Return to commit, and raise to roll back. "
                "Nothing was committed."
            )
            raise self.wire.failure
