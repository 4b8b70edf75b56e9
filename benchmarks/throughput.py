"""Calls a second with no faults, beside the bare driver and a checked pool. Arguments filter the rows."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from urllib.parse import urlsplit

import aiomysql
import MySQLdb
import psycopg
import pymysql
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from support import places, race, repeat, repeat_async, report_if_wanted, some_id

from ridethrough import AsyncDatabase, Database

INSERT = ("INSERT INTO orders (item) VALUES (%s)", lambda: ("tea",))
READ = ("SELECT * FROM stock WHERE id = %s", lambda: (some_id(),))
UPDATE = ("UPDATE stock SET price = price + 1 WHERE id = %s", READ[1])
WIDE = (f"INSERT INTO wide VALUES ({', '.join(['%s'] * 60)})", lambda: [7, "seven", 7.5] * 20)


def change(rows):
    return lambda: (random.randint(-5000, 5000), random.randint(1, rows))


TPC_B = [
    ("UPDATE accounts SET balance = balance + %s WHERE id = %s", change(100_000)),
    ("SELECT balance FROM accounts WHERE id = %s", READ[1]),
    ("UPDATE tellers SET balance = balance + %s WHERE id = %s", change(10)),
    ("UPDATE branches SET balance = balance + %s WHERE id = %s", change(1)),
    ("INSERT INTO history VALUES (%s, %s, CURRENT_TIMESTAMP)", change(100_000)),
]

# A name, the statements, and how they are run.
WORK = [
    ("one-write transaction", [INSERT], "execute"),
    ("five-write checkout, queued", [INSERT, UPDATE, INSERT, INSERT, INSERT], "queue"),
    ("TPC-B", TPC_B, "execute"),
    ("60-column write", [WIDE], "execute"),
    ("100 kB write", [(INSERT[0], lambda: ("x" * 100_000,))], "execute"),
    ("autocommit write", [INSERT], "autocommit"),
    ("one-row read", [READ], "autocommit"),
    ("100,000-row read", [("SELECT * FROM stock", lambda: None)], "autocommit"),
]


def calls_of(target, statements, how):
    write = target.queue if how == "queue" else target.execute
    return ((target.fetch_all if sql[0] == "S" else write)(sql, params()) for sql, params in statements)


def bare_connect(url, driver, autocommit):
    if driver.startswith("psycopg"):
        connect = psycopg.AsyncConnection.connect if "async" in driver else psycopg.connect
        return connect(url, autocommit=autocommit)
    parts = urlsplit(url)
    module = {"pymysql": pymysql, "mysqldb": MySQLdb, "aiomysql": aiomysql}[driver]
    login = {
        "user": parts.username,
        "password": parts.password,
        "db" if module is aiomysql else "database": "lab",
    }
    return module.connect(host=parts.hostname, port=parts.port, autocommit=autocommit, **login)


def pool_options(kind, how):
    return {
        "kwargs": {"autocommit": how == "autocommit"},
        "check": kind.check_connection,
        "min_size": 10,
        "open": False,
    }


def blocking(url, driver, statements, how, callers=1):
    def ours(tx):
        return list(calls_of(tx, statements, how))

    def theirs(connection):
        cursor = connection.cursor()
        for sql, params in statements:
            cursor.execute(sql, params())
            if sql[0] == "S":
                cursor.fetchall()
        if how != "autocommit":
            connection.commit()

    def pooled():
        with pool.connection() as connection:
            theirs(connection)

    with ExitStack() as stack:
        db = stack.enter_context(Database(url.replace("://", f"+{driver}://")))
        calls = {"ours": partial(ours, db) if how == "autocommit" else db.transactional(ours)}
        if callers == 1:
            calls["bare"] = partial(
                theirs, stack.enter_context(closing(bare_connect(url, driver, how == "autocommit")))
            )
        if driver == "psycopg":
            pool = stack.enter_context(ConnectionPool(url, **pool_options(ConnectionPool, how)))
            calls["checked pool"] = pooled
        if callers == 1:
            return race({name: repeat(call) for name, call in calls.items()})
        threads = stack.enter_context(ThreadPoolExecutor(callers))

        def together(call):
            return lambda times: list(threads.map(repeat(call), [max(1, times // callers)] * callers))

        return race({name: together(call) for name, call in calls.items()}, seconds=0.5, warm_ups=128)


def with_asyncio(url, driver, statements, how, callers=1):
    async def ours(tx):
        return [await call for call in calls_of(tx, statements, how)]

    async def theirs(connection):
        async with connection.cursor() as cursor:
            for sql, params in statements:
                await cursor.execute(sql, params())
                if sql[0] == "S":
                    await cursor.fetchall()
        if how != "autocommit":
            await connection.commit()

    async def pooled():
        async with pool.connection() as connection:
            await theirs(connection)

    async def connect():
        return await bare_connect(url, driver, how == "autocommit")

    async def close_all():
        for each in opened:
            await (each.ensure_closed if hasattr(each, "ensure_closed") else each.close)()

    with asyncio.Runner() as runner:
        opened = [db := AsyncDatabase(url)]
        calls = {"ours": partial(ours, db) if how == "autocommit" else db.transactional(ours)}
        if callers == 1:
            opened.append(runner.run(connect()))
            calls["bare"] = partial(theirs, opened[-1])
        if driver == "psycopg async":
            opened.append(pool := AsyncConnectionPool(url, **pool_options(AsyncConnectionPool, how)))
            runner.run(pool.open())
            calls["checked pool"] = pooled
        many = {"seconds": 0.5, "warm_ups": 128} if callers > 1 else {}
        rates = race({name: repeat_async(runner, call, callers) for name, call in calls.items()}, **many)
        runner.run(close_all())
        return rates


DRIVERS = {
    "PostgreSQL": {"psycopg": blocking, "psycopg async": with_asyncio},
    "MySQL": {"pymysql": blocking, "mysqldb": blocking, "aiomysql": with_asyncio},
}

if __name__ == "__main__":
    for system, place, url in places():
        for driver, run in DRIVERS[system].items():
            for name, statements, how in WORK:
                report_if_wanted(f"{place}, {driver}, {name}", partial(run, url, driver, statements, how))
            if system == "PostgreSQL":
                for name, statements, how in (WORK[0], WORK[-2]):
                    title = f"{place}, {driver}, {name}, 32 callers"
                    report_if_wanted(title, partial(run, url, driver, statements, how, 32))
