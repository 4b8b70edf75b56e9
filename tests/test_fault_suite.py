"""The same faults, through every front end and driver."""

import contextlib
import socket
import threading
import time

import psycopg
import pytest
from apps import APPS, DJANGO, MYSQL_APPS, MYSQL_FRAMEWORKS, SQLALCHEMY, Blocking, matrix
from sqlalchemy.exc import InvalidRequestError
from support import BRIEF, backends, in_thread, items, of_type

from ridethrough import (
    CommitResolved,
    CommitsLost,
    CommitUnknown,
    DeadlineExceeded,
    PrimaryLost,
    RetryExhausted,
    Retrying,
    deadline,
)
from ridethrough.lab import wait_until
from ridethrough.lab.relay import _Session

everywhere = matrix(APPS, MYSQL_APPS)
in_frameworks = matrix(SQLALCHEMY | DJANGO, MYSQL_FRAMEWORKS)
on_postgresql = matrix(APPS, [])


def order(app, item, level="transactional"):
    if level == "autocommit":
        return app.autocommit(app.system.insert(item))[0][0]
    return getattr(app, level)(lambda tx: tx.sql(app.system.insert(item)))[0][0]


def order_at_every_level(app):
    return {
        level: in_thread(order, app, level, level) for level in ("transactional", "transaction", "autocommit")
    }


def assert_once_each(calls, primary):
    told = sorted((call.result(), item) for item, call in calls.items())
    assert primary.query("SELECT id, item FROM orders WHERE item <> 'before' ORDER BY id") == told


@everywhere
def test_lost_replies_and_requests(app, direct, relay):
    told = []
    for level in ("transactional", "transaction", "autocommit"):
        arms = [
            (relay.drop_reply_to, "COMMIT"),
            (relay.drop_reply_to, "INSERT"),
            (relay.drop_request, "INSERT"),
        ]
        for arm, statement in arms + [(relay.drop_request, "COMMIT")] * (level != "transaction"):
            fault = arm(statement)
            told.append((order(app, level, level), level))
            assert fault.times_fired == 1
    assert direct.query("SELECT id, item FROM orders ORDER BY id") == told


@everywhere
def test_a_query_that_writes_is_written_once(app, direct, relay):
    told = []
    for _ in range(2):  # the second time, it is known to write
        for run in (app.autocommit, lambda sql: app.transaction(lambda tx: tx.sql(sql))):
            fault = relay.drop_reply_to(app.system.mark)
            with contextlib.suppress(app.error):  # where the driver sends COMMIT itself, that never went
                told += run("SELECT place('tea')")
            assert fault.times_fired == 1
    assert direct.query("SELECT id FROM orders ORDER BY id") == told and len(told) >= 2


@everywhere
def test_reads_write_nothing(app, direct):
    order(app, "before")
    for run in (app.autocommit, lambda sql: app.transactional(lambda tx: tx.sql(sql))):
        before = direct.query(app.system.ledger_state)
        assert run("SELECT count(*), max(item) FROM orders") == [(1, "before")]
        if app.system.name == "postgresql":
            assert run("SELECT pg_current_xact_id_if_assigned() FROM orders") == [(None,)]
        assert direct.query(app.system.ledger_state) == before


@everywhere
def test_hooks_run_once_after_the_one_commit(app, direct, relay):
    attempts, ran = [], []

    def body(tx):
        attempts.append(tx.sql(app.system.insert("tea")))
        number = len(attempts)
        tx.on_commit(lambda: ran.append((number, items(direct))))
        with contextlib.suppress(KeyError), tx.savepoint():
            tx.sql(app.system.insert("undone"))
            tx.on_commit(lambda: ran.append("undone"))
            raise KeyError
        if len(attempts) == 1:
            tx.sql(app.system.conflict)

    fault = relay.drop_reply_to("COMMIT")
    app.transactional(body)
    assert (fault.times_fired, ran) == (1, [(2, ["tea"])])


@everywhere
def test_a_backend_killed_in_mid_transaction(app, direct, events):
    attempts = []

    def body(tx):
        attempts.append(tx.sql(app.system.insert("first")))
        if len(attempts) == 1:
            app.system.kill_open_transactions(direct)
        tx.sql(app.system.insert("second"))
        return app.system.isolation(tx, direct)

    assert app.transactional(body, isolation="serializable") == "serializable"
    assert (items(direct), len(of_type(events, Retrying))) == (["first", "second"], 1)
    assert app.transaction(lambda tx: app.system.isolation(tx, direct)) in app.system.usual_isolation


