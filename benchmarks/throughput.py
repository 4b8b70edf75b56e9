"""Calls a second with no faults, beside the bare driver and a checked pool. Arguments filter the rows."""

import asyncio
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from support import SETTINGS, distant, race, repeat, repeat_async, report

from ridethrough import AsyncDatabase, Database
from ridethrough.lab import Cluster

TABLES = """
CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, item text);
CREATE TABLE stock AS SELECT n AS id, md5(n::text) AS name, n * 0.01 AS price
    FROM generate_series(1, 100000) n;
ALTER TABLE stock ADD PRIMARY KEY (id);
"""
INSERT = ("INSERT INTO orders (item) VALUES (%s) RETURNING id", lambda: ("tea",))
READ = ("SELECT * FROM stock WHERE id = %s", lambda: (random.randrange(1, 100_000),))
UPDATE = ("UPDATE stock SET price = price + 1 WHERE id = %s RETURNING id", READ[1])

# A name, the statements, and whether they form a transaction.
WORK = [
    ("one-write transaction", [INSERT], True),
    ("five-statement transaction", [READ, UPDATE, READ, INSERT, INSERT], True),
    ("100 kB write", [(INSERT[0], lambda: ("x" * 100_000,))], True),
    ("autocommit write", [INSERT], False),
    ("one-row read", [READ], False),
    ("100,000-row read", [("SELECT * FROM stock", tuple)], False),
]


def blocking(url, statements, atomic, callers=1):
    def ours(tx):
        return [tx.fetch_all(sql, params()) for sql, params in statements]

    def theirs(connection):
        for sql, params in statements:
            connection.execute(sql, params()).fetchall()
        if atomic:
            connection.commit()

    def pooled():
        with pool.connection() as connection:
            theirs(connection)

    options = {"kwargs": {"autocommit": not atomic}, "check": ConnectionPool.check_connection, "min_size": 10}
    with (
        Database(url) as db,
        psycopg.connect(url, autocommit=not atomic) as bare,
        ConnectionPool(url, **options) as pool,
        ThreadPoolExecutor(callers) as threads,
    ):
        call = (lambda: db.run(ours)) if atomic else (lambda: ours(db))
        if callers > 1:
            calls = {"ours": call, "checked pool": pooled}
            work = {
                name: lambda n, each=each: list(threads.map(lambda _: each(), range(n)))
                for name, each in calls.items()
            }
            return race(work, seconds=0.5)
        return race(
            {"ours": repeat(call), "bare": repeat(lambda: theirs(bare)), "checked pool": repeat(pooled)}
        )


def with_asyncio(url, statements, atomic):
    async def ours(tx):
        return [await tx.fetch_all(sql, params()) for sql, params in statements]

    async def theirs(connection):
        for sql, params in statements:
            await (await connection.execute(sql, params())).fetchall()
        if atomic:
            await connection.commit()

    async def pooled():
        async with pool.connection() as connection:
            await theirs(connection)

    with asyncio.Runner() as runner:
        db = AsyncDatabase(url)
        bare = runner.run(psycopg.AsyncConnection.connect(url, autocommit=not atomic))
        check = AsyncConnectionPool.check_connection
        pool = AsyncConnectionPool(url, kwargs={"autocommit": not atomic}, check=check, open=False)
        runner.run(pool.open())
        calls = {
            "ours": (lambda: db.run(ours)) if atomic else (lambda: ours(db)),
            "bare": lambda: theirs(bare),
            "checked pool": pooled,
        }
        rates = race({name: repeat_async(runner, call) for name, call in calls.items()})
        for each in (db, bare, pool):
            runner.run(each.close())
        return rates


def main():
    interfaces = {
        "blocking": blocking,
        "asyncio": with_asyncio,
        "32 threads": lambda *args: blocking(*args, 32),
    }
    with Cluster(standbys=0, settings=SETTINGS) as cluster, distant(cluster, 0.001) as far:
        cluster.primary.query(TABLES)
        for place, url in (("loopback", cluster.url), ("1 ms", far)):
            for interface, run in interfaces.items():
                for name, statements, atomic in WORK[: 1 if interface == "32 threads" else None]:
                    title = f"{place}, {interface}, {name}"
                    if all(word in title for word in sys.argv[1:]):
                        report(title, run(url, statements, atomic))


if __name__ == "__main__":
    main()
