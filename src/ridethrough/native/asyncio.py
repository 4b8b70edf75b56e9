"""The interface for asyncio."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
)
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from ridethrough.engine import transaction as engine
from ridethrough.engine.batches import Batch, OnProgress
from ridethrough.engine.keyed import Transactional
from ridethrough.engine.keys import Key
from ridethrough.engine.savepoints import savepoint
from ridethrough.native import bulk, core, statements
from ridethrough.native.base import (
    CallerBase,
    DatabaseBase,
    Params,
    Query,
    SessionBase,
    TransactionBase,
    plan_from,
)
from ridethrough.native.bulk import Names, Table
from ridethrough.native.statements import Load, Request, Result, load_all, load_one, load_result, load_value
from ridethrough.policy import RetryPolicy
from ridethrough.runtime.tasks import TASKS

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


_DONE = _Done()


class AsyncTransaction(TransactionBase):
    """One attempt. Statements here are never rerun alone: the whole function is."""

    _is_async = True

    def __init__(self, transaction: engine.Transaction) -> None:
        super().__init__(transaction)
        self._turn = asyncio.Lock()

    async def _execute(self, request: Request, load: Load[T]) -> T:
        async with self._turn:  # statements that were gathered take turns
            return await statements.execute(self._transaction, request, load)

    async def execute(self, sql: Query, params: Params = None) -> Result:
        return await self._execute(Request(sql, params), load_result)

    async def fetch_all(self, sql: Query, params: Params = None, *, row_factory: Any = None) -> list[Any]:
        return await self._execute(Request(sql, params, row_factory), load_all)

    async def fetch_one(self, sql: Query, params: Params = None, *, row_factory: Any = None) -> Any:
        """The first row, or None."""
        return await self._execute(Request(sql, params, row_factory), load_one)

    async def fetch_value(self, sql: Query, params: Params = None) -> Any:
        """The first column of the first row, or None."""
        return await self._execute(Request(sql, params), load_value)

    def queue(self, sql: Query, params: Params = None) -> Awaitable[None]:
        """Send this with the next statement, or with the commit. It is queued whether or not you await it."""
        self._queue(sql, params)
        return _DONE

    def stream(self, sql: Query, params: Params = None, *, row_factory: Any = None) -> AsyncIterator[Any]:
        """Rows, a thousand at a time from the server. Other statements may run between them."""
        return _rows(statements.batches(self._transaction, Request(sql, params, row_factory)))

    async def execute_many(self, sql: Query, rows: Iterable[Params]) -> Result:
        async with self._turn:
            return await bulk.execute_many(self._transaction, sql, rows)

    async def insert_many(
        self, table: Table, columns: Names, rows: Iterable[Any], returning: Names | None = None
    ) -> Any:
        async with self._turn:
            return await bulk.insert_many(self._transaction, table, columns, rows, None, returning)

    async def upsert_many(
        self,
        table: Table,
        columns: Names,
        rows: Iterable[Any],
        conflict: Names,
        returning: Names | None = None,
    ) -> Any:
        async with self._turn:
            return await bulk.insert_many(self._transaction, table, columns, rows, conflict or (), returning)

    def savepoint(self) -> AbstractAsyncContextManager[None]:
        """If the block raises, its writes and callbacks are undone and the transaction can go on."""
        return savepoint(self._transaction)

    @property
    def connection(self) -> Any:
        """The driver's own connection, inside this transaction. It cannot commit."""
        return core.lend(self._transaction)


class AsyncDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[AsyncTransaction, P], Awaitable[T]], /
    ) -> Transactional[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[S, AsyncTransaction, P], Awaitable[T]], /
    ) -> Transactional[Concatenate[S, P], Coroutine[Any, Any, T]]: ...


