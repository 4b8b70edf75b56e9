"""Milliseconds from a promotion until four waiting callers have all written. Arguments filter the rows."""

import asyncio
import logging
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import django.db
import psycopg
import sqlalchemy as sa
from support import django_connection, is_wanted

from ridethrough import AsyncDatabase, Database
from ridethrough.drill.checkouts import TABLE_NAME, retry_loop, with_ridethrough
from ridethrough.drill.databases import adapter_for
from ridethrough.lab import Cluster, MySQLCluster
from ridethrough.sqlalchemy import protect, transactional
from ridethrough.sqlalchemy import url as url_for

CALLERS, RUNS = 4, 5
INSERT = f"INSERT INTO {TABLE_NAME} (client, number) VALUES (%s, %s)"
PRIMARY = "?target_session_attrs=read-write"


def retrying(call, errors, delay=0.1, longest=1.6, jitter=1.5):
    def place_order(*order):
        wait = delay
        while True:
            try:
                return call(*order)
            except errors:
                time.sleep(wait * random.uniform(1, jitter))
                wait = min(2 * wait, longest)

    return place_order


@contextmanager
def with_asyncio(url):
    loop, db = asyncio.new_event_loop(), AsyncDatabase(url)
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def wait(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    yield lambda *order: wait(db.execute(INSERT, order))
    wait(db.close())
    loop.call_soon_threadsafe(loop.stop)


@contextmanager
def with_sqlalchemy(url):
    engine = protect(sa.create_engine(url_for(url)))
    yield transactional(engine)(lambda connection, *order: connection.exec_driver_sql(INSERT, order))
    engine.dispose()


@contextmanager
def plain_sqlalchemy(url):
    def place_order(*order):
        with engine.begin() as connection:
            connection.exec_driver_sql(INSERT, order)

    engine = sa.create_engine(url_for(url), pool_pre_ping=True)
    yield retrying(place_order, sa.exc.OperationalError)
    engine.dispose()


def request(url, *order, **options):
    connection = django_connection(url, **options)
    try:
        connection.cursor().execute(INSERT, order)
    finally:
        connection.close()


@contextmanager
def with_django(url):
    yield partial(request, url)


@contextmanager
def plain_django(url):
    options = {"engine": "django.db.backends", "OPTIONS": {"target_session_attrs": "read-write"}}
    yield retrying(partial(request, url, **options), django.db.OperationalError)


@contextmanager
def hand_tuned(url):
    def place_order(*order):
        with psycopg.connect(url + PRIMARY) as connection:
            connection.execute(INSERT, order)

    yield retrying(place_order, psycopg.OperationalError, longest=0.1, jitter=1)


def logins(node):
    if node.url.startswith("postgresql"):
        return node.log().count("connection authorized")
    return int(node.query("SHOW GLOBAL STATUS LIKE 'Connections'")[0][1])


def recover(new_cluster, checkout, fault="kill"):
    """Also the logins at the standby during the outage."""
    with new_cluster() as cluster:
        adapter, (standby,) = adapter_for(cluster.url), cluster.standbys
        cluster.primary.query(adapter.create_table.format(table=TABLE_NAME))
        with checkout(cluster.url) as place_order, ThreadPoolExecutor(CALLERS) as threads:
            place_order("before", 0)
            before = logins(standby)
            getattr(cluster.primary, fault)()
            calls = [threads.submit(place_order, "after", number) for number in range(CALLERS)]
            time.sleep(random.uniform(4, 6))  # at random, so that no client's backoff is favoured
            meanwhile = logins(standby) - before
            cluster.promote()
            for call in calls:
                call.result()
        last = max(row[-1] for row in standby.query(adapter.select_rows.format(table=TABLE_NAME)))
        return (float(last) - standby.promoted_at) * 1000, meanwhile


def past_a_mute_host():
    with Cluster(standbys=0) as cluster:
        (mute := cluster.relay()).silence()
        times = []
        for url in (cluster.url, cluster.url, cluster.url_via(mute, cluster.primary)):
            began = time.perf_counter()
            with Database(url) as db:
                db.fetch_value("SELECT 1")
                times.append(time.perf_counter() - began)
        return (times[2] - times[1]) * 1000, 0


CLUSTERS = {
    "PostgreSQL": partial(Cluster, settings={"log_connections": "on"}),
    "MariaDB": partial(MySQLCluster, flavor="mariadb"),
    "MySQL": partial(MySQLCluster, flavor="mysql"),
}
OURS = {
    "blocking": with_ridethrough,
    "asyncio": with_asyncio,
    "SQLAlchemy": with_sqlalchemy,
    "Django": with_django,
}
PEERS = {
    "psycopg_pool and a retry loop": retry_loop,
    "SQLAlchemy and a retry loop": plain_sqlalchemy,
    "Django and a retry loop": plain_django,
    "a hand-tuned 100 ms loop": hand_tuned,
}
ROWS = {
    **{
        f"{system}, killed, ours, {name}": partial(recover, CLUSTERS[system], OURS[name])
        for system in CLUSTERS
        for name in OURS
    },
    **{
        f"PostgreSQL, killed, peer, {name}": partial(recover, CLUSTERS["PostgreSQL"], PEERS[name])
        for name in PEERS
    },
    **{
        f"{system}, frozen, ours, blocking": partial(recover, CLUSTERS[system], with_ridethrough, "freeze")
        for system in CLUSTERS
    },
    "PostgreSQL, a mute host's delay to the first connection": past_a_mute_host,
}

if __name__ == "__main__":
    logging.disable()
    for title, measure in ROWS.items():
        if is_wanted(title):
            times, counts = zip(*(measure() for _ in range(RUNS)), strict=True)
            spread = f"({min(times):,.0f} to {max(times):,.0f})"
            median, logged_in = statistics.median(times), statistics.median(counts)
            print(f"{title:<64}{median:>6,.0f} ms {spread:<18}{logged_in} logins", flush=True)
