"""A MySQL connection that a framework made."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ridethrough.dialects.base import Command, Effect, Row, Text
from ridethrough.dialects.mysql.text import Course
from ridethrough.drivers.guests import DriverCall
from ridethrough.drivers.mysql.link import MySQLLink
from ridethrough.drivers.mysql.wire import ready_to_join
from ridethrough.engine.catalogue import Catalogue
from ridethrough.engine.guests.ports import GuestStatement, Work
from ridethrough.engine.guests.unit import current_unit
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Status


class _Call(DriverCall):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.work, self.is_buffered = work, work.is_plain


class MySQLGuestLink(MySQLLink):
    commits_alone = undoes_settings = False
    catalogue: Catalogue | None = None

    def __init__(
        self, connection: Any, wait: Callable[[Coroutine[Any, Any, Any]], Any] | None = None
    ) -> None:
        """`wait` blocks on asyncio, for a framework that calls its hooks in a greenlet."""
        super().__init__(connection)
        self._block_on, self._buffers = wait, False

    async def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self._block_on(work) if self._block_on else await work

    async def _execute(self, statement: _Call) -> None:
        is_wrapped = bool(self._before) and self.mode() is None
        self._buffers = is_wrapped
        try:
            statement.run()
        finally:
            self._buffers = False
        self._note_hidden_write(statement.text)
        if is_wrapped and not statement.is_buffered:  # our COMMIT comes before the program reads them
            statement.work.note_filled()

    async def _on_read(self, method: str, *args: Any, **kwargs: Any) -> Any:
        is_too_lazy = self._buffers and method == "use_result"
        return await super()._on_read("store_result" if is_too_lazy else method, *args, **kwargs)

    async def _run_unseen(self, course: Course, send: Callable[[], Awaitable[Any]]) -> Any:
        """The function that sent it must not run again if a rollback would not undo it."""
        text = course.text
        if (unit := current_unit()) and not unit.saved:
            ends = text.controls_transaction and self.wire.status is not Status.IDLE
            if ends or text.commits or text.may_commit or await self._lasts(text):
                unit.note_saved()
        own = unit.own if unit and text.may_commit else None
        if own and own.is_open and own.wrote and own.line.link is self:  # it may roll that work back
            check = await own.look_into(text._replace(names=frozenset()))
            if leading := [step for step in (await own.take_pending())[0] if isinstance(step, Command)]:
                await self.wire.send_commands(leading, [])
            own.pending += check
        result = await send()
        self._note_hidden_write(text)
        return result

    def _note_hidden_write(self, text: Text) -> None:
        if (
            self.catalogue
            and self.wire.is_open
            and Effect.WRITES in self.catalogue.known_effect_of(text.names)
        ):
            self.wire.has_written = True

    async def _lasts(self, text: Text) -> bool:
        async def ask(command: Command) -> Row:
            results: list[Any] = []
            await self.wire.send_commands([command], results)
            return self.row(results[0])

        if not (self.catalogue and text.names) or self.wire.failure:
            return False
        effect = await self.catalogue.effect_of(text.names, ask)
        self.wrote_unseen |= Effect.WRITES in effect
        return Effect.LASTS in effect and (text.writes or Effect.WRITES in effect)

    @property
    def bars_ledger(self) -> bool:
        return self.wire.has_locks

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
        insert_id = [b"DO LAST_INSERT_ID(%d)" % self.wire.insert_id] if self.wire.insert_id else []
        return [*insert_id, *map(ready_to_join, self.wire.shaping)]

    def forget_prepared(self) -> None:
        pass


_DRIVERS_OWN = Options()