class _Caller(CallerBase):
    """Each statement is a transaction of its own, or joins the one that is open."""

    async def execute(
        self,
        sql: Query,
        params: Params = None,
        *,
        policy: RetryPolicy | None = None,
        idempotent: bool = False,
    ) -> Result:
        plan = plan_from(policy, idempotent)
        return await self._core.statement(Request(sql, params), load_result, plan, self._session)

    async def fetch_all(
        self,
        sql: Query,
        params: Params = None,
        *,
        row_factory: Any = None,
        policy: RetryPolicy | None = None,
        idempotent: bool = False,
    ) -> list[Any]:
        plan = plan_from(policy, idempotent)
        return await self._core.statement(Request(sql, params, row_factory), load_all, plan, self._session)

    async def fetch_one(
        self,
        sql: Query,
        params: Params = None,
        *,
        row_factory: Any = None,
        policy: RetryPolicy | None = None,
        idempotent: bool = False,
    ) -> Any:
        """The first row, or None."""
        plan = plan_from(policy, idempotent)
        return await self._core.statement(Request(sql, params, row_factory), load_one, plan, self._session)

    async def fetch_value(
        self,
        sql: Query,
        params: Params = None,
        *,
        policy: RetryPolicy | None = None,
        idempotent: bool = False,
    ) -> Any:
        """The first column of the first row, or None."""
        plan = plan_from(policy, idempotent)
        return await self._core.statement(Request(sql, params), load_value, plan, self._session)

    def stream(
        self, sql: Query, params: Params = None, *, row_factory: Any = None, policy: RetryPolicy | None = None
    ) -> AsyncIterator[Any]:
        """Rows, a thousand at a time from the server. It is retried until the first has been handed over."""
        return _rows(self._core.stream(Request(sql, params, row_factory), plan_from(policy), self._session))

    async def execute_many(
        self, sql: Query, rows: Iterable[Params], *, policy: RetryPolicy | None = None
    ) -> Result:
        """The statement once for each row, all in one transaction."""
        result: Result = await self._execute_many(sql, rows, plan_from(policy))
        return result

    async def insert_many(
        self,
        table: Table,
        columns: Names,
        rows: Iterable[Any],
        returning: Names | None = None,
        *,
        policy: RetryPolicy | None = None,
    ) -> Any:
        """Returns a `Result`, or with `returning`, each row's value or values in the input's order."""
        return await self._insert_many(table, columns, rows, None, returning, plan_from(policy))

    async def upsert_many(
        self,
        table: Table,
        columns: Names,
        rows: Iterable[Any],
        conflict: Names,
        returning: Names | None = None,
        *,
        policy: RetryPolicy | None = None,
    ) -> Any:
        """Like `insert_many`, but a row that matches on `conflict` has its other columns updated."""
        return await self._insert_many(table, columns, rows, conflict or (), returning, plan_from(policy))

    async def run_batch(
        self,
        function: Callable[..., object],
        items: Iterable[Any] | AsyncIterable[Any],
        chunk_size: int = 1000,
        key: Key | str | None = None,
        on_progress: OnProgress | None = None,
        *,
        isolation: str | None = None,
        policy: RetryPolicy | None = None,
    ) -> int:
        """Call `function(tx, chunk)` exactly once for each chunk, in order. Returns the number of items."""
        batch = Batch(function, items, chunk_size, key, on_progress)
        return await self._core.run_batch(
            function, batch, plan_from(policy, isolation=isolation), self._session
        )

    async def run(
        self,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        isolation: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        policy: RetryPolicy | None = None,
        key: Key | str | None = None,
        scope: str | None = None,
        fingerprint: object = None,
        **kwargs: Any,
    ) -> T:
        """Call `function(tx, *args, **kwargs)` in a transaction that commits exactly once."""
        plan = plan_from(policy, idempotent, isolation, read_only)
        result: T = await self._run(function, args, kwargs, plan, key, scope=scope, fingerprint=fingerprint)
        return result

    @overload
    def transactional(
        self, function: Callable[Concatenate[AsyncTransaction, P], Awaitable[T]], /
    ) -> Transactional[P, Coroutine[Any, Any, T]]: ...
    @overload
    def transactional(
        self, function: Callable[Concatenate[S, AsyncTransaction, P], Awaitable[T]], /
    ) -> Transactional[Concatenate[S, P], Coroutine[Any, Any, T]]: ...
    @overload
    def transactional(
        self,
        *,
        isolation: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        policy: RetryPolicy | None = None,
    ) -> AsyncDecorator: ...
    def transactional(self, function: Any = None, **options: Any) -> Any:
        """`run` as a decorator. Callers leave out `tx`."""
        return self._transactional(function, **options)


class AsyncSession(_Caller, SessionBase):
    """One connection, for settings and locks that outlast a transaction."""


class AsyncDatabase(_Caller, DatabaseBase):
    """A cluster and a pool of connections to its primary. Share one among all tasks."""

    _runtime = TASKS
    _transaction_class = AsyncTransaction

    @asynccontextmanager
    async def session(self) -> AsyncIterator[AsyncSession]:
        """Hold one connection, which this database's calls inside the block use too. Its loss is raised."""
        async with self._core.session() as lease:
            with self._core.inside(lease):
                yield AsyncSession(self._core, lease)

    async def resolve(self, token: str) -> bool:
        """Whether the commit that a CommitUnknown left open happened. After False, it never will."""
        return await self._core.resolve(token)

    async def close(self) -> None:
        await self._core.client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


async def _rows(batches: AsyncGenerator[list[Any], None]) -> AsyncIterator[Any]:
    async with aclosing(batches):
        async for batch in batches:
            for row in batch:
                yield row
