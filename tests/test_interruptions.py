"""Deadlines, cancellation, Ctrl-C, fork and close."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
from support import INSERT, QUICK, backends, in_thread, items

from ridethrough import (
    AsyncDatabase,
    CommitUnknown,
    Database,
    DeadlineExceeded,
    RetryExhausted,
    RetryPolicy,
    UsageError,
    deadline,
)
from ridethrough.lab import wait_until
from ridethrough.runtime import tasks, threads

ENDLESS = RetryPolicy(timeout=10_000)
"""With this, only what is under test can end a call before the test's own time limit does."""


def test_a_deadline_ends_a_statement_on_the_server_too(db, direct):
    db.fetch_value("SELECT 1")
    with deadline(1.5), pytest.raises(DeadlineExceeded):
        db.run(lambda tx: (tx.execute(INSERT, ("no",)), tx.execute("SELECT pg_sleep(1000)")))
    wait_until(lambda: not backends(direct, "state <> 'idle'"))
    with deadline(0), pytest.raises(DeadlineExceeded):
        db.execute(INSERT, ("no",))
    assert items(direct) == []


@pytest.mark.parametrize("moment", ["connecting", "statement", "driver's statement", "rollback", "commit"])
def test_a_deadline_holds_on_a_silent_network(open_db, url, direct, relay, moment):
    def body(tx):
        tx.execute(INSERT, ("tea",))
        relay.silence()
        if moment == "statement":
            tx.execute("SELECT 1")
        elif moment == "driver's statement":
            tx.connection.execute("SELECT 1")
        elif moment == "rollback":
            raise KeyError

    db = open_db(url + "?connect_timeout=0", policy=ENDLESS)
    relay.silence() if moment == "connecting" else db.fetch_value("SELECT 1")
    expected = {"rollback": KeyError, "commit": CommitUnknown}.get(moment, DeadlineExceeded)
    with deadline(1.5), pytest.raises(expected) as raised:
        db.run(body)
    db.close()
    relay.resume()
    if moment == "commit":
        committed = open_db(url).resolve(raised.value.token)
        assert items(direct) == ["tea"] * committed
    else:
        assert items(direct) == []


def test_a_full_pool_says_so(open_db, url):
    db = open_db(url, pool_size=1)
    with db.session(), db.independent():
        with pytest.raises(RetryExhausted, match="pool_size"):
            db.execute("SELECT 1", policy=RetryPolicy(timeout=0.1))
        with deadline(0.1), pytest.raises(DeadlineExceeded):
            db.execute("SELECT 1")


def test_closing_while_callers_wait(open_db, url, direct, relay):
    db = open_db(url, policy=ENDLESS)
    fault = relay.drop_reply_to("COMMIT")
    relay.drop_request("SELECT ridethrough.seal", times=float("inf"))
    in_doubt = in_thread(db.execute, INSERT, ("tea",))
    fault.wait()
    relay.target = 1
    relay.disconnect()
    waiting = [in_thread(db.execute, INSERT, ("no",)) for _ in range(5)]
    wait_until(lambda: db.stats()["waiting"] == 6)
    db.close()
    assert [type(call.exception()) for call in waiting] == [UsageError] * 5
    assert isinstance(in_doubt.exception(), CommitUnknown)
    assert items(direct) == ["tea"]


class Tripwire:
    """Calls `spring` at the caller's nth wait."""

    def __init__(self, monkeypatch, waits, spring):
        self.countdown = 0
        caller = threading.current_thread()
        for owner, name in waits:

            async def wait(*args, real=getattr(owner, name)):  # noqa: B008
                if threading.current_thread() is caller and self.countdown:
                    self.countdown -= 1
                    if not self.countdown:
                        await spring()
                return await real(*args)

            monkeypatch.setattr(owner, name, wait)


def check_interrupted(direct, outcomes):
    with Database(direct.url) as db:
        committed = [name for name, token in outcomes if token is True or (token and db.resolve(token))]
    assert items(direct) == committed
    assert len(outcomes) > 8 and any(isinstance(token, str) for _, token in outcomes)
    wait_until(lambda: not backends(direct))


def test_cancellation_at_every_await(url, direct, relay, monkeypatch):
    async def cancel():
        asyncio.current_task().cancel()

    async def body(tx, name):
        async with tx.savepoint():
            await tx.execute(INSERT, (name,))
        await tx.connection.execute("SELECT fail('40001') WHERE %s", (tx.attempt == 1,))

    async def main():
        for n in itertools.count(1):
            fault = relay.drop_reply_to("COMMIT")
            async with AsyncDatabase(url, policy=QUICK, pool_size=1) as db:
                tripwire.countdown = n
                try:
                    await db.run(body, str(n))
                    tripwire.countdown = 0
                    outcomes.append((str(n), True))
                    return
                except asyncio.CancelledError as cancelled:
                    asyncio.current_task().uncancel()
                    outcomes.append((str(n), getattr(cancelled, "token", None)))
                fault.release()
                assert await db.fetch_value(
                    "SELECT pg_current_xact_id_if_assigned() IS NULL"
                )  # a clean connection
            assert len(asyncio.all_tasks()) == 1

    outcomes = []
    tripwire = Tripwire(monkeypatch, [(tasks.Tasks, "ready"), (tasks._Signal, "wait")], cancel)
    asyncio.run(main())
    check_interrupted(direct, outcomes)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
