"""Patroni, HAProxy and PgBouncer, for real."""

import itertools
import threading
from contextlib import contextmanager

import psycopg
import pytest
from support import INSERT, TABLES, Awaited, in_thread, items, of_type, with_loop

from ridethrough import AsyncDatabase, CommitResolved, CommitsLost, Database, PrimaryChanged, RetryPolicy
from ridethrough.lab import PgBouncer, wait_until


@contextmanager
def checkouts(databases):
    """Two callers on each database order until the block ends. Yields what they were told."""
    placed, stop, numbers = [], threading.Event(), itertools.count()
    counts = [0] * len(databases)

    def keep_ordering(index):
        while not stop.wait(0.02):
            item = str(next(numbers))
            placed.append((databases[index].fetch_value(INSERT, (item,)), item))
            counts[index] += 1

    def wait_for_more():
        before = list(counts)
        wait_until(lambda: all(now > then + 5 for now, then in zip(counts, before, strict=True)), timeout=120)

    callers = [in_thread(keep_ordering, index) for index in range(len(databases)) for _ in range(2)]
    try:
        wait_for_more()
        yield placed, wait_for_more
    finally:
        stop.set()
        for caller in callers:
            caller.result()


@pytest.mark.timeout(400)
def test_patroni_directly_and_behind_haproxy(pg_patroni, pg_haproxy, events):
    pg_patroni.leader().query(TABLES)
    options = {"policy": RetryPolicy(timeout=90), "on_event": events.append}
    urls = (pg_patroni.url, pg_haproxy.url)
    databases = [Database(url, **options) for url in urls] + [
        Awaited(AsyncDatabase(url, **options)) for url in urls
    ]
    with checkouts(databases) as (placed, wait_for_more):
        pg_patroni.switch_over()
        wait_for_more()
        pg_patroni.wait_for_synchronous_standby()
        pg_patroni.leader().kill()
        wait_for_more()
    for db in databases:
        with_loop(db.close)
    assert sorted(pg_patroni.leader().query("SELECT id, item FROM orders")) == sorted(placed)
    assert sorted(event.timeline for event in of_type(events, PrimaryChanged)) == [2] * 4 + [3] * 4
    assert of_type(events, CommitsLost) == []


@pytest.fixture
def pooled(cluster, pg_bouncer):
    """PgBouncer with two server connections, and a relay on each side of it."""
    behind = cluster.relay()
    with PgBouncer(cluster, behind.port, {"default_pool_size": 2}) as bouncer:
        front = cluster.relay(bouncer)
        yield cluster.url_via(front), front, bouncer, behind


def test_pgbouncer_with_faults_on_both_sides(open_db, cluster, pooled, events):
    url, front, _, behind = pooled
    with checkouts([open_db(url), open_db(url)]) as (placed, wait_for_more):
        for relay in (front, behind):
            for arm, statement in itertools.product(
                (relay.drop_reply_to, relay.drop_request), ("COMMIT", "INSERT")
            ):
                arm(statement).wait()
                wait_for_more()
    assert sorted(cluster.primary.query("SELECT id, item FROM orders")) == sorted(placed)
    assert {event.committed for event in of_type(events, CommitResolved)} == {True, False}


@pytest.mark.parametrize("how", ["kill", "freeze"])
def test_pgbouncer_is_pointed_at_the_new_primary(open_db, cluster, pg_bouncer, events, how):
    with checkouts([open_db(pg_bouncer.url)]) as (placed, wait_for_more):
        getattr(cluster.primary, how)()
        pg_bouncer.point_to(cluster.promote().port)
        wait_for_more()
    assert sorted(cluster.primary.query("SELECT id, item FROM orders")) == sorted(placed)
    assert [event.timeline for event in of_type(events, PrimaryChanged)][-1] == 2


def test_a_failover_that_pgbouncer_hides_is_still_audited(open_db, async_cluster, pg_bouncer, events):
    cluster = async_cluster
    with PgBouncer(cluster) as bouncer:
        db = open_db(bouncer.url)
        db.execute(INSERT, ("safe",))
        cluster.wait_for_standbys()
        cluster.cut_replication()
        db.execute(INSERT, ("doomed",))
        bouncer.point_to(cluster.fail_over().port)
        db.execute(INSERT, ("after",))
    assert items(cluster.primary) == ["safe", "after"]
    assert [event.count for event in of_type(events, CommitsLost)] == [1]


def test_pgbouncers_permanent_errors_are_not_retried(open_db, pg_bouncer, events):
    with pytest.raises(psycopg.OperationalError, match="authentication failed"):
        open_db(pg_bouncer.url.replace("@", "wrong@")).execute("SELECT 1")
    with pytest.raises(psycopg.errors.ProtocolViolation):
        open_db(pg_bouncer.url).execute("SELECT $1::int")
    assert events == []
