"""Bulk writes, keys and batches beside their peers. Arguments filter the rows."""

import asyncio
import datetime
import itertools
import subprocess
import sys
from decimal import Decimal

import psycopg
from support import SETTINGS, is_wanted, places, race, repeat, report

from ridethrough import AsyncDatabase, Database
from ridethrough.lab import Cluster
from ridethrough.lab.mysql.node import connect

TABLE = "CREATE TABLE sales (id bigint PRIMARY KEY, name text, price numeric, sold timestamptz)"
COLUMNS = ["id", "name", "price", "sold"]
INSERT = "INSERT INTO sales VALUES (%s, %s, %s, %s)"
UPSERT = f"{INSERT} ON CONFLICT (id) DO UPDATE SET " + ", ".join(f"{n} = excluded.{n}" for n in COLUMNS[1:])
IMPORT = """
import sys, time, ridethrough
db, count, began = ridethrough.Database(sys.argv[1]), int(sys.argv[2]), time.perf_counter()
db.execute("TRUNCATE sales")
rows = ((n, f"name {n}") for n in range(count))
db.run_batch(lambda tx, chunk: tx.insert_many("sales", ["id", "name"], chunk), rows, key=str(count))
peak = next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)
print(f"a batch of {count:,} rows: {time.perf_counter() - began:.1f} s, at most {int(peak) / 1000:.0f} MB")
"""


def bulk(url, count, work, is_async):
    upserts = "upsert" in work
    now = datetime.datetime.now(datetime.UTC)
    rows = [(n, f"name {n}", Decimal(n) / 100, now) for n in range(count)]

    def emptied(call):
        return lambda: (
            "existing" in work or bare.execute("TRUNCATE sales"),
            bare.commit(),
            call(),
            bare.commit(),
        )

    def copy():
        with bare.cursor().copy("COPY sales FROM STDIN") as writer:
            for row in rows:
                writer.write_row(row)

    def ours():
        result = (
            db.upsert_many("sales", COLUMNS, rows, ["id"])
            if upserts
            else db.insert_many("sales", COLUMNS, rows)
        )
        return runner.run(result) if is_async else result

    with psycopg.connect(url) as bare, asyncio.Runner() as runner:
        db = (AsyncDatabase if is_async else Database)(url)
        calls = {
            "ours": ours,
            "executemany": lambda: bare.cursor().executemany(UPSERT if upserts else INSERT, rows),
        }
        calls |= {} if upserts else {"COPY": copy}
        rates = race({name: repeat(emptied(call)) for name, call in calls.items()}, rounds=5, warm_ups=1)
        runner.run(db.close()) if is_async else db.close()
        return rates


def bulk_on_mysql(url, count, is_async):
    rows = [(f"name {n}",) for n in range(count)]

    def theirs():
        bare.cursor().executemany("INSERT INTO orders (item) VALUES (%s)", rows)
        bare.commit()

    def ours():
        result = db.insert_many("orders", ["item"], rows)
        return runner.run(result) if is_async else result

    with connect(url, autocommit=False) as bare, asyncio.Runner() as runner:
        db = (AsyncDatabase if is_async else Database)(url)
        rates = race({"ours": repeat(ours), "executemany": repeat(theirs)}, rounds=5, warm_ups=1)
        runner.run(db.close()) if is_async else db.close()
        return rates


def keys(cluster):
    numbers = itertools.count(-1, -1)

    def sell(tx, number):
        return tx.fetch_value("INSERT INTO sales (id) VALUES (%s) RETURNING id", (number,))

    cluster.primary.query("CREATE DATABASE crowded")
    with Database(cluster.url) as few, Database(cluster.url_via(cluster.primary, database="crowded")) as many:
        many.execute(TABLE)
        many.execute("""INSERT INTO ridethrough.request SELECT current_user, '', md5(n::text)::bytea, '', '',
            now() + interval '1 day' FROM generate_series(1, 1000000) n""")
        calls = {
            "ours": lambda: many.run(sell, number := next(numbers), key=f"{hash(str(number)):x}"),
            "with few keys stored": lambda: few.run(
                sell, number := next(numbers), key=f"{hash(str(number)):x}"
            ),
            "with no key": lambda: few.run(sell, next(numbers)),
        }
        return race({name: repeat(call) for name, call in calls.items()})


def main():
    for _, place, url in itertools.islice(places(["MySQL"]), 1):
        for count, is_async in itertools.product((100_000, 50), (False, True)):
            if is_wanted(
                title := f"{place}, insert_many, {count:,} rows, {'asyncio' if is_async else 'blocking'}"
            ):
                report(title, bulk_on_mysql(url, count, is_async))
    with Cluster(standbys=0, settings=SETTINGS | {"max_wal_size": "4GB"}) as cluster:
        cluster.primary.query(TABLE)
        works = ("insert_many", "upsert_many, new", "upsert_many, existing")
        for count, call, is_async in itertools.product((100_000, 50), works, (False, True)):
            if is_wanted(title := f"{call}, {count:,} rows, {'asyncio' if is_async else 'blocking'}"):
                report(title, bulk(cluster.url, count, call, is_async))
        if is_wanted(title := "a keyed call, a million keys stored"):
            report(title, keys(cluster))
        for count in (250_000, 1_000_000) if is_wanted("batch") else ():
            subprocess.run([sys.executable, "-c", IMPORT, cluster.url, str(count)], check=True)


if __name__ == "__main__":
    main()
