"""`protect(engine)`: SQLAlchemy's hooks, each passed on to a `Guest`."""

import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar, overload

from sqlalchemy import URL, Engine, event, exc
from sqlalchemy.orm import Session, scoped_session

from ridethrough.coroutines import drive
from ridethrough.dialects.key_tables import OUR_TABLES
from ridethrough.drivers.guests import guest_client
from ridethrough.drivers.registry import open_driver
from ridethrough.engine import settle
from ridethrough.engine.call import run_hooks
from ridethrough.engine.guests.lease import connect, is_fit
from ridethrough.engine.guests.unit import drive_step
from ridethrough.engine.options import check_callback
from ridethrough.engine.reporter import OnEvent
from ridethrough.engine.transaction import Hook
from ridethrough.errors import Error, InvalidValue, UsageError
from ridethrough.policy import RetryPolicy, checked_policy, default_policy
from ridethrough.sqlalchemy import private
from ridethrough.sqlalchemy.dialler import Dialler, pool_record
from ridethrough.sqlalchemy.seat import KEY, Seat, seat_of
from ridethrough.sqlalchemy.work import Work

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

E = TypeVar("E", Engine, "AsyncEngine")

_BACKENDS = {
    "postgresql": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
    "mssql": "sqlserver",
}
"""Each module has `url` and `Connector`."""


def protect(
    engine: E,
    *,
    policy: RetryPolicy | None = None,
    ledger: bool = True,
    on_event: OnEvent | None = None,
    target_session_attrs: str | None = None,
) -> E:
    """Have this engine wait for the current primary, replace dead connections and settle lost commits."""
    sync_engine = getattr(engine, "sync_engine", engine)
    if not isinstance(sync_engine, Engine):
        raise InvalidValue(f"protect takes an Engine or an AsyncEngine, not {type(engine).__name__}.")
    dialect = sync_engine.dialect
    connector = _backend(dialect.name).Connector
    if dialect.driver not in connector.DRIVERS:
        raise InvalidValue(
            f"protect takes {dialect.name} on one of {connector.DRIVERS}, not {dialect.driver}."
        )
    check_callback("on_event", on_event, may_be_async=False)
    if hasattr(dialect, KEY):
        if policy or on_event or target_session_attrs or not ledger:
            raise UsageError("This engine is protected already. Give its options to the first protect().")
        return engine
    dialler = connector(sync_engine, target_session_attrs)
    Protection(sync_engine, dialler, checked_policy(policy), ledger=ledger, on_event=on_event)
    return engine


def url(address: str, driver: str | None = None) -> URL:
    """Any address that `Database` reads, host lists included, as a URL for `create_engine`."""
    made: URL = _backend(open_driver(address).dialect.SYSTEM).url(address, driver)
    return made


def _backend(name: str) -> Any:
    if name not in _BACKENDS:
        raise InvalidValue(f"ridethrough.sqlalchemy takes {', '.join(_BACKENDS)}, not {name}.")
    return import_module(f"ridethrough.sqlalchemy.{_BACKENDS[name]}")


def on_commit(session_or_connection: Any, callback: Hook) -> None:
    """Call this once, after the transaction commits. If it raises, that is only logged."""
    target = session_or_connection
    if isinstance(target, scoped_session):
        target = target()
    target = getattr(target, "sync_session", None) or getattr(target, "sync_connection", target)
    if isinstance(target, Session):
        hooks = _hooks_of_session(target)
    else:
        if not target.in_transaction():
            target.begin()
        hooks = require_seat(target).hooks
    check_callback("on_commit", callback, may_be_async=True)
    hooks.append(callback)


def _hooks_of_session(session: Session) -> list[Hook]:
    try:
        return require_seat(session.connection()).hooks
    except exc.MissingGreenlet as error:
        raise UsageError(
            "Call on_commit after a statement, or after `await session.connection()`."
        ) from error


@overload
def resolve(engine: Engine, token: str) -> bool: ...
@overload
def resolve(engine: "AsyncEngine", token: str) -> Awaitable[bool]: ...
def resolve(engine: Any, token: str) -> Any:
    """Whether the commit that a CommitUnknown left open happened. For an AsyncEngine, await the result."""
    protection = protection_of(engine)
    return protection.run(
        settle.resolve(protection.client, token, (protection.policy or default_policy()).timeout)
    )


