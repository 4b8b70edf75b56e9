import pickle
import random
import subprocess
import sys
import threading

import psycopg
import pytest
from support import BRIEF, INSERT, backends, in_thread, items, of_type

from ridethrough import (
    NO_RETRY,
    CommitResolved,
    CommitUnknown,
    RetryExhausted,
    Retrying,
    RetryPolicy,
    UsageError,
)
from ridethrough.lab import wait_until


@pytest.mark.parametrize("earlier", [0, 7])
def test_a_lost_reply_to_commit_returns_the_real_id(db, direct, relay, events, earlier):
    hooks = []

    def place(tx):
        tx.on_commit(lambda: hooks.append(tx.attempt))
        return tx.fetch_value(INSERT, ("tea",))

    for _ in range(earlier):
        db.execute(INSERT, ("earlier",))
    fault = relay.drop_reply_to("COMMIT")
    order = db.run(place, policy=NO_RETRY)
    assert fault.times_fired == 1
    assert direct.query("SELECT id FROM orders WHERE item = 'tea'") == [(order,)]
    assert hooks == [1]
    assert [(type(event), event.committed) for event in events] == [(CommitResolved, True)]


@pytest.mark.parametrize("statement", ["INSERT", "COMMIT"])
def test_a_lost_request_is_run_again(db, direct, relay, statement):
    fault = relay.drop_request(statement, times=2)
    order = db.fetch_value(INSERT, ("tea",))
    assert fault.times_fired == 2
    assert direct.query("SELECT id FROM orders") == [(order,)]


def test_a_commit_that_arrives_after_the_verdict_is_barred(open_db, url, direct, relay, monkeypatch):
    from ridethrough.engine.ledger import Ledger

    monkeypatch.setattr(Ledger, "orphan", lambda self, slot, server: setattr(slot, "reusable", False))
    db = open_db(url)  # with eviction off, the seal alone must stop it
    fault = relay.hold_request("COMMIT", disconnect=True)
    order = db.fetch_value(INSERT, ("tea",))
    assert fault.times_fired == 1 and backends(direct, "state = 'idle in transaction'")
    fault.release()
    wait_until(lambda: not backends(direct, "state <> 'idle'"))
    assert direct.query("SELECT id FROM orders") == [(order,)]


def test_an_orphans_locks_do_not_block_the_rerun(open_db, url, direct, relay):
    def body(tx):
        tx.execute("UPDATE accounts SET balance = balance + 1")
        tx.execute("SELECT 'second'")

    fault = relay.hold_request("SELECT 'second'", disconnect=True)
    open_db(url, pool_size=1).run(body)
    assert fault.times_fired == 1
    assert direct.value("SELECT sum(balance) FROM accounts") == 202


def test_faults_while_settling_are_ridden_through_too(db, direct, relay):
    faults = [
        relay.drop_reply_to("COMMIT"),
        relay.drop_reply_to("SELECT ridethrough.seal", times=2),
        relay.drop_request("SELECT count(pg_terminate_backend"),
    ]
    db.execute(INSERT, ("tea",))
    assert [fault.times_fired for fault in faults] == [1, 2, 1]
    assert items(direct) == ["tea"]


def test_a_reply_that_never_comes_on_a_healthy_server_is_settled(open_db, url, direct, relay, events):
    db = open_db(url, pool_size=1)
    fault = relay.hold_reply_to("COMMIT")
    assert db.fetch_value(INSERT, ("tea",)) == 1
    fault.release()
    assert db.fetch_value("SELECT item FROM orders WHERE id = 1") == "tea"
    assert (fault.times_fired, items(direct), len(of_type(events, CommitResolved))) == (1, ["tea"], 1)


