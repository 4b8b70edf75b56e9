"""A MySQL connection as the engine's `Link`."""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from ridethrough.coroutines import drive
from ridethrough.dialects.base import Command, Row
from ridethrough.dialects.mysql.dialect import COMMIT, ROLLBACK
from ridethrough.dialects.mysql.ledger import END
from ridethrough.dialects.mysql.text import Course, read_course
from ridethrough.drivers.dbapi.statement import Fetched, row_of
from ridethrough.drivers.mysql.wire import Wire
from ridethrough.engine.ports import Reply, Status

_MOST_AT_ONCE = 50_000


class MySQLLink:
    """It takes over the connection's own methods, and so sees every statement, whoever sends it."""

    heard_at = 0.0
    hears_all = answers_all = wrote_unseen = False

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.wire = wire = Wire(connection)
        self._driver, self._tether = wire.driver, wire.tether
        self._is_closed = self._is_closing = False
        self._calls = 0
        self._course: Course | None = None
        """Of the statement that `exchange` is running."""
        self._before: Sequence[Command] = ()
        self._after: Sequence[Command] = ()
        methods: dict[str, Callable[..., Coroutine[Any, Any, Any]]] = {
            "query": self._on_query,
            "commit": partial(self._on_end, COMMIT),
            "rollback": partial(self._on_end, ROLLBACK),
            "begin": partial(self._on_query, "BEGIN"),
            "ping": self._on_ping,
            "autocommit": self._on_autocommit,
            **{name: partial(self._on_read, name) for name in wire.driver.reading_methods},
        }
        for name, method in methods.items():
            setattr(connection, name, method if wire.driver.is_async else partial(_blocking, method))
        connection.close = self.close

    async def exchange(self, steps: Sequence[Any]) -> Reply:
        results: list[Any] = []
        wire, count = self.wire, len(steps)
        is_lone = wire.status is Status.IDLE and not any(_is_named(step, "begin") for step in steps)
        if is_lone:
            self.wrote_unseen = False
            if not wire.autocommit and not _is_named(steps[-1], "commit", "rollback"):
                steps = [*steps, END]
        self._calls += 1
        try:
            await self._run(steps, results)
        except Exception as error:
            if not self._tether.is_cut:
                wire.note_error(error)
            if is_lone and not wire.autocommit and not self._tether.is_cut:
                with contextlib.suppress(Exception):
                    await self._wait(wire.send_commands([ROLLBACK], []))
            return Reply(results[:count], error)
        finally:
            self._calls -= 1
            if self._is_closing:
                self.close()
        return Reply(results[:count])

    async def _run(self, steps: Sequence[Any], results: list[Any]) -> None:
        commands: list[Command] = []
        for index, step in enumerate(steps):
            if isinstance(step, Command) and step.sql:
                commands.append(step)
            elif isinstance(step, Command):
                await self._flush(commands, results)
                results.append(await self._run_own(step))
            elif queued := self._as_command(step):
                if sum(len(each.sql) for each in commands) > _MOST_AT_ONCE:
                    await self._flush(commands, results)
                commands.append(queued)
            else:
                ends = index == len(steps) - 2 and steps[-1] is COMMIT
                if await self._run_statement(step, commands, results, ends):
                    return
        await self._flush(commands, results)

    async def _flush(self, commands: list[Command], results: list[Any]) -> None:
        if commands:
            await self._make_way()
            await self._wait(self.wire.send_commands(commands, results))
            if commands[-1].name in ("commit", "rollback"):
                self.wrote_unseen = False
            commands.clear()

    async def _run_statement(
        self, statement: Any, commands: list[Command], results: list[Any], ends: bool
    ) -> bool:
        """Returns whether the COMMIT that `ends` the steps has gone with it."""
        self._course = course = read_course(statement.template)
        ends = ends and statement.is_buffered and course.text.is_query and course.is_one
        self._before, self._after = tuple(commands), [COMMIT] * ends
        leading = [None] * len(commands)
        commands.clear()
        try:
            await self._make_way()
            result = await self._execute(statement)
        except Exception as error:
            results += leading * (error is not self.wire.commands_error)
            raise
        finally:
            unsent, self._course, self._before = list(self._before), None, ()
            ends, self._after = ends and not self._after, ()
            await self._flush(unsent, [])  # the driver refused the parameters, or had no rows to send
        results += [*leading, result]
        if ends:
            await self._wait(self.wire.read_commands([COMMIT]))
            results.append(None)
        return ends

    # What a subclass knows

    async def _execute(self, statement: Any) -> Any:
        raise NotImplementedError

    async def _run_own(self, command: Command) -> Fetched | None:
        """A command with no SQL."""
        raise NotImplementedError

    def _as_command(self, statement: Any) -> Command | None:
        """For one whose result nobody wants, so that it can share a string with others."""
        return None

    async def _make_way(self) -> None:
        """Before anything is sent."""

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        return work

    async def _run_unseen(self, course: Course, send: Callable[[], Awaitable[Any]]) -> Any:
        """A statement that the program sent on the driver's connection."""
        return await send()

    # The connection's methods

    async def _on_query(self, sql: Any, unbuffered: bool = False) -> Any:
        data = sql.encode(self.connection.encoding, "surrogateescape") if isinstance(sql, str) else bytes(sql)
        if course := self._course:
            before, after, self._before, self._after = self._before, self._after, (), ()
            return await self.wire.send_statement(data, course, before, after, unbuffered)
        course = read_course(data)

        async def send() -> Any:
            self.wrote_unseen |= course.text.writes
            result = await self.wire.send_statement(data, course, (), (), unbuffered)
            self.wrote_unseen &= self.wire.status is not Status.IDLE
            return result

        return await self._run_unseen(course, send)

    async def _on_end(self, command: Command) -> None:
        shaping, self.wire.shaping = self.wire.shaping, []  # it must not reach a pool's next borrower
        if shaping or self.wire.status is not Status.IDLE:
            await self.wire.send_commands([command], [])
        self.wrote_unseen = False

    async def _on_autocommit(self, is_on: Any) -> None:
        if is_on and self.wire.failure:
            raise self.wire.failure
        self.wire.note_autocommit(bool(is_on))
        await self._on_read("autocommit", is_on)

    async def _on_ping(self, reconnect: object = False) -> None:
        """A driver that reconnected by itself would go on without the transaction or the settings."""
        await self._on_read("ping", False)

    async def _on_read(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._is_closed and method == "next_result":  # a cursor looks for more as it is closed
            return self._driver.no_more_results
        self.wire.has_streamed |= method == "use_result"
        try:
            return await self._driver.call(method, *args, **kwargs)
        except Exception as error:
            self.wire.note_error(error)
            raise

    # What the engine asks

    def row(self, result: Fetched) -> Row:
        return row_of(result)

    def status(self) -> Status:
        return Status.LOST if self._tether.is_cut else self.wire.status

    def application_name(self) -> str:
        return ""

    def holds(self, tag: str) -> bool:
        return True

    def identify(self, backend: int) -> bool:
        return bool(backend == self.connection.thread_id())

    def lost_error(self) -> Exception:
        return self.wire.lost_error()

    def is_closed(self) -> bool:
        return self._is_closed or self._driver.socket() is None

    def has_input(self) -> bool:
        return self._tether.has_input() or not self._driver.is_usable_here()

    def is_starved(self) -> bool:
        return self._tether.is_starved()

    def cut(self) -> None:
        self._tether.cut()

    def close(self, cancel: bool = False) -> None:
        self._is_closing = True
        if self._calls:  # mysqlclient would free what it is reading into. That call ends, and finishes this.
            self._tether.cut()
        elif not self._is_closed:
            self._is_closed = True
            if self.wire.status is not Status.IDLE or self._tether.has_input():
                self._tether.cut()  # nothing may wait for unread rows
            with contextlib.suppress(Exception):
                self._driver.close()
            self._tether.close()


def _blocking(method: Callable[..., Coroutine[Any, Any, Any]], *args: Any, **kwargs: Any) -> Any:
    return drive(method(*args, **kwargs))


def _is_named(step: object, *names: str) -> bool:
    return isinstance(step, Command) and step.name in names
