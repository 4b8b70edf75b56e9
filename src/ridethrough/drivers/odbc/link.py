"""A pyodbc connection as the engine's `Link`, whether it is ours or SQLAlchemy's.

The driver stays in autocommit, and BEGIN and COMMIT go as T-SQL. The drivers' own transactions cannot be
trusted: once the server has rolled back, FreeTDS commits each later statement alone, and Microsoft's begins
again without a word, and reports a commit even on a connection that is gone.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import pyodbc

from ridethrough.coroutines import drive
from ridethrough.dialects.base import Command
from ridethrough.dialects.sqlserver import SQLSERVER
from ridethrough.dialects.sqlserver.text import DEFAULT_SETTINGS, ISOLATION, Batch, read_batch
from ridethrough.drivers.base import Watch
from ridethrough.drivers.dbapi.link import DbapiLink
from ridethrough.drivers.dbapi.statement import DbapiStatement, Fetched
from ridethrough.drivers.dbapi.workers import InPlace
from ridethrough.drivers.guests import DriverCall
from ridethrough.drivers.odbc.channel import Action, Channel, for_each
from ridethrough.drivers.odbc.connection import Connection
from ridethrough.engine.ports import Status
from ridethrough.errors import CommitUnknown, UsageError
from ridethrough.transient import Transient, classify, diagnose

T = TypeVar("T")


class OdbcLink(DbapiLink):
    def __init__(self, connection: Any, worker: InPlace, is_async: bool = False) -> None:
        """`connection` is pyodbc's, in autocommit."""
        super().__init__(Connection(connection, self), SQLSERVER, worker)
        self.channel = Channel(connection)
        self._is_async = is_async
        self._begun = self._nested = self._in_step = self._is_partial = self._read_only = False
        self._watch: Watch | None = None
        self._settings, self._settings_sent = dict(DEFAULT_SETTINGS), dict(DEFAULT_SETTINGS)
        self.on_own_commit: Callable[[], None] = lambda: None
        """Told before the program commits on `connection`, after which its work must not run again."""
        self._level = ""
        """This transaction's, if it is not the session's."""

    # The engine's steps

    def _run_command(self, command: Command) -> Fetched | None:
        if command.name != "begin":
            return super()._run_command(command)
        self._level, self._read_only = command.params[0].decode(), bool(command.params[1])
        self._begin()
        return None

    def _run_statement(self, statement: DbapiStatement | DriverCall) -> Fetched | None:
        if isinstance(statement, DriverCall):
            self._in_step = True
            try:
                statement.run()  # it comes back through `run_for_program`
            finally:
                self._in_step = False
            return None
        batch = read_batch(statement.template)
        if statement.cursor_number is not None:
            with self._around(batch):
                self._cursors[statement.cursor_number] = self.channel.stream(statement.run_on)
            return None
        if statement.is_many:
            counts = [each.rowcount for each in self._run(batch, for_each(statement.sql, statement.params))]
            return Fetched(rowcount=sum(count for count in counts if count > 0))
        results = self._run(batch, [statement.run_on])
        return next((result for result in results if result.description), results[0])

    def _run(self, batch: Batch, actions: list[Action]) -> list[Fetched]:
        with self._around(batch):
            self._is_partial = batch.text.is_script or len(actions) > 1
            return self.channel.run(self._while_wanted(actions))

    def _while_wanted(self, actions: list[Action]) -> Iterator[Action]:
        for action in actions:
            self._require_connection()
            yield action

    @contextlib.contextmanager
    def _around(self, batch: Batch) -> Iterator[None]:
        if self._read_only and batch.text.writes:
            raise UsageError(
                "SQL Server has no read-only transactions, so with read_only=True only plain queries may "
                "run. This statement writes, or calls a procedure that might."
            )
        if batch.begins and not self._begun:
            self._begin()
        self._send_settings(*self._nest_for(batch))
        self._settings_sent |= batch.settings
        yield
        self._is_partial = False
        if batch.only_sets:
            self._settings |= batch.settings
        if batch.text.controls_transaction:
            self._begun = self._depth() > 0
            self._status = Status.OPEN if self._begun else Status.IDLE

    def _nest_for(self, batch: Batch) -> list[str]:
        """Inside a second BEGIN, a procedure's stray COMMIT saves nothing, and its ROLLBACK always shows."""
        if batch.calls and self._begun and not self._nested:
            self._nested = True
            return ["BEGIN TRANSACTION"]
        if batch.text.controls_transaction and self._nested:  # the program's own COMMIT must be the last
            self._nested = False
            return ["COMMIT"]
        return []

    def _send_settings(self, *then: str) -> None:
        """Those of a batch or of a transaction end with it, though the server would keep them."""
        wanted = self._settings | ({ISOLATION: self._level} if self._level else {})
        changes = [f"SET {key} {value}" for key, value in wanted.items() if self._settings_sent[key] != value]
        if changes or then:
            self.channel.send("; ".join([*changes, *then]))
            self._settings_sent = wanted

    def _begin(self) -> None:
        self._status, self._begun = Status.OPEN, True  # first, so that nothing can follow a BEGIN that fails
        self._send_settings("BEGIN TRANSACTION")

    def _end(self, commit: bool) -> None:
        self.channel.end_stream(read_out=commit)
        try:
            if not commit:
                self.channel.send(SQLSERVER.ROLLBACK.sql.decode())
            elif self._begun:
                self.channel.send(SQLSERVER.COMMIT.sql.decode())
        except Exception as error:
            # Unless the server says that it rolled back, the outcome is as open as if the reply were lost.
            self._is_cut |= not (commit and SQLSERVER.confirms_rollback(error))
            raise
        self._cursors.clear()
        self._status, self._failure, self._level = Status.IDLE, None, ""
        self._begun = self._nested = self._read_only = self.wrote_unseen = False

    def _note_error(self, error: Exception) -> None:
        """The number does not tell what an error undid, nor always that the connection died, so ask."""
        is_partial, self._is_partial = self._is_partial, False
        self._is_cut |= SQLSERVER.is_disconnect(error)
        try:
            self._require_connection()
            if not self._begun:
                self.channel.send(SQLSERVER.ROLLBACK.sql.decode())  # a procedure may have left one open
            elif not self._failure:
                must_rerun = classify(error) or SQLSERVER.fault(error)
                if self._depth() != 1 + self._nested or is_partial or must_rerun:
                    self._failure = error
        except pyodbc.Error:
            self._is_cut = True
            diagnose(error, classify(error) or Transient.MAYBE_APPLIED)

    def _depth(self) -> int:
        return int(self.channel.send("SELECT @@TRANCOUNT")[0].rows[0][0])

    def _require_connection(self) -> None:
        if self._is_cut:
            raise self.lost_error()

    def _close(self) -> None:
        if self._begun:  # odbcinst.ini can force pooling, and the next user would commit this work
            with contextlib.suppress(pyodbc.Error):
                self._end(commit=False)
        self.channel.connection.close()

    # The program's own calls, on `connection`

    def lend(self, watch: Watch, autocommit: bool) -> None:
        self._watch = None if autocommit else watch

    def take_back(self, keep_changes: bool = False) -> None:
        self._watch = None
        if keep_changes:
            self.connection.commit()
            self.connection.autocommit = True

    def run_for_program(self, sql: str, actions: list[Action], is_many: bool = False) -> list[Fetched]:
        batch = read_batch(sql.encode(errors="replace"))
        if is_many:
            batch = batch._replace(text=batch.text._replace(is_script=True))
        self._require_connection()
        if self._in_step:
            return self._run(batch, actions)
        if self._watch:
            return self._run_lent(self._watch, batch, partial(self._run_unseen, batch, actions))
        if batch.only_sets:  # as SQLAlchemy sets a level, on a connection that may have died in the pool
            self._settings |= batch.settings
            return [Fetched()]
        return self._run_unseen(batch, actions)

    def end_for_program(self, commit: bool) -> None:
        if self._watch:
            self._failure = UsageError(
                "commit() and rollback() are ridethrough's to call: return to commit, and raise to roll back."
            )
            raise self._failure
        if not self._begun or (self._is_cut and not commit):
            return
        self._require_connection()
        if commit and self._failure:
            raise self._failure
        if commit:
            self.on_own_commit()
        try:
            self._noting_errors(partial(self._end, commit))
        except pyodbc.Error as error:
            if commit and self._is_cut:
                raise CommitUnknown(
                    "The connection was lost during commit(), which may have worked."
                ) from error
            raise

    def _run_unseen(self, batch: Batch, actions: list[Action]) -> list[Fetched]:
        text = batch.text
        is_work = text.writes or text.is_query or text.is_script
        if self._failure and is_work:
            raise self._failure

        def run() -> list[Fetched]:
            if is_work and not (self._begun or self.connection.autocommit or text.commits):
                self._begin()
            self.wrote_unseen |= self._begun and text.writes
            if text.controls_transaction or (text.writes and not self._begun):
                self.on_own_commit()
            results = self._run(batch, actions)
            if text.undoes:
                self._failure = None
            return results

        return self._noting_errors(run)

    def _noting_errors(self, operation: Callable[[], T]) -> T:
        try:
            return operation()
        except Exception as error:
            self._note_error(error)
            raise

    def _run_lent(self, watch: Watch, batch: Batch, operation: Callable[[], T]) -> T:
        """The program's call blocks, so on an event loop nothing can be awaited for it."""
        results: list[T] = []
        worker = self._worker
        self._worker = InPlace() if self._is_async else worker
        try:
            watched: Any = watch(partial(self.call, lambda: results.append(operation())), batch.text)
            drive(watched)
        finally:
            self._worker = worker
        return results[0]
