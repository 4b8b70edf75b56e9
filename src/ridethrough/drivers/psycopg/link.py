"""A psycopg connection as the engine's `Link`, on libpq's pipeline mode."""

import contextlib
from collections.abc import Generator, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGcancelConn, PGconn, PGresult
from psycopg.rows import dict_row

from ridethrough.coroutines import drive
from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Command, Fault, Row
from ridethrough.drivers.base import Watch
from ridethrough.drivers.psycopg import private
from ridethrough.drivers.psycopg.bulk import Target
from ridethrough.drivers.psycopg.prepared import Prepared
from ridethrough.drivers.psycopg.statement import PsycopgStatement
from ridethrough.engine.ports import Reply, Status
from ridethrough.errors import UsageError
from ridethrough.runtime.base import READ, WRITE, SocketRuntime
from ridethrough.runtime.tether import Tether
from ridethrough.runtime.threads import THREADS
from ridethrough.transient import diagnose

_CANCEL_TIMEOUT = 1.0
_SKIP = object()

STATUS: dict[int, Status] = {
    pq.TransactionStatus.IDLE: Status.IDLE,
    pq.TransactionStatus.INTRANS: Status.OPEN,
    pq.TransactionStatus.INERROR: Status.FAILED,
    pq.TransactionStatus.ACTIVE: Status.BUSY,
    pq.TransactionStatus.UNKNOWN: Status.LOST,
}
_SUCCEEDED = {pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK, pq.ExecStatus.EMPTY_QUERY}
_COPYING = {pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH}
# Plain ints: looking up an enum's member costs as much as a call, and these are on every statement's path.
_SYNC, _ERROR = int(pq.ExecStatus.PIPELINE_SYNC), int(pq.ExecStatus.FATAL_ERROR)
_ACTIVE, _IDLE = int(pq.TransactionStatus.ACTIVE), int(pq.TransactionStatus.IDLE)
_BAD = int(pq.ConnStatus.BAD)


