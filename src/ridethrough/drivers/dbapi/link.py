"""A DB-API connection as `Database` and the frameworks use it."""

from collections.abc import Callable, Sequence
from typing import Any

from ridethrough.coroutines import drive
from ridethrough.drivers.base import Watch
from ridethrough.drivers.dbapi.bulk import Target
from ridethrough.drivers.dbapi.statement import DbapiStatement
from ridethrough.drivers.dbapi.steps import StepRunner
from ridethrough.drivers.dbapi.workers import Abandoned, InPlace
from ridethrough.drivers.guests import DriverCall
from ridethrough.engine.guests.ports import GuestStatement, Work
from ridethrough.engine.options import Options


class DbapiLink(StepRunner):
    commits_alone = undoes_settings = bars_ledger = False
    begins_by_itself = True
    catalogue: Any = None
    _row_factory: Any = None

    # For Database

    def encode(self, sql: Any, params: Any) -> DbapiStatement:
        return DbapiStatement(self._dialect, sql, params, self._row_factory)

    def target(self, table: Sequence[str], columns: Sequence[str]) -> Target:
        return Target(self, self._dialect, table, columns)

    def use_row_factory(self, row_factory: Any) -> None:
        self._row_factory = row_factory

    def finish_set_up(self) -> None:
        pass

    def lend(self, watch: Watch, autocommit: bool) -> None:
        """The driver's calls block and are out of our sight, so our own commands must go first, and now."""

        async def nothing() -> None:
            pass

        worker, self._worker = self._worker, InPlace()
        try:
            watched: Any = watch(nothing)
            drive(watched)
        finally:
            self._worker = worker
        self.wrote_unseen = not autocommit

    def take_back(self, keep_changes: bool = False) -> None:
        if keep_changes:
            self.connection.commit()

    def unguarded_connection(self) -> Any:
        return self.connection

    # For a framework

    def mode(self) -> Options | None:
        return None if getattr(self.connection, "autocommit", False) is True else Options()

    def bind(self, work: Work, with_commands: bool) -> GuestStatement:
        return DriverCall(work)

    async def call(self, operation: Callable[[], object]) -> None:
        try:
            await self._worker.run(operation)
        except Abandoned:
            raise self.lost_error() from None
        except Exception as error:
            self._note_error(error)
            raise

    def sent_sql(self, work: Work) -> bytes:
        return work.template

    def carried_over(self) -> list[bytes]:
        return []

    def forget_prepared(self) -> None:
        pass
