"""A psycopg connection that a framework made."""

from typing import Any

import psycopg

from ridethrough.drivers.guests import DriverCall
from ridethrough.drivers.postgresql_guests import GuestLinkBase
from ridethrough.drivers.psycopg import private
from ridethrough.drivers.psycopg.link import STATUS, PsycopgLink
from ridethrough.drivers.psycopg.prepared import Prepared
from ridethrough.engine.guests.ports import GuestStatement, Work
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Status

_STOCK_EXECUTE = (psycopg.Cursor.execute, psycopg.AsyncCursor.execute)
_PREPARE_THRESHOLD = 5


class _CursorStatement:
    """Sent in our pipeline, with its result put into the framework's cursor."""

    def __init__(self, work: Work, cursor: Any) -> None:
        self._work, self._cursor = work, cursor
        query = private.start_cursor(cursor, work.sql, work.params)
        self.sql, self.params, self.types, self.formats = (
            query.query,
            query.params,
            query.types,
            query.formats,
        )
        self.template, self.text = work.template, work.text
        merges_values = isinstance(cursor, psycopg.ClientCursor | psycopg.AsyncClientCursor)
        if merges_values:
            self.params = None
        self.recurs = not merges_values and cursor.connection.prepare_threshold is not None

    def deliver(self, result: Any) -> None:
        private.fill_cursor(self._cursor, result)
        self._work.note_filled()


class PsycopgGuestLink(GuestLinkBase, PsycopgLink):
    commits_alone = False

    status = PsycopgLink.status
    _send_steps = PsycopgLink.exchange

    def identify(self, backend: int) -> bool:
        if is_direct := super().identify(backend):
            self._prepared = Prepared(_PREPARE_THRESHOLD)
            private.on_deallocate_all(self.connection, self._prepared.names.clear)
        return is_direct

    def mode(self) -> Options | None:
        connection = self.connection
        if connection.autocommit:
            return None
        level = connection.isolation_level
        isolation = level.name.lower().replace("_", " ") if level else None
        return Options(isolation, connection.read_only, False, bool(connection.deferrable))

    def driver_status(self) -> Status:
        return STATUS[self._pgconn.transaction_status]

    def bind(self, work: Work, with_commands: bool) -> GuestStatement:
        if work.text.redefines:
            self._prepared.clear()
        if with_commands and work.is_plain and not (work.text.is_script or work.text.copies):
            cursor = work.cursor()
            # A cursor that overrides `execute`, as instrumentation does, must have it called.
            is_stock = getattr(type(cursor), "execute", None) in _STOCK_EXECUTE
            if is_stock and not (cursor.closed or cursor.format or self._pgconn.pipeline_status):
                return _CursorStatement(work, cursor)
        return DriverCall(work)

    def sent_sql(self, work: Work) -> bytes:
        return private.last_sql(work.cursor())

    def forget_prepared(self) -> None:
        self._prepared.names.clear()

    def _after_error(self, error: Exception) -> None:
        if isinstance(error, psycopg.Error) and error.diag.severity_nonlocalized in ("FATAL", "PANIC"):
            self._tether.cut()
