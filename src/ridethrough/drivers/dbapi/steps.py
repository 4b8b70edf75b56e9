"""The engine's steps on a DB-API connection, and the state of the transaction that follows from them."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from ridethrough.dialects.base import Command, Row
from ridethrough.dialects.plain import PlainDialect
from ridethrough.drivers.dbapi.statement import DbapiStatement, Fetched, fetched_from, row_of
from ridethrough.drivers.dbapi.workers import Abandoned, InPlace
from ridethrough.drivers.guests import DriverCall
from ridethrough.engine.ports import Reply, Status
from ridethrough.runtime.process import reset_after_fork
from ridethrough.transient import Transient, diagnose

_parents: list[Any] = []
"""A forked child keeps these for good: closing one would end its parent's session."""


class StepRunner:
    """The DB-API has no status, so this one is kept from what was run and what failed."""

    heard_at = 0.0
    hears_all = answers_all = wrote_unseen = False

    def __init__(self, connection: Any, dialect: PlainDialect, worker: InPlace) -> None:
        self.connection = connection
        self._dialect = dialect
        self._worker = worker
        self._status = Status.IDLE
        self._failure: Exception | None = None
        self._is_cut = self._is_closed = False
        self._cursors: dict[int, Any] = {}
        reset_after_fork(self)

    # Running steps, on the worker

    async def exchange(self, steps: Sequence[Any]) -> Reply:
        try:
            return (
                Reply([], self.lost_error())
                if self._is_cut
                else await self._worker.run(partial(self._run_all, steps))
            )
        except Abandoned:
            return Reply([], self.lost_error())

    def _run_all(self, steps: Sequence[Any]) -> Reply:
        results: list[Any] = []
        begins = any(isinstance(step, Command) and step.name == "begin" for step in steps)
        is_lone = not begins and self.driver_status() is Status.IDLE
        try:
            for step in steps:
                if self._is_cut:  # the caller has left, and must not be followed by a COMMIT
                    raise self.lost_error()
                results.append(self._run_step(step))
            if is_lone and self.driver_status() is Status.OPEN:
                self._end(commit=True)
        except Exception as error:
            self._note_error(error)
            if is_lone and self.status() in (Status.OPEN, Status.FAILED):
                self._run_all([self._dialect.ROLLBACK])
            return Reply(results, error)
        return Reply(results)

    def _run_step(self, step: Any) -> Fetched | None:
        name = step.name if isinstance(step, Command) else ""
        if name == "rollback":
            self._end(commit=False)
            return None
        failure = self._failure
        if failure and not (name == "rollback_to" or (not name and step.text.undoes)):
            raise failure  # what came after it would be committed without what came before
        if name == "commit":
            self._end(commit=True)
            return None
        self._status = Status.OPEN
        try:
            result = self._run_command(step) if name else self._run_statement(step)
        except Exception as error:
            if failure and not self._dialect.is_disconnect(error):
                raise failure from None  # the savepoint went with the transaction
            raise
        self._failure = None
        return result

    def _run_command(self, command: Command) -> Fetched | None:
        if command.name == "fetch":
            cursor = self._cursors[int(command.params[0])]
            return fetched_from(cursor, cursor.fetchmany(int(command.params[1])))
        if command.name == "close_cursor":
            self._cursors.pop(int(command.params[0])).close()
        result = None
        for sql in filter(None, command.sql.decode().split(";\n")):
            result = self._run_statement(DbapiStatement(self._dialect, sql, None))
        return result

    def _run_statement(self, statement: DbapiStatement | DriverCall) -> Fetched | None:
        if isinstance(statement, DriverCall):
            statement.run()
            return None
        cursor = self.connection.cursor()
        statement.run_on(cursor)
        if statement.cursor_number is not None:
            self._cursors[statement.cursor_number] = cursor
            return None
        result = self._read_all(cursor)
        cursor.close()
        return result

    def _read_all(self, cursor: Any) -> Fetched:
        """A driver with several results to a statement overrides this, since an error may be among them."""
        return fetched_from(cursor, cursor.fetchall() if cursor.description else ())

    def _end(self, commit: bool) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()
        try:
            (self.connection.commit if commit else self.connection.rollback)()
        except Exception as error:
            # Unless the server says that it rolled back, the outcome is as open as if the reply were lost.
            self._is_cut |= not (commit and self._dialect.confirms_rollback(error))
            raise
        self._status, self._failure, self.wrote_unseen = Status.IDLE, None, False

    def _note_error(self, error: Exception) -> None:
        if self._dialect.is_disconnect(error):
            self._is_cut = True
        elif not self._failure and self._has_rolled_back(error):
            self._failure = error

    def _has_rolled_back(self, error: Exception) -> bool:
        return self._status is Status.OPEN and self._dialect.ends_transaction(error)

    # What the engine asks

    def row(self, result: Fetched) -> Row:
        return row_of(result)

    def driver_status(self) -> Status:
        return Status.FAILED if self._failure else self._status

    def status(self) -> Status:
        return Status.LOST if self._is_cut else self.driver_status()

    def application_name(self) -> str:
        return ""

    def holds(self, tag: str) -> bool:
        return True

    def identify(self, backend: int) -> bool:
        return False

    def lost_error(self) -> Exception:
        error: Exception = getattr(self.connection, "OperationalError", ConnectionError)(
            "the connection is lost"
        )
        diagnose(error, Transient.MAYBE_APPLIED)
        return error

    def is_closed(self) -> bool:
        return self._is_closed

    def has_input(self) -> bool:
        return self._is_cut

    def is_starved(self) -> bool:
        return False

    def cut(self) -> None:
        self._is_cut = True
        self._worker.abandon()

    def close(self, cancel: bool = False) -> None:
        if not self._is_closed:
            self.cut()
            self._is_closed = True
            self._worker.finish(self._close)

    def _close(self) -> None:
        with contextlib.suppress(Exception):  # some drivers commit on close
            self.connection.rollback()
        self.connection.close()

    def start_afresh(self) -> None:
        self._is_cut = self._is_closed = True
        _parents.append(self.connection)
