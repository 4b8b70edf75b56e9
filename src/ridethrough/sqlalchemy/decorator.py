"""`@transactional`: a new session or connection for each attempt."""

import functools
import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session

from ridethrough.engine import nesting
from ridethrough.engine.batches import Batch, OnProgress, require_no_transaction
from ridethrough.engine.errands import Errand
from ridethrough.engine.functions import require_finished, without_handle
from ridethrough.engine.guests.carried import Carried
from ridethrough.engine.guests.lease import connecting_within
from ridethrough.engine.guests.unit import Unit, run_unit
from ridethrough.engine.keyed import Transactional, keyed
from ridethrough.engine.keys import Key
from ridethrough.engine.options import Options, options_from
from ridethrough.engine.transaction import Hook
from ridethrough.errors import UsageError
from ridethrough.policy import RetryPolicy, checked_policy, default_policy
from ridethrough.sqlalchemy import entities
from ridethrough.sqlalchemy.openers import Opener, connection_of, opener_for, sync_side
from ridethrough.sqlalchemy.protection import Protection, require_seat

P = ParamSpec("P")
T = TypeVar("T")

_WATCHED = "ridethrough"


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate["_Handle", P], T], /) -> Transactional[P, T]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate["_Self", "_Handle", P], T], /
    ) -> Transactional[Concatenate["_Self", P], T]: ...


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
    opener = opener_for(source)

    def decorate(function: Any) -> Any:
        is_method, signature = without_handle(function)
        if inspect.iscoroutinefunction(function) != opener.is_async:
            raise UsageError(
                "An `async def` needs an AsyncEngine or async_sessionmaker, and only it takes one."
            )

        def invoke(args: tuple[Any, ...], kwargs: dict[str, Any], errand: Errand | None) -> Any:
            def body(handle: Any) -> Any:
                return function(*args[:is_method], handle, *args[is_method:], **kwargs)

            carried = functools.partial(
                Carried, entities, [*args[is_method:], *kwargs.values()], function, *args[:is_method]
            )
            protection = opener.protection()
            return protection.run(_run(opener, protection, options, policy, body, carried, errand))

        return keyed(function, signature, invoke, opener.is_async)

    return decorate


def run_batch(
    source: Any,
    function: Callable[..., object],
    items: Iterable[Any] | AsyncIterable[Any],
    chunk_size: int = 1000,
    key: Key | str | None = None,
    on_progress: OnProgress | None = None,
    *,
    isolation: str | None = None,
    policy: RetryPolicy | None = None,
) -> Any:
    """Call `function(session, chunk)` exactly once for each chunk. For an async source, await the result."""
    options, policy = options_from(isolation, False, False), checked_policy(policy)
    opener, batch = opener_for(source), Batch(function, items, chunk_size, key, on_progress)
    protection = opener.protection()

    def run_chunk(chunk: list[Any], errand: Errand) -> Awaitable[Any]:
        require_no_transaction(nesting.current(protection, protection.is_async).transaction)
        carried = functools.partial(Carried, entities, [chunk], function, restores_on_failure=True)
        return _run(
            opener, protection, options, policy, lambda handle: function(handle, list(chunk)), carried, errand
        )

    async def next_item(items: Any, end: object) -> Any:
        return protection.wait_for(anext(items, end))

    return protection.run(batch.run(run_chunk, protection.client.dialect, next_item))


async def _run(
    opener: Opener,
    protection: Protection,
    options: Options,
    policy: RetryPolicy | None,
    body: Callable[[Any], Any],
    carried: Callable[[], Carried],
    errand: Errand | None,
) -> Any:
    async def call(handle: Any) -> Any:
        async def function_alone() -> Any:
            result = require_finished(protection.wait_for(body(handle)))
            if isinstance(target := sync_side(handle), Session):
                target.flush()
                entities.load_expired(target, result)
            return result

        if errand is None:
            return await function_alone()
        return await require_seat(connection_of(handle)).guest.run_errand(errand, function_alone)

    if (scope := nesting.current(protection, protection.is_async)).transaction:
        if options.isolation:
            await require_seat(connection_of(scope.handle)).guest.require_isolation(options.isolation)
        with sync_side(scope.handle).begin_nested(), opener.open(scope.handle) as handle:
            entered = nesting.enter(protection, scope._replace(handle=handle))
            try:
                return await call(handle)
            finally:
                nesting.leave(entered)

    hooks: list[Hook] = []

    async def attempt(unit: Unit) -> Any:
        with ExitStack() as stack:

            def hold(connection: Connection) -> None:
                seat = require_seat(connection)
                if seat.guest.unit is not unit:
                    seat.hold(unit, hooks)
                    stack.callback(seat.let_go_of, unit)
                    protection.step(seat.guest.begin())

            with connecting_within(unit.budget):
                target = sync_side(handle := stack.enter_context(opener.open()))
                hold(connection_of(handle))
            if isinstance(target, Session):
                stack.enter_context(_watching(target, unit.carried, hold))
            else:
                target.begin()
            scope = nesting.Scope(nesting.owner(protection.is_async), unit, handle)
            stack.callback(nesting.leave, nesting.enter(protection, scope))
            result = await call(handle)
            if getattr(target, "closed", False):
                _refuse_close()
            # It may roll back and go on after an error of its own, but a conflict means running again.
            if conflict := unit.conflict():
                raise conflict
            unit.next_commit_is_last = True
            target.commit()
            return result

    policy = policy or protection.policy or default_policy()
    opener.prepare()
    try:
        return await run_unit(protection.client, policy, options, carried(), attempt)
    finally:
        if hooks:  # only a commit adds any
            protection.run_hooks(hooks)


def _refuse_close() -> None:
    raise UsageError(
        "The function closed its session or connection, so nothing was committed. Leave it open."
    )


@contextmanager
def _watching(session: Session, carried: Carried, hold: Callable[[Connection], None]) -> Iterator[None]:
    merge = session.merge

    def merge_watched(instance: Any, **options: Any) -> Any:
        carried.touch(instance)
        return merge(instance, **options)

    session.info[_WATCHED] = (carried, hold)
    vars(session).update(merge=merge_watched, close=_refuse_close)
    try:
        yield
    finally:
        del session.info[_WATCHED], session.merge, session.close


@event.listens_for(Session, "before_attach")
def _on_attach(session: Session, instance: object) -> None:
    if watched := session.info.get(_WATCHED):
        watched[0].touch(instance)


@event.listens_for(Session, "after_begin")
def _on_begin(session: Session, transaction: Any, connection: Connection) -> None:
    """After the function's own rollback, the session takes another connection from the pool."""
    if (watched := session.info.get(_WATCHED)) and connection.engine is session.get_bind().engine:
        watched[1](connection)
