"""An asyncpg connection, inside SQLAlchemy's adapter for it."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import asyncpg
from sqlalchemy.util import await_only

from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Command, Fault
from ridethrough.drivers.guests import DriverCall
from ridethrough.drivers.postgresql_guests import ScriptLink, script, split_at_answers
from ridethrough.engine.guests.ports import GuestStatement, Work
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Reply, Status
from ridethrough.runtime.tether import Tether
from ridethrough.sqlalchemy import private
from ridethrough.transient import unwrapped

_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
_OPENINGS = {("begin",), ("begin", "label")}


class AsyncpgLink(ScriptLink):
    commits_alone = begins_by_itself = False

    def __init__(self, adapted: Any) -> None:
        self._adapted = adapted
        self.connection = connection = adapted.driver_connection
        self._tether = Tether(partial(private.asyncpg_socket, connection))
        self._tether.keep_alive()
        self._failed = self._is_direct = False
        self._warnings: list[None] = []
        connection.add_log_listener(partial(_note_replication_warning, self._warnings))

    def mode(self) -> Options | None:
        adapted = self._adapted
        if (level := adapted.isolation_level) == "autocommit":
            return None
        return Options(
            level and level.replace("_", " "), adapted.readonly or None, False, bool(adapted.deferrable)
        )

    def status(self) -> Status:
        return Status.LOST if self.connection.is_closed() else super().status()

    def driver_status(self) -> Status:
        if not self.connection.is_in_transaction():
            return Status.IDLE
        return Status.FAILED if self._failed else Status.OPEN  # asyncpg does not tell the two apart

    def bind(self, work: Work, with_commands: bool) -> GuestStatement:
        work.sql.encode()  # asyncpg would raise this too, and drop the connection
        return DriverCall(work)

    def sent_sql(self, work: Work) -> bytes:
        return work.template

    def _attempt(self, operation: Callable[[], object]) -> Exception | None:
        if (error := super()._attempt(operation)) is None:
            self._failed = False
        return error

    def _after_error(self, error: Exception) -> None:
        self._failed |= getattr(unwrapped(error)[-1], "severity", None) is not None
        if postgresql.fault(error) is Fault.STALE_PLAN:
            private.forget_asyncpg_statements(self._adapted)

    async def _call(self, before: Sequence[Command], call: DriverCall) -> Exception | None:
        """asyncpg has no pipeline, so BEGIN is written to its socket just ahead of the statement."""
        opens = tuple(each.name for each in before) in _OPENINGS and self.status() is Status.IDLE
        if not (opens and call.is_plain):  # a server-side cursor wants to have seen the transaction begin
            return await super()._call(before, call)
        private.write_ahead_of_asyncpg(self.connection, _unsynced(*before))
        private.note_asyncpg_transaction(self._adapted, True)
        self._failed = False
        error = self._attempt(call.run)
        if self.status() is Status.IDLE:  # BEGIN failed, or asyncpg refused the parameters or timed out
            try:
                await_only(self._sync())
            except _ERRORS as failure:
                self._after_error(failure)
                if not (error and isinstance(failure, asyncpg.InFailedSQLTransactionError)):
                    error = private.asyncpg_error(self._adapted, failure)
            if self.status() is Status.IDLE:
                private.note_asyncpg_transaction(self._adapted, False)
        return error

    async def _sync(self) -> None:
        """Not `execute`: after an error, the server ignores a simple query until it has had a Sync."""
        await (await self.connection.prepare("", name="")).fetch()

    async def _send_steps(self, steps: Sequence[Command]) -> Reply:
        connection = self.connection
        results: list[Any] = []
        was_open, error = connection.is_in_transaction(), None
        self._warnings.clear()
        try:
            for group in split_at_answers(steps):
                wants_row = group[-1].answers or (
                    len(steps) == 1 and steps[0].sql.startswith((b"SELECT", b"SHOW"))
                )
                if without_rows := group[:-1] if wants_row else group:
                    await_only(connection.execute(script(without_rows)))
                    results += [None] * len(without_rows)
                if wants_row:
                    results.append(await_only(self._fetch(group[-1])))
            self._failed = False
        except _ERRORS as failure:
            self._after_error(failure)
            error = private.asyncpg_error(self._adapted, failure)
        if not connection.is_closed() and connection.is_in_transaction() != was_open:
            private.note_asyncpg_transaction(self._adapted, not was_open)
        return Reply(results, error, bool(self._warnings))

    async def _fetch(self, command: Command) -> Any:
        if command.recurs and self._is_direct:
            return await self.connection.fetchrow(command.sql.decode(), *map(bytes.decode, command.params))
        # Unnamed, and in a transaction: a pooler may move us to another server between the two steps.
        connection = self.connection
        if outside := not connection.is_in_transaction():
            await connection.execute("start transaction")
        try:
            return await (await connection.prepare(script([command]), name="")).fetchrow()
        finally:
            if outside and not connection.is_closed():
                await connection.execute("rollback")

    def application_name(self) -> str:
        return (
            ""
            if self.connection.is_closed()
            else getattr(self.connection.get_settings(), "application_name", "")
        )

    def identify(self, backend: int) -> bool:
        self._is_direct = bool(backend == self.connection.get_server_pid())
        if not self._is_direct:  # a pooler may run each transaction on another server connection
            private.name_no_asyncpg_statements(self._adapted)
        return self._is_direct

    def lost_error(self) -> Exception:
        return private.asyncpg_error(
            self._adapted, asyncpg.ConnectionDoesNotExistError("the connection is lost")
        )

    def is_closed(self) -> bool:
        return bool(self.connection.is_closed())

    def close(self, cancel: bool = False) -> None:
        self._tether.close()
        self.connection.terminate()


@lru_cache(maxsize=512)
def _unsynced(*commands: Command) -> bytes:
    """Parse, Bind and Execute for each, all unnamed. After an error the server skips to the next Sync."""

    def message(kind: bytes, body: bytes) -> bytes:
        return kind + struct.pack("!i", len(body) + 4) + body

    run = message(b"B", bytes(8)) + message(b"E", bytes(5))
    return b"".join(message(b"P", b"\0" + each.sql + bytes(3)) + run for each in commands)


def _note_replication_warning(warnings: list[None], connection: object, message: Any) -> None:
    if message.server_source_function == "SyncRepWaitForLSN":
        warnings.append(None)
