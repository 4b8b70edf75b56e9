"""The interface for threads."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from ridethrough.coroutines import drive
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
from ridethrough.native.statements import Request, Result, load_all, load_one, load_result, load_value
from ridethrough.policy import RetryPolicy
from ridethrough.runtime.threads import THREADS

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")


class Transaction(TransactionBase):
    """One attempt. Statements here are never rerun alone: the whole function is."""

    _is_async = False

    def execute(self, sql: Query, params: Params = None) -> Result:
        return drive(statements.execute(self._transaction, Request(sql, params), load_result))

    def fetch_all(self, sql: Query, params: Params = None, *, row_factory: Any = None) -> list[Any]:
        return drive(statements.execute(self._transaction, Request(sql, params, row_factory), load_all))

    def fetch_one(self, sql: Query, params: Params = None, *, row_factory: Any = None) -> Any:
        """The first row, or None."""
        return drive(statements.execute(self._transaction, Request(sql, params, row_factory), load_one))

    def fetch_value(self, sql: Query, params: Params = None) -> Any:
        """The first column of the first row, or None."""
        return drive(statements.execute(self._transaction, Request(sql, params), load_value))

    def queue(self, sql: Query, params: Params = None) -> None:
        """Send this with the next statement, or with the commit. If it fails, so does the attempt."""
        self._queue(sql, params)

    def stream(self, sql: Query, params: Params = None, *, row_factory: Any = None) -> Iterator[Any]:
        """Rows, a thousand at a time from the server. Other statements may run between them."""
        return _rows(statements.batches(self._transaction, Request(sql, params, row_factory)))

    def execute_many(self, sql: Query, rows: Iterable[Params]) -> Result:
        return drive(bulk.execute_many(self._transaction, sql, rows))

    def insert_many(
        self, table: Table, columns: Names, rows: Iterable[Any], returning: Names | None = None
    ) -> Any:
        return drive(bulk.insert_many(self._transaction, table, columns, rows, None, returning))

    def upsert_many(
        self,
        table: Table,
        columns: Names,
        rows: Iterable[Any],
        conflict: Names,
        returning: Names | None = None,
    ) -> Any:
        return drive(bulk.insert_many(self._transaction, table, columns, rows, conflict or (), returning))

    def savepoint(self) -> AbstractContextManager[None]:
        """If the block raises, its writes and callbacks are undone and the transaction can go on."""
        return _Blocking(savepoint(self._transaction))

    @property
    def connection(self) -> Any:
        """The driver's own connection, inside this transaction. It cannot commit."""
        connection = core.lend(self._transaction)
        drive(self._transaction.flush())
        return connection


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate[Transaction, P], T], /) -> Transactional[P, T]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[S, Transaction, P], T], /
    ) -> Transactional[Concatenate[S, P], T]: ...


class _Caller(CallerBase):
    """Each statement is a transaction of its own, or joins the one that is open."""

    def execute(
        self,
        sql: Query,
        params: Params = None,
        *,
        policy: RetryPolicy | None = None,
        idempotent: bool = False,
    ) -> Result:
        plan = plan_from(policy, idempotent)
        return drive(self._core.statement(Request(sql, params), load_result, plan, self._session))

    def fetch_all(
        self,
        sql: Query,
        params: Params = None,
        *,
        row_factory: Any = None,
        policy: RetryPolicy | None = None,
        idempotent: bool = False,
    ) -> list[Any]:
        plan = plan_from(policy, idempotent)
        return drive(self._core.statement(Request(sql, params, row_factory), load_all, plan, self._session))

    def fetch_one(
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
        return drive(self._core.statement(Request(sql, params, row_factory), load_one, plan, self._session))

    def fetch_value(
        self,
        sql: Query,
        params: Params = None,
        *,
        policy: RetryPolicy | None = None,
        idempotent: bool = False,
    ) -> Any:
        """The first column of the first row, or None."""
        plan = plan_from(policy, idempotent)
        return drive(self._core.statement(Request(sql, params), load_value, plan, self._session))

    def stream(
        self, sql: Query, params: Params = None, *, row_factory: Any = None, policy: RetryPolicy | None = None
    ) -> Iterator[Any]:
        """Rows, a thousand at a time from the server. It is retried until the first has been handed over."""
        return _rows(self._core.stream(Request(sql, params, row_factory), plan_from(policy), self._session))

    def execute_many(
        self, sql: Query, rows: Iterable[Params], *, policy: RetryPolicy | None = None
    ) -> Result:
        """The statement once for each row, all in one transaction."""
        result: Result = drive(self._execute_many(sql, rows, plan_from(policy)))
        return result

    def insert_many(
        self,
        table: Table,
        columns: Names,
        rows: Iterable[Any],
        returning: Names | None = None,
        *,
        policy: RetryPolicy | None = None,
    ) -> Any:
        """Returns a `Result`, or with `returning`, each row's value or values in the input's order."""
        return drive(self._insert_many(table, columns, rows, None, returning, plan_from(policy)))

    def upsert_many(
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
        return drive(self._insert_many(table, columns, rows, conflict or (), returning, plan_from(policy)))

    def run_batch(
        self,
        function: Callable[..., object],
        items: Iterable[Any],
        chunk_size: int = 1000,
        key: Key | str | None = None,
        on_progress: OnProgress | None = None,
        *,
        isolation: str | None = None,
        policy: RetryPolicy | None = None,
    ) -> int:
        """Call `function(tx, chunk)` exactly once for each chunk, in order. Returns the number of items."""
        batch = Batch(function, items, chunk_size, key, on_progress)
        return drive(
            self._core.run_batch(function, batch, plan_from(policy, isolation=isolation), self._session)
        )

    def run(
        self,
        function: Callable[..., T],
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
        result: T = drive(self._run(function, args, kwargs, plan, key, scope=scope, fingerprint=fingerprint))
        return result

    @overload
    def transactional(self, function: Callable[Concatenate[Transaction, P], T], /) -> Transactional[P, T]: ...
    @overload
    def transactional(
        self, function: Callable[Concatenate[S, Transaction, P], T], /
    ) -> Transactional[Concatenate[S, P], T]: ...
    @overload
    def transactional(
        self,
        *,
        isolation: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        policy: RetryPolicy | None = None,
    ) -> Decorator: ...
    def transactional(self, function: Any = None, **options: Any) -> Any:
        """`run` as a decorator. Callers leave out `tx`."""
        return self._transactional(function, **options)


class Session(_Caller, SessionBase):
    """One connection, for settings and locks that outlast a transaction."""


class Database(_Caller, DatabaseBase):
    """A cluster and a pool of connections to its primary. Share one among all threads."""

    _runtime = THREADS
    _transaction_class = Transaction

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Hold one connection, which this database's calls inside the block use too. Its loss is raised."""
        with _Blocking(self._core.session()) as lease, self._core.inside(lease):
            yield Session(self._core, lease)

    def resolve(self, token: str) -> bool:
        """Whether the commit that a CommitUnknown left open happened. After False, it never will."""
        return drive(self._core.resolve(token))

    def close(self) -> None:
        drive(self._core.client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Blocking(AbstractContextManager[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        return drive(self._manager.__aenter__())

    def __exit__(self, *exception: Any) -> bool | None:
        return drive(self._manager.__aexit__(*exception))


def _rows(batches: AsyncGenerator[list[Any], None]) -> Iterator[Any]:
    async def next_batch() -> list[Any] | None:
        return await anext(batches, None)

    try:
        while (batch := drive(next_batch())) is not None:
            yield from batch
    finally:
        drive(batches.aclose())