@everywhere
def test_a_real_deadlock_caught_in_a_savepoint(app, direct, events):
    both_locked, waited = threading.Barrier(2), set()

    def transfer(source, target):
        def body(tx):
            tx.sql(f"UPDATE accounts SET balance = balance - {source} WHERE id = {source}")
            if source not in waited:
                waited.add(source)
                app.runner.pause(lambda: both_locked.wait(30))
            with contextlib.suppress(app.error), tx.savepoint():
                tx.sql(f"UPDATE accounts SET balance = balance + {source} WHERE id = {target}")

        app.transactional(body)

    for call in [in_thread(transfer, 1, 2), in_thread(transfer, 2, 1)]:
        call.result()
    assert "deadlock" in str(of_type(events, Retrying)[0].error).lower()
    assert direct.query("SELECT balance FROM accounts ORDER BY id") == [(101,), (99,)]


@everywhere
def test_nested_functions_do_not_multiply_retries(app):
    calls = []

    def inner(tx):
        calls.append(None)
        tx.sql(app.system.conflict)

    def outer(tx):
        runner, app.runner = app.runner, Blocking()  # we are on the app's loop already
        try:
            app.transactional(inner)
        finally:
            app.runner = runner

    with pytest.raises(RetryExhausted):
        app.transactional(outer)
    assert len(calls) == 6


@everywhere
def test_a_caught_error_is_never_reported_as_committed(app, direct):
    def body(tx):
        tx.sql(app.system.insert("tea"))
        with contextlib.suppress(app.error):
            tx.sql(app.system.refusal)

    for run in (app.transactional, app.transaction):
        with pytest.raises(app.error, match="provoked"):
            run(body)
    assert items(direct) == []
    order(app, "afterwards")


@everywhere
def test_an_unknown_commit_is_not_the_frameworks_error(open_app, url, direct, relay):
    app, ran = open_app(url, policy=BRIEF), []

    def body(tx):
        tx.sql(app.system.insert("tea"))
        tx.on_commit(lambda: ran.append("hook"))

    for run in (app.transactional, app.transaction):
        relay.drop_reply_to("COMMIT")
        outage = relay.drop_request(app.system.seal, times=float("inf"))
        with pytest.raises(CommitUnknown) as raised:
            run(body)
        outage.release()
        assert 0 < outage.times_fired < 15, "it must not log in again without rest"
        assert app.resolve(raised.value.token) is True
    order(app, "later")
    assert (items(direct), ran) == (["tea", "tea", "later"], [])


@everywhere
def test_a_deadline_on_a_silent_network(app, direct, relay):
    def body(tx):
        tx.sql(app.system.insert("no"))
        relay.silence()
        tx.sql("SELECT 1")

    order(app, "before")
    with deadline(1.5), pytest.raises(DeadlineExceeded):
        app.transactional(body)
    relay.resume()
    order(app, "after")
    assert items(direct) == ["before", "after"]


@on_postgresql
def test_a_connection_that_goes_silent_in_a_large_reply_is_left(app, direct, relay):
    def body(tx):
        tx.sql(app.system.insert("tea"))
        if not silencer:
            silencer.append(in_thread(silence_once_it_runs))
        return len(
            tx.sql("SELECT repeat('x', 1000) FROM pg_advisory_xact_lock(1), generate_series(1, 30000)")
        )

    def silence_once_it_runs():
        wait_until(lambda: backends(direct, "wait_event = 'advisory'"))
        relay.silence(new_connections=False)
        holder.close()
        wait_until(lambda: backends(direct, "wait_event = 'ClientWrite'"))

    silencer = []
    with psycopg.connect(direct.url, autocommit=True) as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        assert app.transactional(body) == 30000
    assert (silencer[0].exception(), items(direct)) == (None, ["tea"])


@pytest.mark.parametrize(
    ("system_name", "front_end"),
    [
        *(("postgresql", name) for name in ("blocking", *SQLALCHEMY, "django-persistent")),
        *(("mariadb", name) for name in ("asyncio", "django-persistent")),
    ],
)
def test_a_reply_that_trickles_in_is_waited_for(app, direct, events, monkeypatch):
    def trickle(session, source):
        if source is session._server and len(source.recv(2000, socket.MSG_PEEK)) == 2000:
            pauses.append(time.sleep(0.1))
            return source.recv(2000)
        return receive(session, source)

    def body(tx):
        tx.sql(app.system.insert("tea"))
        return len(tx.sql(" UNION ALL ".join(["SELECT repeat('x', 1000)"] * 100)))

    pauses, receive = [], _Session._receive
    monkeypatch.setattr(_Session, "_receive", trickle)
    assert app.transactional(body) == 100
    assert len(pauses) > 45 and (of_type(events, Retrying), items(direct)) == ([], ["tea"])


