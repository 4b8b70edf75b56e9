"""One checkout written three ways. Each gets both hosts, and returns the new order's id."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import psycopg
from psycopg_pool import ConnectionPool

from ridethrough.native.blocking import Database, Transaction

TABLE = """CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    client text NOT NULL,
    number int NOT NULL,
    written timestamptz NOT NULL DEFAULT clock_timestamp())"""

_INSERT = "INSERT INTO orders (client, number) VALUES (%s, %s) RETURNING id"
_PRIMARY = "?target_session_attrs=read-write"

PlaceOrder = Callable[[str, int], int]


def _insert(connection: psycopg.Connection[tuple[int, ...]], client: str, number: int) -> int:
    with connection.transaction():
        return connection.execute(_INSERT, (client, number)).fetchall()[0][0]


@contextmanager
def no_retry(url: str) -> Iterator[PlaceOrder]:
    """One connection, opened again by the next order after it breaks."""
    lock = threading.Lock()
    connection = psycopg.connect(url + _PRIMARY)

    def place_order(client: str, number: int) -> int:
        nonlocal connection
        with lock:
            if connection.closed:
                connection = psycopg.connect(url + _PRIMARY)
            return _insert(connection, client, number)

    yield place_order
    connection.close()


@contextmanager
def retry_loop(url: str) -> Iterator[PlaceOrder]:
    """The usual advice: a checked pool, and the whole transaction again with backoff."""
    for name in ("psycopg", "psycopg.pool"):
        logging.getLogger(name).addHandler(logging.NullHandler())

    def place_order(client: str, number: int) -> int:
        ends, delay = time.monotonic() + 30, 0.1
        while True:
            try:
                with pool.connection() as connection:
                    return _insert(connection, client, number)
            except psycopg.OperationalError:
                if time.monotonic() > ends:
                    raise
                time.sleep(delay * random.uniform(1, 1.5))
                delay = min(delay * 2, 1.6)

    with ConnectionPool(
        url + _PRIMARY, max_size=10, check=ConnectionPool.check_connection, open=True
    ) as pool:
        yield place_order


@contextmanager
def with_ridethrough(url: str) -> Iterator[PlaceOrder]:
    with Database(url) as db:

        @db.transactional
        def place_order(tx: Transaction, client: str, number: int) -> int:
            return int(tx.fetch_value(_INSERT, (client, number)))

        yield place_order


CHECKOUTS: dict[str, Callable[[str], AbstractContextManager[PlaceOrder]]] = {
    "no retry": no_retry,
    "retry loop": retry_loop,
    "ridethrough": with_ridethrough,
}
