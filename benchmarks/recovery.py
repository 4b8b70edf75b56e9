"""Milliseconds from a promotion until four waiting callers have all written. Arguments filter the rows."""

import asyncio
import logging
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa
from support import django_connection

from ridethrough import AsyncDatabase, Database
from ridethrough.drill.checkouts import retry_loop, with_ridethrough
from ridethrough.drill.databases.postgresql import PostgreSQL
from ridethrough.lab import Cluster
from ridethrough.sqlalchemy import protect, transactional
from ridethrough.sqlalchemy import url as url_for

CALLERS, RUNS = 4, 5
TABLE = PostgreSQL.create_table.format(table="orders")


@contextmanager
def with_asyncio(url):
    loop, db = asyncio.new_event_loop(), AsyncDatabase(url)
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def wait(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    yield lambda *order: wait(db.execute("INSERT INTO orders (client, number) VALUES (%s, %s)", order))
    wait(db.close())
    loop.call_soon_threadsafe(loop.stop)


@contextmanager
def with_sqlalchemy(url):
    engine = protect(sa.create_engine(url_for(url)))
    insert = "INSERT INTO orders (client, number) VALUES (%s, %s)"
    yield transactional(engine)(lambda connection, *order: connection.exec_driver_sql(insert, order))
    engine.dispose()


@contextmanager
def with_django(url):
    def place_order(*order):
        django_connection(url).cursor().execute("INSERT INTO orders (client, number) VALUES (%s, %s)", order)
        django_connection(url).close()

    yield place_order


def recover(checkout, fault):
    with Cluster() as cluster, ExitStack() as stack:
        cluster.primary.query(TABLE)
        place_order = stack.enter_context(checkout(cluster.url))
        place_order("before", 0)
        getattr(cluster.primary, fault)()
        with ThreadPoolExecutor(CALLERS) as threads:
            calls = [threads.submit(place_order, "after", number) for number in range(CALLERS)]
            time.sleep(random.uniform(4, 6))  # at random, so that no client's backoff is favoured
            cluster.promote()
            for call in calls:
                call.result()
        last = cluster.primary.value("SELECT extract(epoch FROM max(written))::float8 FROM orders")
        return (last - cluster.primary.promoted_at) * 1000


def first_connection_past_a_mute_host():
    with Cluster(standbys=0) as cluster:
        cluster.primary.query(TABLE)
        (mute := cluster.relay()).silence()
        times = []
        for url in (cluster.url, cluster.url, cluster.url_via(mute, cluster.primary)):
            began = time.perf_counter()
            with Database(url) as db:
                db.fetch_value("SELECT 1")
                times.append(time.perf_counter() - began)
        return (times[2] - times[1]) * 1000


ROWS = {
    "killed, blocking": lambda: recover(with_ridethrough, "kill"),
    "killed, asyncio": lambda: recover(with_asyncio, "kill"),
    "killed, SQLAlchemy": lambda: recover(with_sqlalchemy, "kill"),
    "killed, Django": lambda: recover(with_django, "kill"),
    "killed, psycopg_pool with a retry loop": lambda: recover(retry_loop, "kill"),
    "frozen, blocking": lambda: recover(with_ridethrough, "freeze"),
    "frozen, asyncio": lambda: recover(with_asyncio, "freeze"),
    "a mute host's delay to the first connection": first_connection_past_a_mute_host,
}

if __name__ == "__main__":
    logging.disable()
    for title, measure in ROWS.items():
        if all(word in title for word in sys.argv[1:]):
            times = [measure() for _ in range(RUNS)]
            print(
                f"{title:<48}{statistics.median(times):>7,.0f} ms ({min(times):,.0f} to {max(times):,.0f})",
                flush=True,
            )
