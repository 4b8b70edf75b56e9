"""A dialect that a user adds, here for a real PostgreSQL through psycopg2's plain DB-API."""

import contextlib

import psycopg2
import pytest
from support import items

import ridethrough
from ridethrough import CommitUnknown, UsageError

INSERT = "INSERT INTO orders (item) VALUES ('tea')"


class Own(ridethrough.PlainDialect):
    PLACEHOLDER = "%s"  # its errors are classified by the built-in dialect already


class NoRetry(Own):
    RETRIES = False


for scheme, dialect in (("own", Own()), ("noretry", NoRetry())):
    ridethrough.register_dialect(
        scheme, dialect, lambda url: psycopg2.connect(f"postgresql:{url.partition(':')[2]}")
    )


@pytest.fixture
def db(open_db, url):
    return open_db(url.replace("postgresql", "own"))


def test_only_a_lost_reply_to_a_writes_commit_reaches_the_caller(db, direct, relay):
    faults = [relay.drop_reply_to("INSERT"), relay.drop_reply_to("SELECT count")]
    db.execute(INSERT)
    assert db.fetch_value("SELECT count(*) FROM orders") == 1
    faults.append(relay.drop_reply_to("COMMIT"))
    with pytest.raises(CommitUnknown):
        db.execute(INSERT)
    faults.append(relay.drop_reply_to("COMMIT"))
    db.execute("UPDATE orders SET item = 'cake'", idempotent=True)
    assert ([fault.times_fired for fault in faults], items(direct)) == ([1] * 4, ["cake", "cake"])


def test_a_caught_error_fails_the_attempt_unless_a_savepoint_undid_it(db, direct):
    def body(tx, guard):
        tx.execute(INSERT)
        with contextlib.suppress(psycopg2.Error), guard(tx):
            tx.execute("SELECT 1 / 0")

    with pytest.raises(psycopg2.DataError):
        db.run(body, lambda tx: contextlib.nullcontext())
    db.run(body, lambda tx: tx.savepoint())
    assert items(direct) == ["tea"]


def test_a_deadline_leaves_a_silent_network_and_keys_are_refused(db, direct, relay):
    with pytest.raises(UsageError, match="idempotent=True"):
        db.run(lambda tx: tx.execute(INSERT), key="one", fingerprint=1)
    relay.silence()
    with ridethrough.deadline(0.5), pytest.raises(ridethrough.DeadlineExceeded):
        db.execute(INSERT)
    relay.resume()
    db.insert_many("orders", ["item"], [("cake",)])
    assert items(direct) == ["cake"]


def test_a_dialect_that_does_not_retry(open_db, url, direct, relay):
    fault = relay.drop_reply_to("INSERT")
    with pytest.raises(psycopg2.OperationalError):
        open_db(url.replace("postgresql", "noretry")).execute(INSERT)
    assert (fault.times_fired, items(direct)) == (1, [])


def test_an_error_from_commit_that_the_dialect_does_not_know_is_doubt(db, direct, relay, monkeypatch):
    monkeypatch.setattr(Own, "is_disconnect", lambda self, error: False)
    fault = relay.drop_reply_to("COMMIT")
    with pytest.raises(CommitUnknown):
        db.execute(INSERT)
    assert (fault.times_fired, items(direct)) == (1, ["tea"])
