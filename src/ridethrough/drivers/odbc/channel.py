"""A pyodbc connection's one statement at a time, read to its end."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyodbc

from ridethrough.deadlines import current_deadline
from ridethrough.drivers.dbapi.statement import Fetched, fetched_from

Action = Callable[[Any], object]
"""Starts a statement on the cursor that it is given."""

_ROWS_AT_ONCE = 1000
_AFTER_THE_CALLER = 0.25
_LONGEST_TIMEOUT = 65000


def for_each(sql: str | bytes, rows: Iterable[Any]) -> list[Action]:
    """pyodbc's executemany discards each run's later results, and counts no rows."""
    return [partial(lambda row, cursor: cursor.execute(sql, row), row) for row in rows]


class Channel:
    """An error may wait in any row or later result. One that is left unread is lost, and its work with it."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.messages: list[Any] = []
        """What the last statement printed."""
        self._stream: Stream | None = None
        self._running: Any = None
        self._cancelling = threading.Lock()

    def send(self, sql: str) -> list[Fetched]:
        """One of our own statements, which is never cancelled."""
        return self.run([lambda cursor: cursor.execute(sql)], may_cancel=False)

    def run(self, actions: Iterable[Action], may_cancel: bool = True) -> list[Fetched]:
        cursor, results = self._new_cursor(may_cancel), []
        try:
            for action in actions:
                action(cursor)
                results += self.read_rest(cursor)
        finally:
            self.close_cursor(cursor)
        return results

    def stream(self, action: Action) -> "Stream":
        cursor = self._new_cursor(may_cancel=True)
        try:
            action(cursor)
        except BaseException:
            self.close_cursor(cursor)
            raise
        self._stream = Stream(self, cursor)
        return self._stream

    def end_stream(self, read_out: bool) -> None:
        stream, self._stream = self._stream, None
        while stream and read_out and stream.fetchmany(_ROWS_AT_ONCE):
            pass
        if stream:
            stream.close()

    def read_rest(self, cursor: Any) -> list[Fetched]:
        results: list[Fetched] = []
        while not results or cursor.nextset():
            self.messages += cursor.messages or ()
            results.append(fetched_from(cursor, cursor.fetchall() if cursor.description else ()))
        return results

    def cancel(self) -> None:
        """Only for the program's own use: if the statement ends just then, the drivers can crash."""
        with self._cancelling:
            if self._running:
                self._running.cancel()

    def close_cursor(self, cursor: Any) -> None:
        with self._cancelling:  # freeing its handle under a cancel would crash the process
            self._running = None
        with contextlib.suppress(pyodbc.Error):
            cursor.close()

    def _new_cursor(self, may_cancel: bool) -> Any:
        stream, self._stream = self._stream, None
        if stream:
            stream.take_in()
        self.messages = []
        if not may_cancel:
            return self.connection.cursor()
        self._running = self._cursor_within(current_deadline() - time.monotonic())
        return self._running

    def _cursor_within(self, seconds: float) -> Any:
        """The caller leaves at its deadline. Soon after, the driver stops the statement, and its locks go."""
        connection, own = self.connection, self.connection.timeout
        if seconds >= (own or _LONGEST_TIMEOUT):
            return connection.cursor()
        connection.timeout = max(
            1, math.ceil(seconds + _AFTER_THE_CALLER)
        )  # a cursor takes it when it is made
        try:
            return connection.cursor()
        finally:
            connection.timeout = own


class Stream:
    """A query's rows, left with the server until they are asked for or another statement needs the way."""

    rowcount = -1

    def __init__(self, channel: Channel, cursor: Any) -> None:
        self.description = cursor.description
        self._channel, self._cursor = channel, cursor
        self._rows: deque[Any] = deque()
        self._error: Exception | None = None

    def fetchmany(self, size: int) -> list[Any]:
        if self._error:  # another statement met it, and its reader must not take that for the end
            raise self._error
        if not self._cursor:
            return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]
        with self._reading():
            rows: list[Any] = self._cursor.fetchmany(size)
        if len(rows) < size:
            self.take_in()
        return rows

    def take_in(self) -> None:
        if self._cursor:
            with self._reading():
                self._rows.extend(self._channel.read_rest(self._cursor)[0].rows)
            self.close()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error
            self.close()
            raise

    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            self._channel.close_cursor(cursor)
