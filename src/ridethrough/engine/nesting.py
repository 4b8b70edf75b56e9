"""Which transaction or session the running code is inside."""

import asyncio
import os
import threading
from collections.abc import Mapping
from contextvars import ContextVar, Token
from types import MappingProxyType
from typing import NamedTuple

from ridethrough.engine.client import Lease
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import UsageError


class Scope(NamedTuple):
    owner: object = None
    transaction: Transaction | None = None
    handle: object = None
    """What the front end gave the body."""
    session: Lease | None = None


OUTSIDE: Scope = Scope()

_scopes: ContextVar[Mapping[object, Scope]] = ContextVar("ridethrough_scopes", default=MappingProxyType({}))


def owner(is_async: bool) -> object:
    return (os.getpid(), asyncio.current_task() if is_async else threading.get_ident())


def enter(database: object, scope: Scope) -> Token[Mapping[object, Scope]]:
    return _scopes.set({**_scopes.get(), database: scope})


leave = _scopes.reset


def current(database: object, is_async: bool) -> Scope:
    scope = _scopes.get().get(database, OUTSIDE)
    if scope is OUTSIDE:
        return scope
    in_transaction = scope.transaction is not None and scope.transaction.is_open
    if scope.owner == owner(is_async):
        return scope if in_transaction else Scope(scope.owner, session=scope.session)
    if in_transaction:
        raise UsageError(
            "This task, thread or process was started inside a transaction that is still open, so what it "
            "writes would be committed again on every rerun. Run the work in the transaction itself, start "
            "it from tx.on_commit, or put it inside `with db.independent():`."
        )
    return OUTSIDE