def test_a_deferred_constraint_is_a_plain_error(db, direct, events):
    direct.query("ALTER TABLE orders ADD UNIQUE (item) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.execute("INSERT INTO orders (item) VALUES ('tea'), ('tea')")
    db.execute(INSERT, ("tea",))
    assert (items(direct), events) == (["tea"], [])


@pytest.mark.parametrize("committed", [True, False])
def test_an_unknown_commit_is_resolved_later_by_another_process(db, direct, relay, committed):
    hooks = []

    def body(tx):
        tx.execute(INSERT, ("tea",))
        tx.on_commit(lambda: hooks.append("ran"))

    fault = (relay.drop_reply_to if committed else relay.drop_request)("COMMIT")
    outage = relay.drop_request("SELECT ridethrough.seal", times=float("inf"))
    with pytest.raises(CommitUnknown) as raised:
        db.run(body, policy=BRIEF.handle(Exception))
    assert fault.times_fired == 1 and outage.times_fired
    outage.release()
    token = pickle.loads(pickle.dumps(raised.value)).token
    assert db.resolve(token) is committed
    db.close()
    program = "import ridethrough, sys; print(ridethrough.Database(sys.argv[1]).resolve(sys.argv[2]))"
    answer = subprocess.check_output([sys.executable, "-c", program, direct.url, token], text=True)
    assert (answer.strip(), items(direct), hooks) == (str(committed), ["tea"] * committed, [])


def test_a_token_is_unknown_to_another_database_or_after_a_purge(open_db, db, server, direct, relay):
    relay.drop_reply_to("COMMIT")
    outage = relay.drop_request("SELECT ridethrough.seal", times=float("inf"))
    with pytest.raises(CommitUnknown) as raised:
        db.execute(INSERT, ("tea",), policy=BRIEF)
    outage.release()
    assert direct.value("SELECT ridethrough.purge('0')") == 1
    for asked in (db, open_db(server.url)):
        with pytest.raises(CommitUnknown, match="no record"):
            asked.resolve(raised.value.token)
    with pytest.raises(UsageError, match="not a token"):
        db.resolve(raised.value.token[:20])


def test_without_a_ledger_a_lost_reply_is_unknown_unless_idempotent(open_db, url, direct, relay):
    db = open_db(url, ledger=False)
    fault = relay.drop_reply_to("COMMIT", times=3)
    with pytest.raises(CommitUnknown):
        db.execute(INSERT, ("tea",))
    with pytest.raises(CommitUnknown):  # not RetryExhausted, which would say that nothing was committed
        db.execute("UPDATE accounts SET balance = 4", idempotent=True, policy=NO_RETRY)
    assert db.execute("UPDATE accounts SET balance = 5", idempotent=True).rowcount == 2
    assert (fault.times_fired, items(direct)) == (3, ["tea"])
    assert direct.value("SELECT to_regnamespace('ridethrough')") is None


@pytest.mark.parametrize("how", ["terminated", "timed out", "reset on use"])
def test_a_dead_idle_connection_costs_no_retry(db, direct, relay, events, how):
    db.execute(INSERT, ("first",))
    if how == "terminated":
        assert direct.value(
            "SELECT bool_or(pg_terminate_backend(pid, 5000)) FROM unnest(%s::int[]) pid", (backends(direct),)
        )
    elif how == "timed out":
        db.run(lambda tx: tx.connection.execute("SET idle_session_timeout = '20ms'") and None)
        wait_until(lambda: not backends(direct))
    else:
        relay.drop_request("INSERT")
    connections = relay.connections
    db.execute(INSERT, ("second",), policy=NO_RETRY)
    assert relay.connections > connections
    assert (items(direct), events) == (["first", "second"], [])


def test_a_statement_that_always_kills_its_connection_gives_up(db, events):
    with pytest.raises(RetryExhausted) as raised:
        db.execute("SELECT pg_terminate_backend(pg_backend_pid())")
    assert (raised.value.attempts, raised.value.last_error.sqlstate) == (6, "57P01")


def test_a_thousand_serializable_transfers_through_faults(open_db, url, direct, relay, events):
    direct.query("INSERT INTO accounts SELECT n, 100 FROM generate_series(3, 12) n")
    db = open_db(url, policy=RetryPolicy(base_delay=0.002, max_delay=0.05, timeout=120))
    rng = random.Random(2)
    pairs = [rng.sample(range(1, 13), 2) for _ in range(1000)]
    go, faults, kills = threading.Event(), [], []

    def transfer(tx, number, source, target):
        if tx.attempt == 1 and number % 20 == 0:
            faults.append(rng.choice([relay.drop_reply_to, relay.drop_request])("COMMIT"))
        tx.execute("UPDATE accounts SET balance = balance - 1 WHERE id = %s", (source,))
        if tx.attempt == 1 and number % 25 == 1:
            kills.extend(direct.query("SELECT pg_terminate_backend(%s)", (rng.choice(backends(direct)),)))
        tx.execute("UPDATE accounts SET balance = balance + 1 WHERE id = %s", (target,))
        tx.execute(INSERT, (str(number),))

    def call(number):
        go.wait()
        db.run(transfer, number, *pairs[number], isolation="serializable")

    calls = [in_thread(call, number) for number in range(1000)]
    go.set()
    errors = [call.exception() for call in calls]

    returned = [number for number, error in enumerate(errors) if error is None]
    assert all(error is None or isinstance(error, RetryExhausted) for error in errors)
    assert sorted(map(int, items(direct))) == returned and len(returned) > 700
    expected = dict.fromkeys(range(1, 13), 100)
    for source, target in (pairs[number] for number in returned):
        expected[source] -= 1
        expected[target] += 1
    assert dict(direct.query("SELECT * FROM accounts")) == expected
    assert {"40001", "40P01"} <= {event.error.sqlstate for event in of_type(events, Retrying)}
    assert {event.committed for event in of_type(events, CommitResolved)} == {True, False}
    assert (True,) in kills and sum(fault.times_fired for fault in faults) > 20
