"""One checkout written three ways. Each gets every host, and returns the new order's id.

`options` are those of `Database`, and mean nothing to the other two.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ridethrough.drill.databases import adapter_for
from ridethrough.native.blocking import Database, Transaction

TABLE_NAME = "orders"
OURS = "ridethrough"

PlaceOrder = Callable[[str, int], int]


@contextmanager
def no_retry(url: str, table: str = TABLE_NAME, **options: Any) -> Iterator[PlaceOrder]:
    """One connection, opened again by the next order after it breaks."""
    adapter, lock = adapter_for(url), threading.Lock()
    idle = [adapter.connect_to_primary(url)]

    def place_order(client: str, number: int) -> int:
        with lock:
            connection = idle.pop() if idle else adapter.connect_to_primary(url)
            try:
                order = adapter.order_plainly(
                    connection, adapter.insert.format(table=table), (client, number)
                )
            except adapter.errors:
                connection.close()
                raise
            idle.append(connection)
            return order

    try:
        yield place_order
    finally:
        while idle:
            idle.pop().close()


@contextmanager
def retry_loop(url: str, table: str = TABLE_NAME, **options: Any) -> Iterator[PlaceOrder]:
    """The usual advice: a checked pool, and the whole transaction again with backoff."""
    adapter = adapter_for(url)

    def place_order(client: str, number: int) -> int:
        ends, delay = time.monotonic() + 30, 0.1
        while True:
            try:
                with borrow() as connection:
                    return adapter.order_plainly(
                        connection, adapter.insert.format(table=table), (client, number)
                    )
            except adapter.connection_errors:
                if time.monotonic() > ends:
                    raise
                time.sleep(delay * random.uniform(1, 1.5))
                delay = min(delay * 2, 1.6)

    with adapter.pool(url) as borrow:
        yield place_order


@contextmanager
def with_ridethrough(url: str, table: str = TABLE_NAME, **options: Any) -> Iterator[PlaceOrder]:
    adapter = adapter_for(url)
    with Database(url, **options) as db:

        @db.transactional
        def place_order(tx: Transaction, client: str, number: int) -> int:
            return adapter.order(tx, adapter.insert.format(table=table), (client, number))

        yield place_order


CHECKOUTS: dict[str, Callable[..., AbstractContextManager[PlaceOrder]]] = {
    "no retry": no_retry,
    "retry loop": retry_loop,
    OURS: with_ridethrough,
}
