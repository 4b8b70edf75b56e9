"""Which transaction or session the running code is inside."""

import asyncio
import os
import threading
from collections.abc import Mapping
from contextvars import ContextVar, Token
from types import MappingProxyType
from typing import Any, NamedTuple

from ridethrough.engine.client import Lease
from ridethrough.engine.transaction import Phase
from ridethrough.errors import UsageError


class Scope(NamedTuple):
    owner: object = None
    transaction: Any = None
    """A `Transaction`, or a framework's `Unit`."""
    handle: object = None
    """What the front end gave the body."""
    session: Lease | None = None


OUTSIDE: Scope = Scope()

_scopes: ContextVar[Mapping[object, Scope]] = ContextVar("ridethrough_scopes", default=MappingProxyType({}))


def owner(is_async: bool) -> object:
    return (os.getpid(), asyncio.current_task() if is_async else threading.get_ident())


def enter(database: object, scope: Scope) -> Token[Mapping[object, Scope]]:
    return _scopes.set({**_scopes.get(), database: scope})


def leave(entered: Token[Mapping[object, Scope]]) -> None:
    try:  # noqa: SIM105 (this is on every transaction's path)
        _scopes.reset(entered)
    except ValueError:  # a framework may end a block in a copy of its context
        pass


def current(database: object, is_async: bool) -> Scope:
    scope = _scopes.get().get(database, OUTSIDE)
    if scope is OUTSIDE:
        return scope
    in_transaction = scope.transaction is not None and scope.transaction.is_open
    if scope.owner == owner(is_async):
        return scope if in_transaction else Scope(scope.owner, session=scope.session)
    if scope.transaction and scope.transaction.phase is not Phase.COMMITTED:
        raise UsageError(
            "This task or thread was started inside a transaction that has not committed, so what it "
            "writes would be committed again on every rerun. Run the work in the transaction itself, start "
            "it from on_commit, or, on a Database, put it in `with db.independent():`."
        )
    return OUTSIDE
