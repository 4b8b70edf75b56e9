"""A MySQL connection that a framework made."""

from collections.abc import Callable, Coroutine
from typing import Any

from ridethrough.drivers.guests import DriverCall
from ridethrough.drivers.mysql.link import MySQLLink
from ridethrough.engine.guests.ports import GuestStatement, Work
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Status


class _Call(DriverCall):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.work, self.is_buffered = work, work.is_plain


class MySQLGuestLink(MySQLLink):
    commits_alone = undoes_settings = False

    def __init__(
        self, connection: Any, wait: Callable[[Coroutine[Any, Any, Any]], Any] | None = None
    ) -> None:
        """`wait` blocks on asyncio, for a framework that calls its hooks in a greenlet."""
        super().__init__(connection)
        self._block_on = wait

    async def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self._block_on(work) if self._block_on else await work

    async def _execute(self, statement: _Call) -> None:
        is_wrapped = bool(self._before) and self.mode() is None
        statement.run()
        if is_wrapped and not statement.is_buffered:  # our COMMIT comes before the program reads them
            statement.work.note_filled()

    @property
    def begins_by_itself(self) -> bool:
        return self.mode() is not None

    def mode(self) -> Options | None:
        return _DRIVERS_OWN if self.wire.in_block or not self.wire.autocommit else None

    def driver_status(self) -> Status:
        return self.wire.status

    def bind(self, work: Work, with_commands: bool) -> GuestStatement:
        return _Call(work)

    async def call(self, operation: Callable[[], object]) -> None:
        operation()

    def sent_sql(self, work: Work) -> bytes:
        return self.wire.last_sql

    def carried_over(self) -> list[bytes]:
        return [b"DO LAST_INSERT_ID(%d)" % self.wire.insert_id] if self.wire.insert_id else []

    def forget_prepared(self) -> None:
        pass


_DRIVERS_OWN = Options()
