"""Everything that `Database` and `AsyncDatabase` do, written once as coroutines."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ridethrough.dialects.base import Text
from ridethrough.drivers.registry import open_driver
from ridethrough.engine import nesting
from ridethrough.engine.arguments import rewinder
from ridethrough.engine.batches import Batch, require_no_transaction
from ridethrough.engine.call import Call, run_hooks
from ridethrough.engine.client import Lease
from ridethrough.engine.commit import commit, execute_alone
from ridethrough.engine.errands import Errand, ask_in
from ridethrough.engine.functions import require_finished, require_same_isolation
from ridethrough.engine.line import Line
from ridethrough.engine.nesting import Scope
from ridethrough.engine.options import Options, check_callback
from ridethrough.engine.reporter import OnEvent
from ridethrough.engine.savepoints import require_turn, savepoint
from ridethrough.engine.settle import disown_token, resolve
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import InvalidValue, UsageError
from ridethrough.native.bulk import copies_of
from ridethrough.native.statements import (
    Load,
    Request,
    batches,
    can_stream,
    encode,
    execute,
    link_of,
    load_all,
    may_write,
)
from ridethrough.policy import Budget, RetryPolicy, checked_policy, default_policy
from ridethrough.runtime.base import SocketRuntime

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """How to run a transactional function."""

    options: Options
    policy: RetryPolicy | None


class Core:
    def __init__(
        self,
        url: str,
        runtime: SocketRuntime,
        wrap: Callable[[Transaction], object],
        *,
        policy: RetryPolicy | None,
        pool_size: int,
        ledger: bool,
        row_factory: Any,
        on_connect: Callable[[Any], object] | None,
        on_event: OnEvent | None,
    ) -> None:
        if isinstance(pool_size, bool) or not isinstance(pool_size, int) or pool_size < 1:
            raise InvalidValue(f"pool_size must be a whole number, 1 or more, not {pool_size!r}.")
        self.is_async = runtime.is_async
        check_callback("on_connect", on_connect, may_be_async=self.is_async)
        check_callback("on_event", on_event, may_be_async=False)
        driver = open_driver(url)
        self.address = driver.address
        self._policy = checked_policy(policy)
        self._wrap = wrap
        self.client = driver.new_client(
            runtime,
            pool_size=pool_size,
            ledger=ledger,
            set_up=lambda line: _set_up(line, row_factory, on_connect),
            on_event=on_event,
        )

    async def statement(self, request: Request, load: Load[T], plan: Plan, session: Lease | None) -> T:
        scope = self._scope(session)
        if scope.transaction:
            return await execute(scope.transaction, request, load)

        async def alone(transaction: Transaction) -> T:
            statement = encode(transaction, request)
            return await execute_alone(
                transaction, statement, lambda result: load(statement, result, request)
            )

        return (await self._call(scope, plan).run(alone))[0]

    async def stream(
        self, request: Request, plan: Plan, session: Lease | None
    ) -> AsyncGenerator[list[Any], None]:
        """Batches of rows. The first is fetched inside the retry loop, and the rest outside it."""
        scope = self._scope(session)
        if scope.transaction:
            async for batch in batches(scope.transaction, request):
                yield batch
            return

        async def start(transaction: Transaction) -> tuple[list[Any], AsyncIterator[list[Any]] | None]:
            statement = encode(transaction, request)
            # On a session, an open cursor would take in the statements that its reader runs meanwhile.
            if (
                can_stream(transaction, statement)
                and not scope.session
                and not await may_write(transaction, statement)
            ):
                rest = batches(transaction, request, alone=True)
                try:
                    return await anext(rest), rest
                except UsageError:
                    if not await may_write(transaction, statement):
                        raise
                await transaction.restart()
            rows = await execute_alone(transaction, statement, lambda got: load_all(statement, got, request))
            await commit(transaction)
            return rows, None

        call = self._call(scope, plan)
        (first, rest), transaction = await call.run(start, commit=False)
        try:
            if not transaction.is_open:
                call.lease.release()
            yield first
            if rest:
                async for batch in rest:
                    yield batch
        finally:
            transaction.abandon()  # a reader that left early: closing the line needs no await
            call.lease.release()

    async def run(
        self,
        function: Callable[..., Any],
        before: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        plan: Plan,
        session: Lease | None,
        errand: Errand | None = None,
    ) -> Any:
        """Call `function(*before, tx, *args, **kwargs)` in a transaction."""
        scope = self._scope(session)

        def call(transaction: Transaction, handle: object) -> Awaitable[Any]:
            def function_alone() -> Awaitable[Any]:
                return self._result(function(*before, handle, *args, **kwargs))

            return errand.around(partial(ask_in, transaction), function_alone) if errand else function_alone()

        if scope.transaction:
            await _require_isolation(scope.transaction, plan.options.isolation)
            async with savepoint(scope.transaction):
                return await call(scope.transaction, scope.handle)

        async def body(transaction: Transaction) -> Any:
            handle = self._wrap(transaction)
            entered = nesting.enter(
                self, Scope(nesting.owner(self.is_async), transaction, handle, scope.session)
            )
            try:
                return await call(transaction, handle)
            except BaseException as error:
                disown_token(error)
                raise
            finally:
                nesting.leave(entered)
                if transaction.lent:
                    link_of(transaction.line).take_back()

        result, transaction = await self._call(scope, plan).run(
            body, rewinder((*args, *kwargs.values()), function, *before)
        )
        if transaction.hooks:
            await run_hooks(transaction.hooks, self.is_async)
        return result

    async def bulk(
        self,
        work: Callable[[Transaction, Iterable[Any]], Awaitable[T]],
        rows: Iterable[Any],
        plan: Plan,
        session: Lease | None,
    ) -> T:
        scope = self._scope(session)
        if scope.transaction:
            return await work(scope.transaction, rows)
        held = rows if isinstance(rows, list | tuple) else list(copies_of(rows))  # a rerun needs them again
        return (await self._call(scope, plan).run(lambda transaction: work(transaction, held)))[0]

    async def run_batch(
        self, function: Callable[..., Any], batch: Batch, plan: Plan, session: Lease | None
    ) -> int:
        require_no_transaction(self._scope(session).transaction)

        def apply(handle: object, chunk: list[Any]) -> Any:
            return function(handle, list(chunk))

        return await batch.run(
            lambda chunk, errand: self.run(apply, (), (chunk,), {}, plan, session, errand),
            self.client.dialect,
        )

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Lease]:
        if self._scope(None).transaction:
            raise UsageError("A session cannot begin inside a transaction. Open the session first.")
        lease = Lease(self.client)
        try:
            await lease.ready(Budget(self._policy or default_policy(), self.client.now()))
            lease.pinned = True
            yield lease
        finally:
            lease.discard(UsageError("This session has ended."))  # so that its state reaches no other caller

    @contextmanager
    def inside(self, session: Lease | None) -> Iterator[None]:
        """Send the database's calls to this session, or with None, to the pool."""
        scope = Scope(nesting.owner(self.is_async), session=session) if session else nesting.OUTSIDE
        entered = nesting.enter(self, scope)
        try:
            yield
        finally:
            nesting.leave(entered)

    async def resolve(self, token: str) -> bool:
        return await resolve(self.client, token, (self._policy or default_policy()).timeout)

    def _scope(self, session: Lease | None) -> Scope:
        scope = nesting.current(self, self.is_async)
        return scope if session is None or session is scope.session else Scope(session=session)

    def _call(self, scope: Scope, plan: Plan) -> Call:
        if scope.session:
            scope.session.require_free()
        lease = scope.session or Lease(self.client)
        return Call(
            lease, Budget(plan.policy or self._policy or default_policy(), self.client.now()), plan.options
        )

    async def _result(self, result: Any) -> Any:
        if self.is_async:
            if not inspect.isawaitable(result):
                raise UsageError("AsyncDatabase runs `async def` functions. Nothing was committed.")
            result = await result
        return require_finished(result)


def lend(transaction: Transaction) -> Any:
    """The driver's connection, inside this transaction."""

    async def run_in_turn(operation: Callable[[], Awaitable[T]], text: Text | None = None) -> T:
        require_turn(transaction)
        return await transaction.run_foreign(operation, text)

    require_turn(transaction)
    transaction.lend()
    link = link_of(transaction.line)
    # Not autocommit: statements after a stray rollback() then open a transaction, which we roll back.
    link.lend(run_in_turn, autocommit=False)
    return link.connection


async def _set_up(line: Line, row_factory: Any, on_connect: Callable[[Any], object] | None) -> None:
    link = link_of(line)
    if row_factory:
        link.use_row_factory(row_factory)
    if on_connect:
        link.lend(lambda operation, text=None: line.watch(operation), autocommit=True)
        try:
            result = on_connect(link.connection)
            if inspect.isawaitable(result):
                await result
        finally:
            link.take_back(keep_changes=True)
    link.finish_set_up()


async def _require_isolation(transaction: Transaction, wanted: str | None) -> None:
    if wanted is None:
        return
    if actual := transaction.options.isolation or await transaction.dialect.isolation(transaction.ask):
        require_same_isolation(wanted, actual)
