"""Work of ours that commits together with a user's function: a key, or a batch's progress."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ridethrough.dialects.base import Command, Row
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import UsageError

Body = Callable[[], Awaitable[Any]]
Ask = Callable[[Callable[[Transaction], Command]], Awaitable[tuple[Transaction, Row]]]
"""Send a command in the function's transaction, which each front end finds or begins in its own way."""


class Errand(Protocol):
    async def around(self, ask: Ask, body: Body) -> Any: ...


async def ask_in(transaction: Transaction, make: Callable[[Transaction], Command]) -> tuple[Transaction, Row]:
    transaction.expect_write()
    if transaction.dialect.LEDGER_FORMAT and transaction.receipt() is None:
        raise UsageError(
            "A key is stored in the ledger, so it needs a primary, ledger=True and no read_only."
        )
    transaction.client.ledger.note_key()
    try:
        return transaction, await transaction.ask(make(transaction))
    except Exception as error:
        transaction.note_ledger_error(error)
        raise
