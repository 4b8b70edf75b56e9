"""`@transactional`: a new session or connection for each attempt."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from ridethrough.engine import nesting
from ridethrough.engine.functions import require_finished, require_same_isolation, without_handle
from ridethrough.engine.guests.carried import Carried, closed_over
from ridethrough.engine.guests.lease import connecting_within
from ridethrough.engine.guests.unit import Unit, run_unit
from ridethrough.engine.options import Options, options_from
from ridethrough.engine.transaction import Hook
from ridethrough.errors import InvalidValue, UsageError
from ridethrough.policy import RetryPolicy, checked_policy, default_policy
from ridethrough.sqlalchemy import entities
from ridethrough.sqlalchemy.protection import Protection, protect, protection_of, require_seat

P = ParamSpec("P")
T = TypeVar("T")

_CARRIED = "ridethrough_carried"


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate["_Handle", P], T], /) -> Callable[P, T]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate["_Self", "_Handle", P], T], /
    ) -> Callable[Concatenate["_Self", P], T]: ...


_Self = TypeVar("_Self")
_Handle = TypeVar("_Handle", bound="Session | Connection | _AsyncHandle")


class _AsyncHandle(Protocol):
    async def run_sync(self, *args: Any, **kwargs: Any) -> Any: ...


def transactional(
    source: Any,
    *,
    isolation: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    policy: RetryPolicy | None = None,
) -> Decorator:
    """Run the function in a transaction that commits exactly once, again if it must.

    Its first argument is a session from a sessionmaker or scoped session, or a connection from an engine.
    """
    options, policy = options_from(isolation, read_only, idempotent), checked_policy(policy)
    is_engine = isinstance(getattr(source, "sync_engine", source), Engine)
    is_async = type(source).__module__.startswith("sqlalchemy.ext.asyncio")
    if not (is_engine or is_async or isinstance(source, sessionmaker | scoped_session)) or hasattr(
        source, "run_sync"
    ):
        raise InvalidValue("transactional takes a sessionmaker or an engine, as in @transactional(Session).")
    opener = _Connections(source, is_async) if is_engine else _Sessions(source, is_async)

    def decorate(function: Any) -> Any:
        is_method, signature = without_handle(function)
        if inspect.iscoroutinefunction(function) != is_async:
            raise UsageError(
                "An `async def` needs an AsyncEngine or async_sessionmaker, and only it takes one."
            )

        def start(*args: Any, **kwargs: Any) -> Any:
            def body(handle: Any) -> Any:
                return function(*args[:is_method], handle, *args[is_method:], **kwargs)

            arguments = [*args[is_method:], *kwargs.values()]
            others = [*args[:is_method], *closed_over(function)]
            protection = opener.protection()
            return protection.run(_run(opener, protection, options, policy, body, arguments, others))

        async def start_async(*args: Any, **kwargs: Any) -> Any:
            return await start(*args, **kwargs)

        wrapper: Any = functools.wraps(function)(start_async if is_async else start)
        wrapper.__signature__ = signature
        return wrapper

    return decorate


def _sync(handle: Any) -> Any:
    return getattr(handle, "sync_session", None) or getattr(handle, "sync_connection", None) or handle


class _Connections:
    def __init__(self, engine: Any, is_async: bool) -> None:
        self._engine, self._is_async = protect(engine), is_async

    def protection(self) -> Protection:
        return protection_of(self._engine)

    @contextmanager
    def open(self, outer: Any = None) -> Iterator[Any]:
        with ExitStack() as stack:
            if outer is None:
                connection = stack.enter_context(getattr(self._engine, "sync_engine", self._engine).connect())
            else:
                connection = _connection_of(outer)
            if self._is_async:
                from sqlalchemy.ext.asyncio import AsyncConnection

                yield AsyncConnection(self._engine, connection)
            else:
                yield connection


class _Sessions:
    def __init__(self, source: Any, is_async: bool) -> None:
        self._registry = getattr(source, "registry", None)
        self._factory = getattr(source, "session_factory", source)

    def protection(self) -> Protection:
        bind = self._factory.kw.get("bind")
        if bind is None:  # a session class may choose its own, as Flask-SQLAlchemy's does
            try:
                bind = _sync(self._factory()).get_bind()
            except Exception as error:
                raise UsageError("@transactional needs sessions that are bound to one engine.") from error
        return protection_of(protect(bind.engine))

    @contextmanager
    def open(self, outer: Any = None) -> Iterator[Any]:
        if isinstance(_sync(outer), Session):
            yield outer
            return
        joining = {"bind": outer, "join_transaction_mode": "create_savepoint"} if outer else {}
        session = self._factory(expire_on_commit=False, **joining)
        registry = self._registry
        previous = registry() if registry and registry.has() else None
        if registry:  # so that `Model.query` and the scoped session itself are inside the transaction
            registry.set(session)
        try:
            with _sync(session):
                yield session
                if outer:
                    _sync(session).commit()
        finally:
            if registry:
                registry.set(previous) if previous else registry.clear()


def _connection_of(handle: Any) -> Connection:
    target = _sync(handle)
    if isinstance(target, Session):
        target.flush()
        return target.connection()
    connection: Connection = target
    return connection


async def _run(
    opener: _Connections | _Sessions,
    protection: Protection,
    options: Options,
    policy: RetryPolicy | None,
    body: Callable[[Any], Any],
    arguments: list[object],
    others: list[object],
) -> Any:
    def call(handle: Any) -> Any:
        result = body(handle)
        if protection.is_async:
            from sqlalchemy.util import await_only

            result = await_only(result)
        return require_finished(result)

    if (scope := nesting.current(protection, protection.is_async)).transaction:
        if options.isolation:
            actual = _connection_of(scope.handle).exec_driver_sql("SHOW transaction_isolation").scalar_one()
            require_same_isolation(options.isolation, actual)
        with _sync(scope.handle).begin_nested(), opener.open(scope.handle) as handle:
            entered = nesting.enter(protection, scope._replace(handle=handle))
            try:
                return call(handle)
            finally:
                nesting.leave(entered)

    hooks: list[Hook] = []

    async def attempt(unit: Unit) -> Any:
        with ExitStack() as stack:
            with connecting_within(unit.budget):
                handle = stack.enter_context(opener.open())
                seat = require_seat(_connection_of(handle))
            target = _sync(handle)
            if isinstance(target, Session):
                _watch(target, unit.carried)
            else:
                target.begin()
            owner = nesting.owner(protection.is_async)
            entered = nesting.enter(protection, nesting.Scope(owner, unit, handle))
            stack.callback(nesting.leave, entered)
            seat.hold(unit, hooks)
            stack.callback(seat.let_go_of, unit)
            result = call(handle)
            if isinstance(target, Session):
                target.flush()
                entities.load_expired(target, result)
            target.commit()
            if swallowed := unit.swallowed():
                raise swallowed
            return result

    policy = policy or protection.policy or default_policy()
    try:
        return await run_unit(
            protection.client, policy, options, Carried(entities, arguments, others), attempt
        )
    finally:
        if hooks:  # only a commit adds any
            protection.run_hooks(hooks)


def _watch(session: Session, carried: Carried) -> None:
    session.info[_CARRIED] = carried
    merge = session.merge

    def merge_watched(instance: Any, **options: Any) -> Any:
        carried.touch(instance)
        return merge(instance, **options)

    session.merge = merge_watched  # type: ignore[method-assign]


@event.listens_for(Session, "before_attach")
def _on_attach(session: Session, instance: object) -> None:
    if carried := session.info.get(_CARRIED):
        carried.touch(instance)
