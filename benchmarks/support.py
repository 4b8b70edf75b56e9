"""What the benchmarks share: a distant server, and rounds that alternate between contenders."""

import asyncio
import gc
import multiprocessing
import os
import random
import statistics
import sys
import time
from contextlib import contextmanager

import django
from django.conf import settings
from django.db import connections
from psycopg.conninfo import conninfo_to_dict

from ridethrough.lab import Cluster, MySQLCluster, Relay

settings.configure(DATABASES={"default": {}}, USE_TZ=True)
django.setup()

SETTINGS = {"fsync": os.environ.get("FSYNC", "off")}
"""Off shows the client's cost at its worst. FSYNC=on is how servers are run."""


_NUMBERS = "WITH RECURSIVE n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < {}) SELECT {} FROM n"
_WIDE = ", ".join(f"a{n} int, b{n} text, c{n} double precision" for n in range(20))
TABLES = f"""
CREATE TABLE orders (id serial PRIMARY KEY, item {{text}});
CREATE TABLE stock (id int PRIMARY KEY, name text, price decimal(12, 2));
INSERT INTO stock {_NUMBERS.format(100_000, "id, CONCAT('item number ', id), id * 0.01")};
CREATE TABLE wide ({_WIDE});
CREATE TABLE history (delta int, account int, made timestamp)
""" + "".join(
    f"; CREATE TABLE {table} (id int PRIMARY KEY, balance bigint);"
    f"INSERT INTO {table} {_NUMBERS.format(rows, 'id, 0')}"
    for table, rows in (("accounts", 100_000), ("tellers", 10), ("branches", 1))
)


def some_id():
    return random.randrange(1, 100_000)


def places(systems=("PostgreSQL", "MySQL")):
    """Each database, filled, on loopback and then 1 ms away. MySQL is whichever flavor is at hand."""
    for system in systems:
        if any(other in sys.argv[1:] for other in {"PostgreSQL", "MySQL"} - {system}):
            continue
        if system == "PostgreSQL":
            cluster, script = Cluster(standbys=0, settings=SETTINGS), TABLES.format(text="text")
        else:
            cluster = MySQLCluster(standbys=0, settings={"innodb_buffer_pool_size": 256 << 20})
            limit = "max_recursive_iterations" if cluster.flavor == "mariadb" else "cte_max_recursion_depth"
            script = f"SET {limit} = 100000;" + TABLES.format(text="mediumtext")
        with cluster, distant(cluster, 0.001) as far:
            cluster.primary.query(script)
            yield system, f"{system}, loopback", cluster.url
            yield system, f"{system}, 1 ms", far


def _serve(target, protocol, latency, pipe):
    with Relay(target, protocol=protocol) as relay:
        relay.latency = latency
        pipe.send(relay.port)
        pipe.recv()


@contextmanager
def distant(cluster, latency):
    """A URL for the primary that is `latency` seconds further away. The relay has its own process."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve,
        args=(
            cluster.primary.port,
            "postgresql" if isinstance(cluster, Cluster) else "mysql",
            latency,
            theirs,
        ),
    )
    process.start()
    try:
        yield cluster.url.replace(f":{cluster.primary.port}/", f":{ours.recv()}/")
    finally:
        ours.send(None)
        process.join()


def race(contenders, rounds=9, seconds=0.15, warm_ups=12):
    """Each contender is a function that does its work n times. Returns calls a second in each round."""
    sizes = {}
    for name, work in contenders.items():
        work(warm_ups)  # connects, and gets statements prepared
        began = time.perf_counter()
        work(trials := max(1, warm_ups // 4))
        sizes[name] = max(1, int(trials * seconds / (time.perf_counter() - began)))
    sizes = dict.fromkeys(
        sizes, max(sizes.values())
    )  # alike, so that each meets the same garbage collections
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            gc.collect()  # or a full collection would fall on whoever's turn it is
            began = time.perf_counter()
            work(sizes[name])
            rates[name].append(sizes[name] / (time.perf_counter() - began))
    return rates


def is_wanted(title):
    return all(word in title for word in sys.argv[1:])


def report_if_wanted(title, measure):
    if is_wanted(title):
        report(title, measure())


def report(title, rates):
    """The first contender is ours. A ratio is the median of the rounds' own ratios."""
    (_, ours), *peers = rates.items()
    ratios = [
        f"{statistics.median(a / b for a, b in zip(ours, theirs, strict=True)):.2f}x {name}"
        for name, theirs in peers
    ]
    print(f"{title:<72}{statistics.median(ours):>9,.1f}/s  {', '.join(ratios)}", flush=True)


def repeat(call):
    def work(times):
        for _ in range(times):
            call()

    return work


def repeat_async(runner, call, callers=1):
    async def one_caller(times):
        for _ in range(times):
            await call()

    async def work(times):
        await asyncio.gather(*(one_caller(max(1, times // callers)) for _ in range(callers)))

    return lambda times: runner.run(work(times))


def django_connection(url, engine="ridethrough.django", **more):
    """This thread's connection, for an alias that is made on first use."""
    if (alias := f"{engine} {url} {more}") not in connections.settings:
        scheme, rest = url.replace("mariadb:", "mysql:").split("://")
        database = {key.upper(): value for key, value in conninfo_to_dict(f"postgresql://{rest}").items()}
        database |= {"NAME": database.pop("DBNAME"), "ENGINE": f"{engine}.{scheme}", **more}
        connections.settings[alias] = connections.configure_settings({"default": database})["default"]
    return connections[alias]
