"""Where the three drivers differ, and every use of a name that one of them does not promise to keep.

tests/test_mysql_text.py checks each. The drivers' own methods are taken from their classes, because a
link puts its own in their place on the connection.
"""

import asyncio
import contextlib
import struct
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ridethrough.drivers.dbapi.statement import Fetched

MULTI_STATEMENTS, _SSL = 1 << 16, 1 << 11
_COM_QUIT, _COM_SET_OPTION = 0x01, 0x1B


class PyMySQL:
    is_async = False
    errors_module, cursors_module = "pymysql.err", "pymysql.cursors"
    no_more_results: Any = 0
    reading_methods: Sequence[str] = ("next_result",)
    """Those, beside `query`, from which a statement's error can come."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._own = type(connection)
        self.errors: Any = import_module(self.errors_module)
        self.cursors: Any = import_module(self.cursors_module)

    async def finish(self, result: Any) -> Any:
        return await result if self.is_async else result

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._own, method)(self.connection, *args, **kwargs)
        return await result if self.is_async else result

    async def new_cursor(self, unbuffered: bool) -> Any:
        return await self.finish(
            self.connection.cursor(self.cursors.SSCursor if unbuffered else self.cursors.Cursor)
        )

    def take_result(self) -> Fetched | None:
        result = self.connection._result
        return Fetched(result.description, result.rows) if result.description else None

    def skip_result(self) -> None:
        """Before the next, after one that nobody has asked for."""

    async def next_result(self, unbuffered: bool = False) -> bool:
        """Returns whether there was one."""
        if has_next := bool((result := self.connection._result) and result.has_next):
            await self.call("_read_query_result", unbuffered=unbuffered)
        return has_next

    def affected_rows(self) -> Any:
        self.connection._affected_rows = rows = self.connection._result.affected_rows
        return rows

    def insert_id(self) -> int:
        return int(self.connection._result.insert_id or 0)

    async def allow_several_statements(self, allowed: bool) -> None:
        await self.call("_execute_command", _COM_SET_OPTION, struct.pack("<H", not allowed))
        await self.call("_read_packet")

    def socket(self) -> int | None:
        return None if self.connection._sock is None else int(self.connection._sock.fileno())

    def is_usable_here(self) -> bool:
        return True

    def close(self) -> None:
        self._drop_unread_rows()
        self._own.close(self.connection)

    def _drop_unread_rows(self) -> None:
        """Or the driver would read them to their end when the cursor is collected."""
        if result := self.connection._result:
            result.unbuffered_active = result.has_next = False


class Aiomysql(PyMySQL):
    is_async = True
    cursors_module = "aiomysql.cursors"

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        connection.escape = self._escape

    def _escape(self, value: Any) -> Any:
        """Its own writes a bytearray's repr, and beside PyMySQL 1.2.4 fails on bytes and on sequences."""
        if isinstance(value, bytes | bytearray):
            return f"_binary X'{value.hex()}'"
        if type(value) in (tuple, list, set, frozenset):
            return f"({','.join(map(self._escape, value))})"
        return self._own.escape(self.connection, value)

    def socket(self) -> int | None:
        writer = self.connection._writer
        return (
            None if writer is None or writer.is_closing() else int(writer.get_extra_info("socket").fileno())
        )

    def is_usable_here(self) -> bool:
        return asyncio._get_running_loop() in (self.connection.loop, None)

    def close(self) -> None:
        connection, loop = self.connection, self.connection.loop
        self._drop_unread_rows()
        writer, connection._writer, connection._reader = connection._writer, None, None
        if writer is None:
            return
        if loop.is_closed():
            writer.transport._sock = None  # it would warn of a socket that nothing can close any more
        elif asyncio._get_running_loop() is loop:
            _quit(writer)
        else:
            with contextlib.suppress(RuntimeError):  # the loop has closed since
                loop.call_soon_threadsafe(_quit, writer)


def _quit(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.write(struct.pack("<iB", 1, _COM_QUIT))
    writer.transport.abort()


class Mysqlclient(PyMySQL):
    errors_module, cursors_module = "MySQLdb", "MySQLdb.cursors"
    no_more_results = -1
    reading_methods = ("next_result", "store_result", "use_result")

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._socket = int(connection.fileno())  # every method refuses while another thread is in one

    def take_result(self) -> Fetched | None:
        result = self._own.store_result(self.connection)
        return Fetched(result.describe(), result.fetch_row(0)) if result else None

    def skip_result(self) -> None:
        self._own.store_result(self.connection)

    async def next_result(self, unbuffered: bool = False) -> bool:
        return bool(self._own.next_result(self.connection) == 0)

    def affected_rows(self) -> None:
        return None

    def insert_id(self) -> int:
        return int(self.connection.insert_id())

    async def allow_several_statements(self, allowed: bool) -> None:
        self.connection.set_server_option(int(not allowed))

    def socket(self) -> int | None:
        return self._socket if self.connection.open else None

    def close(self) -> None:
        self._own.close(self.connection)


def adapter_for(connection: Any) -> PyMySQL:
    modules = {kind.__module__.partition(".")[0] for kind in type(connection).mro()}
    return (Aiomysql if "aiomysql" in modules else Mysqlclient if "MySQLdb" in modules else PyMySQL)(
        connection
    )


def log_in_pymysql(connection: Any, seconds: float, tls_is_optional: bool) -> None:
    """Its connect_timeout ends with the TCP handshake, so the login is bounded by read_timeout."""
    users, connection._read_timeout = connection._read_timeout, seconds
    connection._ssl_required &= not tls_is_optional
    connection.connect()
    connection._read_timeout = users
    connection._sock.settimeout(users)


async def log_in_aiomysql(connection: Any, needs_tls: bool) -> None:
    """It would go on in plain text with a server that offers no TLS."""
    authenticate = connection._request_authentication

    async def authenticate_safely() -> None:
        if needs_tls and not connection.server_capabilities & _SSL:
            raise Aiomysql(connection).errors.OperationalError(
                2026, "SSL is required, and the server has none"
            )
        await authenticate()

    connection._request_authentication = authenticate_safely
    try:
        await connection._connect()
    finally:
        del connection._request_authentication