@everywhere
def test_failover_with_a_commit_in_flight_then_the_old_primarys_return(cluster, open_app, events):
    old, relay = cluster.primary, cluster.relay()
    app = open_app(cluster.url_via(relay, *cluster.standbys))
    order(app, "before")
    fault = relay.hold_reply_to("COMMIT")
    calls = {"in flight": in_thread(order, app, "in flight", "transaction")}
    fault.wait()
    old.kill()
    relay.disconnect()
    calls |= order_at_every_level(app)
    wait_until(lambda: of_type(events, PrimaryLost))
    assert_once_each(calls, cluster.promote())
    assert [event.committed for event in of_type(events, CommitResolved)] == [True]

    app.system.revive(old)
    cluster.primary.restart()
    order(app, "later", "autocommit")
    assert (items(old), items(cluster.primary)[-1]) == (["before", "in flight"], "later")


@everywhere
def test_a_frozen_primary(cluster, open_app, events):
    app = open_app(cluster.url)
    order(app, "before")
    cluster.primary.freeze()
    calls = order_at_every_level(app)
    wait_until(lambda: of_type(events, PrimaryLost))
    assert_once_each(calls, cluster.promote())


@everywhere
def test_a_primary_made_read_only_is_left(cluster, open_app, events, system):
    app = open_app(system.ordinary_url(cluster))
    order(app, "before")
    app.system.make_read_only(cluster.primary)
    calls = order_at_every_level(app)
    wait_until(lambda: of_type(events, PrimaryLost))
    assert_once_each(calls, cluster.promote())


@everywhere
def test_lost_commits_are_counted(async_cluster, open_app, events):
    app = open_app(async_cluster.url)
    async_cluster.cut_replication()
    for level in ("transactional", "transaction", "autocommit"):
        order(app, "doomed", level)
    async_cluster.fail_over()
    order(app, "after")
    assert [event.count for event in of_type(events, CommitsLost)] == [3]


@on_postgresql
def test_a_cancelled_wait_for_the_standby_is_doubt(cluster, open_app):
    app = open_app(cluster.url)
    order(app, "before")
    cluster.cut_replication()
    calls = {"tea": in_thread(order, app, "tea")}
    (waiting,) = wait_until(lambda: backends(cluster.primary, "wait_event = 'SyncRep'"))
    cluster.primary.query("SELECT pg_cancel_backend(%s)", (waiting,))
    wait_until(
        lambda: (
            backends(cluster.primary, f"wait_event = 'SyncRep' AND pid <> {waiting}") or calls["tea"].done()
        )
    )
    assert_once_each(calls, cluster.fail_over())


@on_postgresql
def test_through_pgbouncer(cluster, pg_bouncer, open_app):
    relay = cluster.relay(pg_bouncer)
    app = open_app(cluster.url_via(relay))
    fault = relay.drop_reply_to("COMMIT", times=8)
    told = [(order(app, "tea"),) for _ in range(16)]
    assert fault.times_fired == 8 and cluster.primary.query("SELECT id FROM orders ORDER BY id") == told
    assert app.autocommit("SELECT name FROM pg_prepared_statements") == []


@in_frameworks
def test_without_the_decorator_half_a_transaction_is_never_rerun_or_saved(app, direct, relay):
    def body(tx):
        tx.sql(app.system.insert("first"))
        with contextlib.suppress(app.error):
            tx.sql("SELECT 'second'")
        tx.sql(app.system.insert("third"))

    for statement in ("SELECT 'second'", "COMMIT"):
        fault = relay.drop_request(statement)
        with pytest.raises((app.error, InvalidRequestError)):
            app.transaction(body)
        assert (fault.times_fired, items(direct)) == (1, [])
    order(app, "afterwards", "transaction")


@in_frameworks
def test_without_the_decorator_errors_keep_the_frameworks_types(open_app, url, relay, front_end):
    with pytest.raises((app := open_app(url)).error, match="provoked"):
        app.autocommit(app.system.conflict)
    if front_end != "django-pool":  # that waits for its own timeout, as it does unprotected
        relay.target = 1
        with pytest.raises((app := open_app(url, policy=BRIEF)).error, match="no primary"):
            app.autocommit("SELECT 1")


@in_frameworks
def test_a_dead_idle_connection_is_unnoticed(app, direct, relay, events):
    for level in ("transaction", "autocommit"):
        order(app, "before", level)
        relay.disconnect()
        order(app, "after", level)
    assert (items(direct), events) == (["before", "after"] * 2, [])


@in_frameworks
def test_a_replica_url(standby, open_app):
    app = open_app(standby.url + "?target_session_attrs=standby")
    for _ in range(2):
        assert app.autocommit(app.system.is_standby) == [(True,)]
        assert app.transaction(lambda tx: tx.sql("SELECT count(*) FROM accounts")) == [(2,)]
        standby.restart()
