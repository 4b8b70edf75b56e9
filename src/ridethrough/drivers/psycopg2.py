"""A psycopg2 connection that a framework made.

Outside autocommit, psycopg2 keeps its own record of being in a transaction, so it must send BEGIN and
COMMIT itself. Our other commands travel in front of the user's statement.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import psycopg2
from psycopg2 import extensions

from ridethrough.dialects.base import Command
from ridethrough.drivers.guests import DriverCall
from ridethrough.drivers.postgresql_guests import ScriptLink, script, split_at_answers
from ridethrough.engine.guests.ports import GuestStatement, Work
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Reply, Status
from ridethrough.runtime.tether import Tether

_STATUS = {
    extensions.TRANSACTION_STATUS_IDLE: Status.IDLE,
    extensions.TRANSACTION_STATUS_INTRANS: Status.OPEN,
    extensions.TRANSACTION_STATUS_INERROR: Status.FAILED,
    extensions.TRANSACTION_STATUS_ACTIVE: Status.BUSY,
    extensions.TRANSACTION_STATUS_UNKNOWN: Status.LOST,
}


class _Call(DriverCall):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._work = work

    def deliver(self, result: object) -> None:
        # A cursor gives up its rows when its connection is lost, as it may be at COMMIT.
        if self._work.is_plain and (self.text.writes or self._work.cursor().connection.autocommit):
            self._work.note_filled()


class _Merged(_Call):
    """A statement with its values merged in, so that commands can be put in front of it."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.cursor = work.cursor()
        self.sql = self.cursor.mogrify(work.sql, work.params)


class Psycopg2Link(ScriptLink):
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._tether = Tether(partial(_socket_of, connection))

    @property
    def commits_alone(self) -> bool:
        return not self.connection.autocommit

    def mode(self) -> Options | None:
        return None if self.connection.autocommit else Options(read_only=self.connection.readonly or None)

    def driver_status(self) -> Status:
        return Status.LOST if self.connection.closed else _STATUS[self.connection.get_transaction_status()]

    def bind(self, work: Work, with_commands: bool) -> GuestStatement:
        return _Merged(work) if with_commands and work.is_plain and work.sql else _Call(work)

    def sent_sql(self, work: Work) -> bytes:
        return bytes(extensions.cursor(self.connection).mogrify(work.sql, work.params))

    async def _call(self, before: Sequence[Command], call: DriverCall) -> Exception | None:
        if not isinstance(call, _Merged) or not before:
            return await super()._call(before, call)
        prefix = script(self._for_the_driver(before) if self.commits_alone else before)
        return self._attempt(lambda: call.cursor.execute(prefix.encode() + b";\n" + call.sql))

    async def _send_steps(self, steps: Sequence[Command]) -> Reply:
        connection = self.connection
        results: list[Any] = []
        last_notice = connection.notices[-1] if connection.notices else None
        try:
            if self._tether.is_cut:
                raise self.lost_error()
            opens = steps[0].name == "begin" and steps[-1].name != "commit"
            if connection.autocommit:
                self._run(steps, results)
            elif opens or connection.status != extensions.STATUS_READY:
                self._run_in_drivers_transaction(steps, results)
            else:
                self._run_outside_transactions(steps, results)
        except psycopg2.Error as error:
            return Reply(results, error)
        # A notice's level is in the server's language, so any notice during COMMIT counts as the warning.
        warned = bool(connection.notices) and connection.notices[-1] is not last_notice
        return Reply(results, None, warned and steps[-1].name == "commit")

    def _run(self, commands: Sequence[Command], results: list[Any]) -> None:
        with extensions.cursor(self.connection) as cursor:
            for group in split_at_answers(commands):
                cursor.execute(script(group))
                results += [None] * (len(group) - 1) + [cursor.fetchone() if cursor.description else None]

    def _run_in_drivers_transaction(self, commands: Sequence[Command], results: list[Any]) -> None:
        ending = {"commit": self.connection.commit, "rollback": self.connection.rollback}.get(
            commands[-1].name
        )
        self._run(self._for_the_driver(commands[:-1] if ending else commands), results)
        if ending:
            ending()

    def _run_outside_transactions(self, commands: Sequence[Command], results: list[Any]) -> None:
        self.connection.autocommit = True
        try:
            self._run(commands, results)
        finally:
            if self.driver_status() is Status.FAILED:
                self._run([Command("rollback", b"ROLLBACK")], [])
            if not self.connection.closed:
                self.connection.autocommit = False

    def _for_the_driver(self, commands: Sequence[Command]) -> list[Command]:
        """Without our BEGIN, and with its modes as SET TRANSACTION."""
        return [
            Command("modes", command.sql.replace(b"BEGIN", b"SET TRANSACTION"))
            if command.name == "begin"
            else command
            for command in commands
            if command.sql != b"BEGIN"
        ]

    def application_name(self) -> str:
        return (
            "" if self.connection.closed else self.connection.get_parameter_status("application_name") or ""
        )

    def identify(self, backend: int) -> bool:
        return bool(backend == self.connection.get_backend_pid())

    def lost_error(self) -> Exception:
        error: Exception = psycopg2.OperationalError("the connection is lost")
        return error

    def is_closed(self) -> bool:
        return bool(self.connection.closed == 1)  # 2 is broken, and yet to be closed

    def close(self, cancel: bool = False) -> None:
        self.connection.close()
        self._tether.close()


def _socket_of(connection: Any) -> int | None:
    return None if connection.closed else int(connection.fileno())