def stats(engine: "Engine | AsyncEngine") -> dict[str, int]:
    return protection_of(engine).client.stats()


def protection_of(engine: Any) -> "Protection":
    if (protection := getattr(engine.dialect, KEY, None)) is None:
        raise UsageError("This engine is not protected. Call ridethrough.sqlalchemy.protect(engine) first.")
    result: Protection = protection
    return result


def require_seat(connection: Any) -> "Seat":
    protection_of(connection.engine)
    if (seat := seat_of(connection.connection)) is None:
        raise UsageError("This connection was opened before protect(engine), or has been detached.")
    return seat


class Protection:
    def __init__(self, engine: Engine, dialler: Dialler, policy: RetryPolicy | None, **options: Any) -> None:
        dialect: Any = engine.dialect
        self.policy = policy
        self.is_async: bool = dialect.is_async
        self.client = guest_client(
            dialler.address, dialler.dialect, dialler.dial, dialler.probe, dialler.runtime, **options
        )
        self._dialler = dialler
        self._operational_error = dialect.loaded_dbapi.OperationalError
        setattr(dialect, KEY, self)

        private.replace_creator(engine, self._create)
        private.follow_replaced_cursors(dialect)
        event.listen(engine, "checkout", self._on_checkout, insert=True)
        event.listen(engine, "checkin", self._on_checkin)
        event.listen(engine, "reset", self._on_reset)
        event.listen(engine, "close", self._on_close)
        event.listen(engine, "detach", self._on_close)
        event.listen(engine, "handle_error", self._on_error)
        for name in (
            "do_execute",
            "do_executemany",
            "do_execute_no_params",
            "do_commit",
            "do_rollback",
            "do_savepoint",
            "do_rollback_to_savepoint",
            "do_begin_twophase",
            "do_commit_twophase",
            "do_rollback_twophase",
            "get_schema_names",
            "get_table_names",
        ):
            setattr(dialect, name, partial(getattr(self, f"_{name}"), getattr(dialect, name)))
        dialect.execution_ctx_cls = self._context_class(dialect.execution_ctx_cls)

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        """From the user's code: the result, or for an AsyncEngine something to await."""
        if not self.is_async:
            return drive(work)
        from sqlalchemy.util import greenlet_spawn

        return greenlet_spawn(drive, work)

    def wait_for(self, result: Any) -> Any:
        """From inside a hook: what the user's function gave, awaited if the engine is async."""
        if not self.is_async:
            return result
        from sqlalchemy.util import await_only

        return await_only(result)

    def run_hooks(self, hooks: list[Hook]) -> None:
        (self.wait_for if self.is_async else drive)(run_hooks(hooks, await_results=self.is_async))

    def step(self, step: Coroutine[Any, Any, Any]) -> Any:
        return drive_step(step, self._operational_error)

    # The pool

    def _create(self, connection_record: Any = None) -> Any:
        self._dialler.note_caller()
        reset = pool_record.set(connection_record)
        try:
            line = self.step(connect(self.client, self.policy or default_policy()))
        finally:
            pool_record.reset(reset)
        if connection_record is not None:
            seat = connection_record.record_info.get(KEY) or connection_record.record_info.setdefault(
                KEY, Seat(self.client, self.policy, self._dialler)
            )
            seat.is_ready = False
            seat.guest.lease.settings = {}
            seat.guest.arrive(line)
            line.link.guest = weakref.ref(seat.guest)
        return line.link.dbapi_connection

    def _on_checkout(self, dbapi_connection: Any, record: Any, fairy: Any) -> None:
        seat = record.record_info.get(KEY)
        if seat is None or (seat.is_ready and not is_fit(self.client, seat.guest.lease.line)):
            raise exc.DisconnectionError("the connection is dead, or leads to a former primary")
        seat.is_ready, seat.fairy = True, weakref.ref(fairy)

    def _on_checkin(self, dbapi_connection: Any, record: Any) -> None:
        if seat := record.record_info.get(KEY):
            seat.let_go_of(seat.guest.unit)
            seat.guest.forget_state()
            seat.hooks, seat.hooks_at = [], {}

    def _on_reset(self, dbapi_connection: Any, record: Any, state: Any) -> None:
        if record is not None and (seat := record.record_info.get(KEY)) and seat.guest.is_dead:
            record.invalidate()

    def _on_close(self, dbapi_connection: Any, record: Any) -> None:
        if seat := record.record_info.get(KEY):
            seat.guest.leave()

    def _on_error(self, context: Any) -> None:
        connection = context.connection
        seat = (
            connection
            and not connection.closed
            and not connection.invalidated
            and seat_of(connection.connection)
        )
        if seat and seat.guest.is_dead:
            context.is_disconnect, context.invalidate_pool_on_disconnect = True, False
        if isinstance(context.original_exception, Error):  # not to be wrapped in StatementError
            raise context.original_exception

    # Statements

    def _context_class(self, base: Any) -> type:
        step = self.step

        class Context(base):  # type: ignore[misc]
            def create_cursor(self) -> Any:
                if (seat := seat_of(private.fairy_of(self))) and seat.guest.is_dead:
                    step(seat.guest.prepare())
                return super().create_cursor()

        return Context

    def _execute(self, cursor: Any, context: Any, run: Callable[[Any], None], *statement: Any) -> None:
        if context is None or (seat := seat_of(private.fairy_of(context))) is None:
            run(cursor)
        else:
            self.step(seat.guest.execute(Work(self.client.dialect, context, run, *statement)))

    def _do_execute(self, own: Any, cursor: Any, sql: str, params: Any, context: Any = None) -> None:
        self._execute(cursor, context, lambda cursor: own(cursor, sql, params, context), sql, params, True)

    def _do_executemany(self, own: Any, cursor: Any, sql: str, params: Any, context: Any = None) -> None:
        self._execute(cursor, context, lambda cursor: own(cursor, sql, params, context), sql, params, False)

    def _do_execute_no_params(self, own: Any, cursor: Any, sql: str, context: Any = None) -> None:
        self._execute(cursor, context, lambda cursor: own(cursor, sql, context), sql, None, True)

    # Transactions

    def _do_commit(self, own: Any, fairy: Any) -> None:
        if (seat := seat_of(fairy)) is None:
            own(fairy)
            return
        hooks, seat.hooks = seat.hooks, []
        self.step(seat.guest.commit(lambda: own(fairy)))
        if seat.committed_hooks is not None:
            seat.committed_hooks += hooks
            return
        if seat.guest.lease.line is None:
            with suppress(Exception):  # it has committed; the next statement tries again
                drive(seat.guest.prepare())
        if hooks:
            self.run_hooks(hooks)

    def _do_rollback(self, own: Any, fairy: Any) -> None:
        if (seat := seat_of(fairy)) is None:
            own(fairy)
            return
        seat.hooks, seat.hooks_at = [], {}
        self.step(seat.guest.roll_back(lambda: own(fairy)))

    def _do_savepoint(self, own: Any, connection: Any, name: str) -> None:
        own(connection, name)
        if seat := seat_of(connection.connection):
            seat.hooks_at[name] = len(seat.hooks)

    def _do_rollback_to_savepoint(self, own: Any, connection: Any, name: str) -> None:
        if seat := seat_of(connection.connection):
            del seat.hooks[seat.hooks_at.pop(name, len(seat.hooks)) :]
        own(connection, name)

    def _do_begin_twophase(self, own: Any, connection: Any, xid: Any) -> None:
        own(connection, xid)
        if seat := seat_of(connection.connection):
            seat.guest.unmanaged = True  # two-phase commit has its own way to settle

    def _do_commit_twophase(self, own: Any, connection: Any, *args: Any, **kwargs: Any) -> None:
        seat = seat_of(connection.connection)
        if seat:
            seat.guest.unmanaged = True
        try:
            own(connection, *args, **kwargs)
        finally:
            if seat:
                seat.guest.unmanaged = False

    _do_rollback_twophase = _do_commit_twophase

    def _get_schema_names(self, own: Any, *args: Any, **kwargs: Any) -> list[str]:
        """Without the ledger's, which Alembic would propose to drop."""
        return [name for name in own(*args, **kwargs) if name != KEY]

    def _get_table_names(self, own: Any, *args: Any, **kwargs: Any) -> list[str]:
        return [name for name in own(*args, **kwargs) if name not in OUR_TABLES]
