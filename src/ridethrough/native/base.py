"""What the blocking and the asyncio interface have in common: all that needs no waiting."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from ridethrough.coroutines import drive
from ridethrough.engine import transaction as engine
from ridethrough.engine.client import Lease
from ridethrough.engine.errands import Errand
from ridethrough.engine.functions import without_handle
from ridethrough.engine.keyed import keyed
from ridethrough.engine.keys import as_key, claim_for
from ridethrough.engine.options import Options, check_callback, options_from
from ridethrough.engine.reporter import OnEvent
from ridethrough.engine.savepoints import require_turn
from ridethrough.errors import UsageError
from ridethrough.native import bulk
from ridethrough.native.core import Core, Plan, lend
from ridethrough.native.statements import Request, encode, link_of
from ridethrough.policy import RetryPolicy, checked_policy
from ridethrough.runtime.base import SocketRuntime

Query = Any
"""Whatever the driver takes: text, bytes, or composed SQL."""
Params = Any

_PLAIN = Plan(Options(), None)


def plan_from(
    policy: RetryPolicy | None,
    idempotent: bool = False,
    isolation: str | None = None,
    read_only: bool = False,
) -> Plan:
    if policy is None and isolation is None and not idempotent and not read_only:
        return _PLAIN
    return Plan(options_from(isolation, read_only, idempotent), checked_policy(policy))


class TransactionBase:
    _is_async: ClassVar[bool]

    def __init__(self, transaction: engine.Transaction) -> None:
        self._transaction = transaction

    @property
    def attempt(self) -> int:
        """Which run of the body this is, counted from 1."""
        return self._transaction.attempt

    def _queue(self, sql: Query, params: Params) -> None:
        self._transaction.queue(encode(self._transaction, Request(sql, params)).for_queue())
        if self._transaction.lent:  # where we cannot see the driver's calls, this sends it ahead of them
            lend(self._transaction)

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call this once, after the commit. If it raises, that is logged and nothing else changes."""
        check_callback("on_commit", "nothing" if callback is None else callback, may_be_async=self._is_async)
        self._transaction.require_open()
        require_turn(self._transaction)
        self._transaction.hooks.append(callback)


class CallerBase:
    """A database or one of its sessions."""

    _core: Core
    _session: Lease | None = None

    def _transactional(self, function: Any, policy: RetryPolicy | None = None, **options: Any) -> Any:
        decorate = functools.partial(self._decorate, plan=plan_from(policy, **options))
        return decorate if function is None else decorate(function)

    def _decorate(self, function: Callable[..., Any], plan: Plan) -> Any:
        is_method, signature = without_handle(function)
        if inspect.iscoroutinefunction(function) and not self._core.is_async:
            raise UsageError(f"{function.__qualname__} is `async def`, so it needs an AsyncDatabase.")

        def invoke(args: tuple[Any, ...], kwargs: dict[str, Any], errand: Errand | None) -> Any:
            run = self._core.run(
                function, args[:is_method], args[is_method:], kwargs, plan, self._session, errand
            )
            return run if self._core.is_async else drive(run)

        return keyed(function, signature, invoke, self._core.is_async)

    def _run(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        plan: Plan,
        key: Any,
        **options: Any,
    ) -> Coroutine[Any, Any, Any]:
        claim = None
        options = {name: value for name, value in options.items() if value is not None}
        if key is not None:
            claim = claim_for(function, as_key(key, **options), without_handle(function)[1], args, kwargs)
        return self._core.run(function, (), args, kwargs, plan, self._session, claim)

    def _execute_many(self, sql: Query, rows: Iterable[Params], plan: Plan) -> Coroutine[Any, Any, Any]:
        return self._core.bulk(lambda tx, rows: bulk.execute_many(tx, sql, rows), rows, plan, self._session)

    def _insert_many(
        self, table: Any, columns: Any, rows: Iterable[Any], conflict: Any, returning: Any, plan: Plan
    ) -> Coroutine[Any, Any, Any]:
        return self._core.bulk(
            lambda tx, rows: bulk.insert_many(tx, table, columns, rows, conflict, returning),
            rows,
            plan,
            self._session,
        )


class SessionBase(CallerBase):
    def __init__(self, core: Core, session: Lease) -> None:
        self._core, self._session = core, session

    @property
    def connection(self) -> Any:
        """The driver's own connection, in autocommit. What runs on it is neither retried nor settled."""
        assert self._session
        return link_of(self._session.require_line()).unguarded_connection()


class DatabaseBase(CallerBase):
    _runtime: ClassVar[SocketRuntime]
    _transaction_class: ClassVar[type[TransactionBase]]

    def __init__(
        self,
        url: str = "",
        *,
        policy: RetryPolicy | None = None,
        pool_size: int = 10,
        ledger: bool = True,
        row_factory: Any = None,
        on_connect: Callable[[Any], object] | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        """Check the address and the options. No connection is made until the first call."""
        self._core = Core(
            url,
            self._runtime,
            self._transaction_class,
            policy=policy,
            pool_size=pool_size,
            ledger=ledger,
            row_factory=row_factory,
            on_connect=on_connect,
            on_event=on_event,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._core.address)!r})"

    def stats(self) -> dict[str, int]:
        """The pool's present state, and counts since this object was made."""
        return self._core.client.stats()

    def independent(self) -> AbstractContextManager[None]:
        """Inside this block, calls commit on their own instead of joining the open transaction."""
        return self._core.inside(None)

    def forget_primary(self) -> None:
        """Accept a primary on an older timeline than one already seen: it was restored on purpose."""
        self._core.client.gate.forget_primary()