class PsycopgLink:
    answers_all = True
    wrote_unseen = False

    def __init__(self, connection: Any, runtime: SocketRuntime) -> None:
        self.connection = connection
        self.heard_at = 0.0
        self._runtime = runtime
        self._pgconn: PGconn = connection.pgconn
        self._tether = Tether(partial(_socket_of, self._pgconn))
        self._prepared = Prepared(None)
        self._replication_warnings: list[None] = []
        self._waiting = self._closing = False
        self._row_factory: Any = None
        self._cancel_request: PGcancelConn | None = None
        connection.add_notice_handler(partial(_note_replication_warning, self._replication_warnings))

    @property
    def hears_all(self) -> bool:
        return True

    def encode(self, sql: Any, params: Any) -> PsycopgStatement:
        statement = PsycopgStatement(self.connection, sql, params)
        if statement.text.redefines:
            self._prepared.clear()
        return statement

    def identify(self, backend: int) -> bool:
        is_direct = backend == self._pgconn.backend_pid
        if not is_direct:  # a pooler may run each transaction on another server connection
            self.connection.prepare_threshold = None
        return is_direct

    def target(self, table: Sequence[str], columns: Sequence[str]) -> Target:
        return Target(self, table, columns)

    def use_row_factory(self, row_factory: Any) -> None:
        self.connection.row_factory = dict_row if row_factory is dict else row_factory

    def finish_set_up(self) -> None:
        # psycopg's own cache would now and then send DEALLOCATE ALL, and take our statements with it.
        self._prepared = Prepared(self.connection.prepare_threshold)
        self.connection.prepare_threshold = None

    async def exchange(self, steps: Sequence[Any]) -> Reply:
        pgconn = self._pgconn
        results: list[PGresult] = []
        self._replication_warnings.clear()
        try:
            if self._tether.is_cut:
                raise self.lost_error()
            if pgconn.pipeline_status or pgconn.transaction_status == _ACTIVE:
                raise UsageError("Finish the driver's COPY, stream or pipeline before the next statement.")
            if len(steps) == 1 and not isinstance(steps[0], Command) and steps[0].text.is_script:
                error = await self._run_script(steps[0], results)
            else:
                error = await self._run_pipeline(steps, results)
        except psycopg.Error as failure:
            error = failure
            self._tether.cut()
        if error is not None and postgresql.fault(error) is Fault.STALE_PLAN:
            self._prepared.distrust()
        return Reply(results, error, bool(self._replication_warnings))

    async def _run_script(self, script: PsycopgStatement, results: list[PGresult]) -> Exception | None:
        if script.params:
            return await self._run_pipeline([script], results)  # the server says why that cannot be
        self._pgconn.send_query(script.sql)
        every: list[PGresult] = []
        error = await self._receive(None, every)
        results += [] if error else every[:1]
        return error

    async def _run_pipeline(self, steps: Sequence[Any], results: list[PGresult]) -> Exception | None:
        pgconn, prepared = self._pgconn, self._prepared
        # For each result to come: None for a step's own, or what to record when a preparation succeeds.
        expected: list[Any] = []
        preparing: dict[Hashable, bytes] = {}
        unsent = None
        clears = prepared.needs_clearing and pgconn.transaction_status == _IDLE
        pgconn.enter_pipeline_mode()
        if clears and len(steps) > 1:  # a lone step may be one that cannot share a transaction
            pgconn.send_query_params(b"DEALLOCATE ALL", None)
            expected.append(_SKIP)
            prepared.needs_clearing = False
            private.forget_prepared(self.connection)
        try:
            for step in steps:
                self._send(step, expected, preparing)
        except Exception as error:
            if pgconn.status == _BAD:
                raise
            if not isinstance(error, psycopg.Error | TypeError | ValueError):
                raise
            unsent = error  # a value that cannot be encoded, or too many parameters
            diagnose(unsent, None)
        pgconn.pipeline_sync()
        return await self._receive(expected, results) or unsent

    def _send(
        self, step: Command | PsycopgStatement, expected: list[Any], preparing: dict[Hashable, bytes]
    ) -> None:
        pgconn, prepared = self._pgconn, self._prepared
        key: Hashable
        params: Any
        if isinstance(step, Command):
            key, params, types, formats = step.sql, list(step.params), None, None
        else:
            key, params, types, formats = (step.sql, step.types), step.params, step.types, step.formats
        name = prepared.names.get(key) or preparing.get(key)
        if name is None and step.recurs and (name := prepared.new_name(key)):
            pgconn.send_prepare(name, step.sql, types)
            expected.append((key, name))
            preparing[key] = name
        if name:
            pgconn.send_query_prepared(name, params, formats)
        else:
            pgconn.send_query_params(step.sql, params, types, formats)
        expected.append(None)

    async def _receive(self, expected: list[Any] | None, results: list[PGresult]) -> Exception | None:
        """Read to the end of a pipeline, or of a script where `expected` is None."""
        pgconn = self._pgconn
        kinds = iter(expected or ())
        error: Exception | None = None
        try:
            if pgconn.flush():
                await self._flush()
            while True:
                while pgconn.is_busy():
                    await self._wait(READ)
                    pgconn.consume_input()
                if (result := pgconn.get_result()) is None:
                    if pgconn.status == _BAD:
                        raise self.lost_error()
                    if expected is None:
                        break
                elif (status := result.status) in _SUCCEEDED:
                    if (kind := next(kinds, None)) is None:
                        results.append(result)
                    elif kind is not _SKIP and not self._prepared.needs_clearing:
                        self._prepared.names[kind[0]] = kind[1]
                elif status == _SYNC:
                    pgconn.exit_pipeline_mode()
                    break
                elif status == _ERROR:
                    error = error or private.error_from(result, self.connection.info.encoding)
                elif status in _COPYING:  # refused by its text before it is sent; this only prevents a hang
                    raise psycopg.ProgrammingError("COPY needs tx.connection.cursor().copy()")
        except psycopg.Error as failure:
            self._tether.cut()
            return error or failure  # the server's last words say more than "connection closed"
        while notification := pgconn.notifies():
            if pgconn.notify_handler:
                pgconn.notify_handler(notification)
        return error

    async def copy_in(self, sql: bytes, data: Iterable[bytearray]) -> int:
        """Run COPY FROM STDIN, and return the number of rows."""
        pgconn = self._pgconn
        results: list[PGresult] = []
        pgconn.send_query(sql)
        await self._flush()
        while pgconn.is_busy():
            await self._wait(READ)
            pgconn.consume_input()
        if (first := pgconn.get_result()) and first.status == _ERROR:
            await self._receive(None, results)
            raise private.error_from(first, self.connection.info.encoding)
        try:
            for block in data:
                pgconn.put_copy_data(block)
                await self._flush()
        except Exception:  # a value that cannot be written, or the server's own error, which comes next
            with contextlib.suppress(psycopg.Error):
                pgconn.put_copy_end(b"the client gave up")
            error = await self._receive(None, results)
            if error and not isinstance(error, psycopg.errors.QueryCanceled):
                raise error from None
            raise
        pgconn.put_copy_end()
        if error := await self._receive(None, results):
            raise error
        return results[0].command_tuples or 0

    async def _flush(self) -> None:
        while self._pgconn.flush():
            if await self._wait(READ | WRITE) & READ:
                self._pgconn.consume_input()

    async def _wait(self, events: int) -> int:
        self._waiting = True
        try:
            ready = await self._runtime.ready(self._tether.fd, events)
        finally:
            self._waiting = False
            if self._closing:
                self.close()
        self.heard_at = self._runtime.now()
        return ready

    def lend(self, watch: Watch, autocommit: bool) -> None:
        """Send the driver's own waits through `watch`, until `take_back`."""
        own_wait = partial(type(self.connection).wait, self.connection)

        def wait(steps: Generator[int, int, Any], *args: Any, **kwargs: Any) -> Any:
            if args or any(value is not None for value in kwargs.values()):
                return own_wait(steps, *args, **kwargs)  # notifies(), which has a timeout of its own
            watched: Any = watch(lambda: self._follow(steps))
            return watched if self._runtime.is_async else drive(watched)

        self.connection.wait = wait
        self._row_factory = self._row_factory or self.connection.row_factory
        private.set_autocommit(self.connection, autocommit)

    def take_back(self, keep_changes: bool = False) -> None:
        """A cursor that the borrower kept must not reach the next caller's transaction."""
        self.connection.wait = _refuse_wait
        if not keep_changes:
            self.connection.row_factory = self._row_factory
        self._row_factory = None
        private.set_autocommit(self.connection, True)

    def unguarded_connection(self) -> Any:
        if self._row_factory is None:  # not lent
            vars(self.connection).pop("wait", None)
        return self.connection

    async def _follow(self, steps: Generator[int, int, Any]) -> Any:
        try:
            if self._tether.is_cut:
                raise self.lost_error()
            events = next(steps)
            while True:
                events = steps.send(await self._wait(events))
        except StopIteration as finished:
            return finished.value
        except psycopg.Error as error:
            if error.diag.severity_nonlocalized in ("FATAL", "PANIC"):
                self._tether.cut()
            raise

    def row(self, result: PGresult) -> Row:
        get = result.get_value
        return [
            None if (value := get(0, column)) is None else value.decode() for column in range(result.nfields)
        ]

    def status(self) -> Status:
        return Status.LOST if self._tether.is_cut else STATUS[self._pgconn.transaction_status]

    def application_name(self) -> str:
        return (self._pgconn.parameter_status(b"application_name") or b"").decode(errors="replace")

    def holds(self, tag: str) -> bool:
        return self.application_name().endswith(tag)

    def lost_error(self) -> psycopg.OperationalError:
        return psycopg.OperationalError("the connection is lost")

    def is_closed(self) -> bool:
        return self._pgconn.pgconn_ptr is None

    def has_input(self) -> bool:
        return self._tether.has_input()

    def is_starved(self) -> bool:
        return self._pgconn.transaction_status == _ACTIVE and not self._tether.is_receiving()

    def cut(self) -> None:
        self._prepare_cancel()
        self._tether.cut()

    def close(self, cancel: bool = False) -> None:
        if cancel and (request := self._cancel_request or self._prepare_cancel()):
            THREADS.spawn(_send_cancel(request))
        self._cancel_request = None
        if self._waiting:  # another task waits on the socket; it wakes, and finishes this
            self._closing = True
            self._tether.cut()
        else:
            self._pgconn.finish()
            self._tether.close()

    def _prepare_cancel(self) -> PGcancelConn | None:
        """Made while the connection still stands: libpq forgets the key when it notices the cut."""
        if not self._tether.is_cut and self._pgconn.transaction_status == _ACTIVE:
            with contextlib.suppress(psycopg.Error):  # libpq before 17; the backend is evicted later instead
                self._cancel_request = self._pgconn.cancel_conn()
        return self._cancel_request


def _refuse_wait(*args: object, **kwargs: object) -> NoReturn:
    raise UsageError(
        "This connection went back to the pool. Use it only inside the function that was given it."
    )


def _socket_of(pgconn: PGconn) -> int | None:
    return None if pgconn.status == _BAD else pgconn.socket


def _note_replication_warning(warnings: list[None], notice: psycopg.errors.Diagnostic) -> None:
    if notice.source_function == "SyncRepWaitForLSN":
        warnings.append(None)


async def _send_cancel(request: PGcancelConn) -> None:
    ends = THREADS.now() + _CANCEL_TIMEOUT
    waits: dict[int, int] = {pq.PollingStatus.READING: READ, pq.PollingStatus.WRITING: WRITE}
    with contextlib.suppress(psycopg.Error):
        request.start()
        events: int | None = WRITE
        while events and await THREADS.ready(request.socket, events, max(0, ends - THREADS.now())):
            events = waits.get(request.poll())
    request.finish()
