"""tx.queue, on every database that has a server."""

import asyncio
import contextlib
import itertools

import psycopg
import pymysql
import pytest
from support import items, round_trips

import ridethrough

pytestmark = pytest.mark.parametrize("system_name", ["postgresql", "mariadb", "mysql"])

INSERT = "INSERT INTO orders (item) VALUES (%s)"
DUPLICATE = "INSERT INTO accounts VALUES (1, 0)"
REFUSED = (psycopg.IntegrityError, pymysql.IntegrityError)


def five(tx):
    row = [None]
    for row[0] in "abcde":
        tx.queue(INSERT, row)


def test_five_writes_take_one_round_trip_and_survive_its_loss(db, direct, relay):
    assert round_trips(relay, lambda: db.run(five)) == 1
    for arm in (relay.drop_reply_to, relay.drop_request):
        fault = arm("COMMIT")
        db.run(five)
        assert fault.times_fired == 1
    assert items(direct) == list("abcde" * 10)


def test_they_run_in_order_before_the_next_statement(db, direct):
    def body(tx):
        for number in range(3000):
            tx.queue(INSERT + " -- why", (f"{number};\n" + "x" * 2000,))
        return tx.fetch_value("SELECT count(*) FROM orders")

    assert db.run(body) == 3000
    assert [int(item.partition(";")[0]) for item in items(direct)] == list(range(3000))


def test_what_one_leaves_open_does_not_swallow_the_next(db, direct):
    def body(tx, left_open, closing, then):
        tx.queue(f"INSERT INTO orders (item) VALUES {left_open}")
        getattr(tx, then)(f"INSERT INTO orders (item) VALUES {closing}")

    comments = [(f"('a') {opening}", "('b') /* fine */") for opening in ("/* oops", "/*/", "/*!999999 oops")]
    for pair, then in itertools.product([*comments, ('("a', '(")')], ["queue", "execute"]):
        with pytest.raises((psycopg.ProgrammingError, pymysql.ProgrammingError)):
            db.run(body, *pair, then)
    assert items(direct) == []


@pytest.mark.parametrize("then", ["nothing", "a statement", "a savepoint"])
def test_an_error_fails_the_attempt_even_if_it_is_caught(db, direct, events, then):
    def body(tx):
        tx.queue(INSERT, ("no",))
        tx.queue(DUPLICATE)
        with (
            contextlib.suppress(*REFUSED),
            tx.savepoint() if "savepoint" in then else contextlib.nullcontext(),
        ):
            if then != "nothing":
                tx.execute(INSERT, ("nor this",))

    with pytest.raises(REFUSED):
        db.run(body)
    with pytest.raises((psycopg.ProgrammingError, pymysql.ProgrammingError)):
        db.run(lambda tx: tx.queue("DELETE FROM missing"))
    assert (items(direct), events) == ([], [])


def test_a_savepoint_answers_for_what_was_queued_in_it(db, direct):
    def body(tx):
        tx.queue(INSERT, ("kept",))
        with pytest.raises(REFUSED), tx.savepoint():
            tx.queue(INSERT, ("undone",))
            tx.queue(DUPLICATE)
        tx.queue(INSERT, ("also kept",))
        with pytest.raises(KeyError), tx.savepoint():
            tx.queue(INSERT, ("never sent",))
            raise KeyError

    db.run(body)
    assert items(direct) == ["kept", "also kept"]


def test_parameters_are_taken_as_they_are_at_the_call(url, direct):
    def body(tx):
        buffer = bytearray(b"ab")
        tx.queue("INSERT INTO orders (item) VALUES (length(%s))", (buffer,))
        buffer += b"cd"

    with ridethrough.Database(url) as db:
        db.run(body)
    assert items(direct) == ["2"]


def test_a_task_cannot_queue_once_the_function_has_returned(url, direct, relay):
    async def straggle(tx):
        await asyncio.to_thread(fault.wait)
        try:
            await tx.queue(INSERT, ("late",))
        finally:
            fault.release()

    async def body(tx):
        tx.queue(INSERT, ("tea",))
        return [asyncio.create_task(straggle(tx))]

    async def main():
        async with ridethrough.AsyncDatabase(url) as db:
            with pytest.raises(ridethrough.UsageError, match="being committed"):
                await (await db.run(body))[0]

    fault = relay.hold_reply_to("COMMIT")
    asyncio.run(main())
    assert items(direct) == ["tea"]
