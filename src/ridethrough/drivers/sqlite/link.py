"""A sqlite3 connection as the engine's `Link`."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ridethrough.dialects.base import Command
from ridethrough.dialects.sqlite import SQLITE
from ridethrough.drivers.base import Watch
from ridethrough.drivers.dbapi.link import DbapiLink
from ridethrough.drivers.dbapi.statement import DbapiStatement, Fetched
from ridethrough.drivers.dbapi.workers import InPlace
from ridethrough.drivers.guests import DriverCall
from ridethrough.drivers.sqlite.bulk import SQLiteTarget
from ridethrough.drivers.sqlite.statement import SQLiteStatement
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Reply, Status

T = TypeVar("T")

LOCK_POLL = 0.02
"""SQLite's own wait for a lock cannot be interrupted, and sleeps ever longer, so we make many short ones."""


class _Link(DbapiLink):
    begins_by_itself = False
    _read_only = False

    def _is_in_transaction(self) -> bool:
        return not self._is_closed and bool(self.connection.in_transaction)

    def driver_status(self) -> Status:
        return Status.FAILED if self._failure else Status.OPEN if self._is_in_transaction() else Status.IDLE

    def _run_all(self, steps: Sequence[Any]) -> Reply:
        self._was_open = self._is_in_transaction()
        return super()._run_all(steps)

    def _run_command(self, command: Command) -> Fetched | None:
        result = super()._run_command(command)
        if command.name == "begin":
            self._was_open, self._read_only = True, b"query_only" in command.sql
        return result

    def _has_rolled_back(self, error: Exception) -> bool:
        return self._was_open and not self._is_in_transaction()  # as after INSERT OR ROLLBACK

    def _end(self, commit: bool) -> None:
        if self._read_only:
            self._read_only = False
            self.connection.cursor().execute("PRAGMA query_only = OFF")
        super()._end(commit)


class SQLiteLink(_Link):
    def __init__(self, connection: Any, worker: Any, timeout: float, keeper: object) -> None:
        super().__init__(connection, SQLITE, worker)
        self._timeout, self._keeper = timeout, keeper

    def encode(self, sql: Any, params: Any) -> SQLiteStatement:
        return SQLiteStatement(SQLITE, sql, params, self._row_factory)

    def target(self, table: Sequence[str], columns: Sequence[str]) -> SQLiteTarget:
        return SQLiteTarget(self, SQLITE, table, columns)

    def _run_statement(self, statement: DbapiStatement | DriverCall) -> Fetched | None:
        parts = statement.parts() if isinstance(statement, SQLiteStatement) else [statement]
        results = [self._run_one(each) for each in parts]
        return results[0]

    def _run_one(self, statement: DbapiStatement | DriverCall) -> Fetched | None:
        run = super()._run_statement
        # With the write lock held, nothing but COMMIT waits.
        holds_lock = self._is_in_transaction() and not self._read_only
        return run(statement) if holds_lock else self._when_unlocked(lambda: run(statement))

    def _end(self, commit: bool) -> None:
        self.take_back()
        end = super()._end
        self._when_unlocked(lambda: end(commit))

    def _when_unlocked(self, operation: Callable[[], T]) -> T:
        ends = time.monotonic() + self._timeout
        while True:
            try:
                return operation()
            except sqlite3.OperationalError as error:
                is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
                if not is_busy or self._is_cut or time.monotonic() >= ends:
                    raise
                time.sleep(0.001)  # some refusals come with no wait at all

    _is_lent = False

    def lend(self, watch: Watch, autocommit: bool) -> None:
        super().lend(watch, autocommit)
        if not autocommit and not self._is_lent:
            self._is_lent = True
            self.connection.set_authorizer(self._refuse_ending)

    def _refuse_ending(self, action: int, *details: object) -> int:
        ends = action == sqlite3.SQLITE_TRANSACTION or not self.connection.in_transaction
        return sqlite3.SQLITE_DENY if ends else sqlite3.SQLITE_OK

    def take_back(self, keep_changes: bool = False) -> None:
        if self._is_lent and not self._is_closed:
            self._is_lent = False
            self.connection.set_authorizer(None)

    def cut(self) -> None:
        super().cut()
        with contextlib.suppress(sqlite3.ProgrammingError):  # closed
            self.connection.interrupt()


class SQLiteGuestLink(_Link):
    """The framework may have only this connection, as with a database in memory, so we never close it."""

    in_block = False
    """Set by a framework that would send BEGIN itself."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection, SQLITE, InPlace())
        self._inner = getattr(connection, "driver_connection", connection)

    def _is_in_transaction(self) -> bool:
        try:
            return bool(self._inner.in_transaction)
        except (sqlite3.ProgrammingError, ValueError):  # closed
            return False

    def mode(self) -> Options | None:
        return Options() if self.in_block or self.connection.isolation_level is not None else None

    def _run_all(self, steps: Sequence[Any]) -> Reply:
        # Like the driver, let a session read without taking the write lock.
        only_reads = isinstance(steps[-1], DriverCall) and steps[-1].text.is_query and not self.in_block
        if len(steps) == 2 and steps[0] == SQLITE.begin(None, None, False) and only_reads:
            steps = steps[1:]
        return super()._run_all(steps)

    def cut(self) -> None:
        pass

    def close(self, cancel: bool = False) -> None:
        with contextlib.suppress(Exception):
            self._end(commit=False)

    def start_afresh(self) -> None:
        pass
