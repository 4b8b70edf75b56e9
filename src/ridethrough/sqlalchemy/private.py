"""Every use of a name that SQLAlchemy or asyncpg does not promise to keep.

tests/test_sqlalchemy_contract.py names the one that moved, if a release moves one.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from sqlalchemy.engine import Engine

from ridethrough.engine.guests.carried import refill

STATE_FLAGS = ("key", "identity_token", "session_id", "modified", "expired", "_deleted")


def creator_of(engine: Engine) -> Callable[[Any], Any]:
    return engine.pool._invoke_creator


def connect_params(engine: Engine) -> dict[str, Any] | None:
    """The URL's parameters with `connect_args`, or None if the user gave a creator."""
    creator = engine.pool._creator
    if getattr(creator, "__module__", None) != "sqlalchemy.engine.create":
        return None
    return dict(inspect.getclosurevars(creator).nonlocals["cparams"])


def replace_creator(engine: Engine, creator: Any) -> None:
    engine.pool._creator = creator
    engine.pool._pre_ping = False


def record_of(fairy: Any) -> Any:
    return getattr(fairy, "_connection_record", None)


def replace_connection(fairy: Any, characteristics: Callable[[Any], None]) -> None:
    """Put a new driver connection under a live Connection, with every event that a checkout fires."""
    record = fairy._connection_record
    # These reset the isolation level on return to the pool, and invalidating forgets them.
    resets = list(record.finalize_callback)
    record.invalidate()
    try:
        fairy.dbapi_connection = connection = record.get_connection()
    finally:
        record.finalize_callback.extend(resets)
    characteristics(connection)
    fairy._pool.dispatch.checkout(connection, record, fairy)


def fairy_of(context: Any) -> Any:
    return context._dbapi_connection


def is_server_side(context: Any) -> bool:
    return bool(context._is_server_side)


class _PresentCursor:
    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context.cursor, name)


def follow_replaced_cursors(dialect: Any) -> None:
    """insertmanyvalues reads its rows from the cursor that it started with."""
    deliver = dialect._deliver_insertmanyvalues_batches

    def deliver_from_present(connection: Any, cursor: Any, *args: Any) -> Iterable[Any]:
        batches: Iterable[Any] = deliver(connection, _PresentCursor(args[-1]), *args)
        return batches

    dialect._deliver_insertmanyvalues_batches = deliver_from_present


def inner_cursor(adapted: Any) -> Any:
    return adapted._cursor


def buffer_rows(adapted: Any, rows: list[Any]) -> None:
    adapted._rows = deque(rows)


def queued_members(state: Any) -> dict[str, list[Any]]:
    """What backrefs have added to collections that are not loaded."""
    return {key: list(queue.added_items) for key, queue in vars(state).get("_pending_mutations", {}).items()}


def session_state(state: Any) -> Callable[[], None]:
    """A function that gives an InstanceState back its identity and its record of unsaved changes."""
    kept = {name: getattr(state, name) for name in STATE_FLAGS}
    committed, expired, parents = (
        dict(state.committed_state),
        set(state.expired_attributes),
        dict(state.parents),
    )
    queues = vars(state).get("_pending_mutations", {})
    queued = [
        (key, queue, list(queue.added_items), list(queue.deleted_items)) for key, queue in queues.items()
    ]

    def restore() -> None:
        for name, value in kept.items():
            setattr(state, name, value)
        refill(state.committed_state, committed)
        refill(state.expired_attributes, expired)
        refill(state.parents, parents)
        state._pending_mutations.clear()
        for key, queue, added, deleted in queued:
            state._pending_mutations[key] = again = type(queue)()
            again.added_items.update(added)
            again.deleted_items.update(deleted)

    return restore


def asyncpg_socket(connection: Any) -> int | None:
    return None if connection.is_closed() else int(connection._transport.get_extra_info("socket").fileno())


def write_ahead_of_asyncpg(connection: Any, messages: bytes) -> None:
    """asyncpg passes over the replies to commands that have no rows and no Sync, and raises their errors."""
    connection._transport.write(messages)


def forget_asyncpg_statements(adapted: Any) -> None:
    """SQLAlchemy does this when it sees the error, which it does not if we run the statement again."""
    if adapted._prepared_statement_cache:
        adapted._prepared_statement_cache.clear()
    adapted.driver_connection._drop_local_statement_cache()


def name_no_asyncpg_statements(adapted: Any) -> None:
    """Unless the program names them itself, as for a pooler that keeps track of them."""
    if adapted._prepared_statement_name_func is adapted._default_name_func:
        adapted._prepared_statement_cache, adapted._prepared_statement_name_func = None, str


def asyncpg_error(adapted: Any, error: Exception) -> Exception:
    try:
        adapted._handle_exception(error)
    except Exception as translated:
        return translated
    return error


def note_asyncpg_transaction(adapted: Any, is_open: bool) -> None:
    """Tell the adapter and asyncpg of a BEGIN or COMMIT that we sent, so that they send none of their own."""
    from asyncpg.transaction import TransactionState

    connection, transaction = adapted.driver_connection, None
    if is_open:
        transaction = connection.transaction()
        transaction._state = TransactionState.STARTED
    connection._top_xact = adapted._transaction = transaction
    if hasattr(adapted, "_started"):  # 2.0
        adapted._started = is_open