def test_an_interruption_at_every_blocking_point(url, direct, relay, monkeypatch, interruption):
    """TimeoutError stands for what a signal handler raises, such as a task queue's time limit."""

    async def interrupt():
        raise interruption

    def body(tx, name):
        with tx.savepoint():
            tx.execute(INSERT, (name,))
        tx.connection.execute("SELECT fail('40001') WHERE %s", (tx.attempt == 1,))

    outcomes = []
    tripwire = Tripwire(monkeypatch, [(threads.Threads, "ready"), (threads._Signal, "wait")], interrupt)
    for n in itertools.count(1):
        fault = relay.drop_reply_to("COMMIT")
        with Database(url, policy=QUICK, pool_size=1) as db:
            tripwire.countdown = n
            try:
                db.run(body, str(n))
                outcomes.append((str(n), True))
                assert tripwire.countdown, "the interruption was swallowed"
                tripwire.countdown = 0
                break
            except (interruption, CommitUnknown) as error:
                outcomes.append((str(n), getattr(error, "token", None)))
            fault.release()
            assert db.fetch_value("SELECT 1") == 1
    check_interrupted(direct, outcomes)


def test_a_real_ctrl_c_during_commit_prints_the_token(url, direct, relay):
    fault = relay.hold_reply_to("COMMIT")
    program = f"""import ridethrough, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
ridethrough.Database({url!r}).execute({INSERT!r}, ('tea',))"""
    child = subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True)
    fault.wait()
    child.send_signal(signal.SIGINT)
    token = child.communicate()[1].split("db.resolve('")[1].split("'")[0]
    with Database(direct.url) as db:
        assert db.resolve(token) is True


def test_a_body_that_swallows_a_cancelled_statement_does_not_commit(url, direct):
    async def body(tx):
        await tx.execute(INSERT, ("no",))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(tx.execute("SELECT pg_sleep(1000)"), 0.05)

    async def main():
        async with AsyncDatabase(url) as db:
            await db.run(body)

    with pytest.raises(UsageError, match="cancelled"):
        asyncio.run(main())
    assert items(direct) == []


def run_program(program, url):
    prelude = f"import os, sys, threading, time, ridethrough\nINSERT = {INSERT!r}\n"
    subprocess.run([sys.executable, "-c", prelude + program, url], check=True, env=os.environ)


def test_forked_children_leave_the_parents_sockets_and_slots_alone(direct):
    run_program(
        """
events = []
db = ridethrough.Database(sys.argv[1], on_event=events.append)
db.execute(INSERT, ("parent",))
backend = db.fetch_value("SELECT pg_backend_pid()")
for n in range(4):
    if not os.fork():
        for _ in range(20):
            db.execute(INSERT, ("child",))
        db.close()
        sys.exit(len(events))

def body(tx):
    tx.execute(INSERT, ("parent",))
    if not os.fork():
        sys.exit()  # unwinds through the parent's open transaction
    if not os.fork():
        return  # as if to commit it
    assert [os.wait()[1] for _ in range(6)] == [0] * 6
    return tx.attempt, tx.fetch_value("SELECT pg_backend_pid()")

parent = os.getpid()
try:
    assert db.run(body) == (1, backend) and not events
except ridethrough.UsageError:
    assert os.getpid() != parent
""",
        direct.url,
    )
    assert sorted(items(direct)) == ["child"] * 80 + ["parent"] * 2


def test_nothing_is_left_after_close(direct, relay, server, database):
    relay.silence()
    run_program(
        """
import gc, psycopg
def census():
    return threading.active_count(), len(os.listdir("/dev/fd"))
before = census()
for _ in range(3):
    with ridethrough.Database(sys.argv[1]) as db:
        db.execute(INSERT, ("tea",))
        try:
            db.execute("SELECT pg_terminate_backend(pg_backend_pid())", policy=ridethrough.NO_RETRY)
        except ridethrough.RetryExhausted:
            db.fetch_value("SELECT 1")
while census() != before:
    time.sleep(0.01)
""",
        server.url_via(relay, server.primary, database=database),
    )
    wait_until(lambda: not backends(direct))
    assert direct.value("SELECT count(*) FROM ridethrough.slot") == 0
