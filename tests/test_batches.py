import asyncio
import subprocess
import sys

import pytest
from apps import APPS, SQLALCHEMY
from hypothesis import given
from hypothesis import strategies as st
from support import in_thread, items

from ridethrough import AsyncDatabase, Database, KeyReused, UsageError, split_batch
from ridethrough.lab import wait_until

everywhere = pytest.mark.parametrize("front_end", APPS)
NUMBERS = [str(n) for n in range(50)]


def save(tx, chunk):
    tx.sql("INSERT INTO orders (item) VALUES " + ", ".join(f"('{item}')" for item in chunk))
    chunk.clear()  # what the function does to its list must not matter


@given(st.lists(st.integers()), st.integers(1, 9))
def test_split_batch(values, size):
    chunks = split_batch(iter(values), size)
    assert [value for chunk in chunks for value in chunk] == values
    assert all(len(chunk) == size for chunk in chunks[:-1]) and all(
        0 < len(chunk) <= size for chunk in chunks
    )


def test_a_size_below_one_is_refused():
    with pytest.raises(ValueError, match="chunk_size"):
        split_batch([], 0)


@everywhere
@pytest.mark.parametrize("key", [None, "k"])
def test_each_chunk_once_and_in_order(app, direct, relay, key):
    progress, faults = [], [relay.drop_reply_to("COMMIT", times=2), relay.drop_request("COMMIT", times=2)]
    assert app.run_batch(save, iter(NUMBERS), 20, key, progress.append) == 50
    assert [fault.times_fired for fault in faults] == [2, 2]
    assert (items(direct), progress) == (NUMBERS, [20, 40, 50])


@everywhere
def test_a_failed_batch_says_how_far_it_got_and_resumes(app, direct):
    def fragile(tx, chunk):
        if "25" in chunk and not mended:
            tx.sql("SELECT fail('23505')")
        save(tx, chunk)

    mended = False
    with pytest.raises(app.error) as raised:
        app.run_batch(fragile, NUMBERS, 10, "k")
    assert (raised.value.items_saved, raised.value.failed_items) == (20, range(20, 30))
    assert "first 20 items are saved. The chunk of items 20 to 29 failed" in raised.value.__notes__[-1]

    mended = True
    for changed in (["other", *NUMBERS[1:]], NUMBERS[:20], NUMBERS[:5], []):
        with pytest.raises(KeyReused):
            app.run_batch(fragile, changed, 7, "k")
    assert app.run_batch(fragile, iter(NUMBERS), 7, "k") == app.run_batch(fragile, NUMBERS, 100, "k") == 50
    with pytest.raises(KeyReused):
        app.run_batch(fragile, [*NUMBERS, "more"], 10, "k")
    assert items(direct) == NUMBERS


@everywhere
def test_a_chunk_that_times_out_is_halved_and_grows_back(app, direct):
    def slow(tx, chunk):
        sizes.append(len(chunk))
        if "3" in chunk and len(chunk) > 2:
            tx.sql("SET LOCAL statement_timeout = '20ms'")
            tx.sql("SELECT pg_sleep(60)")
        save(tx, chunk)

    sizes, many = [], [str(n) for n in range(200)]
    app.run_batch(slow, many, 8, "k")
    assert items(direct) == many and sizes[:3] == [8, 4, 2] and 8 in sizes[3:]
    with pytest.raises(app.error, match="provoked"):
        app.run_batch(lambda tx, chunk: sizes.append(len(chunk)) or tx.sql("SELECT fail('54000')"), many, 4)
    assert sizes[-3:] == [4, 2, 1]


@everywhere
def test_two_runners_on_one_key_do_not_double_up(app, direct):
    many = [str(n) for n in range(300)]
    assert [
        call.result() for call in [in_thread(app.run_batch, save, many, size, "k") for size in (3, 5, 7)]
    ] == [300] * 3
    assert items(direct) == many


def test_input_is_read_lazily_and_may_be_async(url, direct):
    read = []

    async def numbers():
        for number in NUMBERS:
            read.append(number)
            yield number

    async def insert(tx, chunk):
        assert len(read) <= int(chunk[-1]) + 2
        await tx.insert_many("orders", ["item"], zip(chunk))

    async def main():
        async with AsyncDatabase(url) as db:
            return await db.run_batch(insert, numbers(), 10, key="k")

    assert (asyncio.run(main()), items(direct)) == (50, NUMBERS)


def test_a_batch_inside_a_transaction_is_refused(url):
    with Database(url) as db, pytest.raises(UsageError, match="split_batch"):
        db.run(lambda tx: db.run_batch(print, [1]))


def test_a_million_rows_through_lost_replies_a_failover_and_kill_9(cluster):
    program = """
import logging, sys, ridethrough
logging.disable()
def insert(tx, chunk):
    tx.insert_many("numbers", ["n", "name"], chunk)
rows = ((n, f"name {n}") for n in range(1_000_000))
db = ridethrough.Database(sys.argv[1])
db.run_batch(insert, rows, int(sys.argv[2]), "import", lambda done: print(done, flush=True))
"""
    cluster.primary.query("CREATE TABLE numbers (n int, name text)")
    relays = [cluster.relay(node) for node in cluster.nodes]
    faults = [relay.drop_reply_to("COMMIT", times=5) for relay in relays]

    def start(size):
        return subprocess.Popen(
            [sys.executable, "-c", program, cluster.url_via(*relays), size], stdout=subprocess.PIPE
        )

    def reach(count):
        assert next(done for done in map(int, importer.stdout) if done >= count) < 1_000_000

    importer = start("1000")
    reach(100_000)
    cluster.fail_over()
    wait_until(lambda: faults[1].times_fired == 5)
    importer.kill()
    importer.communicate()
    assert cluster.primary.value("SELECT count(*) FROM numbers") < 1_000_000
    importer = start("3333")
    assert importer.communicate()[0].split()[-1] == b"1000000"
    assert [fault.times_fired for fault in faults] == [5, 5]
    assert cluster.primary.query("SELECT count(*), count(DISTINCT n) FROM numbers") == [
        (1_000_000, 1_000_000)
    ]


@pytest.mark.parametrize("front_end", SQLALCHEMY)
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_a_function_that_ends_its_chunks_transaction_is_refused(app, direct, key, end):
    def body(tx, chunk):
        save(tx, chunk[:1])
        getattr(tx.savepoint.__self__, end)()
        save(tx, chunk[1:])

    with pytest.raises(UsageError, match="batch"):
        app.run_batch(body, NUMBERS, 10, key)
    assert items(direct) == []


@pytest.mark.parametrize("front_end", ["django-persistent"])
def test_a_chunk_that_django_rolls_back_is_not_counted(app, direct):
    with pytest.raises(UsageError) as raised:
        app.run_batch(lambda tx, chunk: (save(tx, chunk), app.connection.set_rollback(True)), NUMBERS, 10)
    assert (raised.value.items_saved, items(direct)) == (0, [])
