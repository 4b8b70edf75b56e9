import contextlib
import dataclasses
import datetime
import enum
import functools
import itertools
import threading
import uuid
from decimal import Decimal
from functools import partial

import psycopg
import pydantic
import pytest
from apps import APPS, Blocking
from hypothesis import given
from hypothesis import strategies as st
from support import INSERT, backends, in_thread, items, round_trips

from ridethrough import NO_RETRY, Database, Key, KeyInFlight, KeyReused, UsageError
from ridethrough.engine import encoding, ledger
from ridethrough.lab import wait_until

everywhere = pytest.mark.parametrize("front_end", APPS)


@dataclasses.dataclass
class Receipt:
    order: int
    total: Decimal
    id: uuid.UUID
    when: datetime.datetime
    lines: tuple[str, ...]


class Model(pydantic.BaseModel):
    total: Decimal


def place(tx, item) -> Receipt:
    ((order,),) = tx.sql(f"INSERT INTO orders (item) VALUES ('{item}') RETURNING id")
    return Receipt(order, Decimal("9.90"), uuid.uuid4(), datetime.datetime.now(datetime.UTC), (item,))


@everywhere
def test_a_repeat_gets_the_first_result_and_runs_nothing(app, direct, relay):
    def with_hook(tx, item) -> Receipt:
        tx.on_commit(lambda: hooks.append(item))
        return place(tx, item)

    hooks, key = [], "it's a \0 key é $1 %s"
    faults = [relay.drop_reply_to("SELECT state"), relay.drop_reply_to("COMMIT", times=2)]
    first = app.keyed(key, with_hook, "tea")
    assert app.keyed(key, with_hook, "tea") == first
    assert [fault.times_fired for fault in faults] == [1, 2]
    assert (direct.query("SELECT id FROM orders"), hooks) == ([(first.order,)], ["tea"])


@everywhere
def test_keys_are_scoped_and_not_reused(app, direct):
    def another(tx, item) -> Receipt:
        return place(tx, item)

    ada, bob = (app.keyed(Key("1", scope), place, "tea") for scope in ("ada", "bob"))
    assert ada != bob
    for function, item in ((place, "cake"), (another, "tea")):
        with pytest.raises(KeyReused):
            app.keyed(Key("1", "ada"), function, item)
    assert items(direct) == ["tea"] * 2


@everywhere
@pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])
@pytest.mark.parametrize("winner_fails", [False, True])
def test_concurrent_calls_run_the_body_once(app, direct, isolation, winner_fails):
    def slow(tx) -> Receipt:
        receipt = place(tx, "tea")
        if not started.is_set():
            started.set()
            app.runner.pause(finish.wait)
            if winner_fails:
                raise KeyError
        return receipt

    started, finish = threading.Event(), threading.Event()
    call = functools.partial(in_thread, app.keyed, isolation=isolation, policy=NO_RETRY)
    winner = call("k", slow)
    started.wait()
    losers = [call("k", slow) for _ in range(3)]
    wait_until(lambda: len(backends(direct, "wait_event = 'advisory'")) == 3)
    assert isinstance(call(Key("k", wait=False), slow).exception(), KeyInFlight)
    finish.set()
    (order,) = {each.result().order for each in losers + [winner] * (not winner_fails)}
    assert direct.query("SELECT id FROM orders") == [(order,)]


@everywhere
def test_a_joined_key_is_undone_with_its_function(app, direct):
    def failing(tx):
        app.keyed("k", place, "tea")
        raise KeyError

    def outer(tx):
        runner, app.runner = app.runner, Blocking()  # we are on the app's loop already
        try:
            with contextlib.suppress(KeyError):
                app.transactional(failing)
            assert app.keyed("k", place, "cake") == app.keyed("k", place, "cake")
        finally:
            app.runner = runner

    app._request = lambda function, *args: function(*args)  # Django's request does not end in mid-block
    app.transactional(outer)
    assert items(direct) == ["cake"]


@pytest.fixture
def db(url):
    with Database(url) as db:
        yield db


@pytest.mark.parametrize(
    "result", [Decimal(1), (1, 2), object(), {"when": datetime.date.today()}, "x" * 2**20], ids=type
)
def test_a_result_that_would_not_come_back_the_same_is_refused(db, direct, result):
    def body(tx):
        tx.execute(INSERT, ("no",))
        return result

    with pytest.raises(UsageError, match="Nothing was committed"):
        db.run(body, key="k")
    assert items(direct) == [] and direct.value("SELECT count(*) FROM ridethrough.request") == 0


@given(
    st.data(),
    st.sampled_from(
        [Decimal, uuid.UUID, datetime.date, bytes, dict[str, list[str]], tuple[bool, str] | None]
    ),
)
def test_annotated_results_round_trip(data, kind):
    def function() -> kind: ...

    value = data.draw(st.decimals(allow_nan=False) if kind is Decimal else st.from_type(kind))
    codec = encoding.ResultCodec(function)
    back = codec.decode(codec.encode(value))
    assert (back, type(back)) == (value, type(value))


def test_methods_keywords_models_and_pinned_names(db, direct):
    class Shop:
        @db.transactional
        def sell(self, tx, item, tags) -> "Model":
            tx.execute(INSERT, (item,))
            return Model(total=Decimal("1.50"))

    @db.transactional
    def renamed(tx, item, tags) -> Model:
        raise AssertionError

    first = Shop().sell.with_key("k", name="sell")("tea", {"a": 1, "b": 2})
    assert renamed.with_key("k", name="sell")(tags={"b": 2, "a": 1}, item="tea") == first
    assert items(direct) == ["tea"]


def test_what_the_fingerprint_cannot_see_needs_one(db):
    def echo(tx, value):
        return 1

    for function, args in ((lambda tx: 1, ()), (functools.partial(echo, value=1), ()), (echo, (object(),))):
        with pytest.raises(UsageError, match="fingerprint="):
            db.run(function, *args, key="k")
    assert (
        db.run(lambda tx: 1, key="k", fingerprint="a") == db.run(lambda tx: 2, key="k", fingerprint="a") == 1
    )
    with pytest.raises(KeyReused):
        db.run(lambda tx: 1, key="k", fingerprint="b")


@pytest.mark.parametrize("key", ["", "x" * 256, None, 1.5, True])
def test_a_bad_key_is_refused(db, key):
    with pytest.raises(ValueError, match="key"):
        db.transactional(place).with_key(key)


def test_the_longest_key_and_scope_fit(db, direct):
    def insert(tx):
        return tx.fetch_value(INSERT, ("tea",))

    db.run(
        insert,
        key="".join(chr(0x10000 + n * 997) for n in range(255)),
        scope="".join(chr(0x20000 + n * 991) for n in range(255)),
    )
    assert len(items(direct)) == 1


@everywhere
def test_what_a_key_costs_in_round_trips(app, relay, front_end):
    count, keys = partial(round_trips, relay), itertools.count()
    plain = count(lambda: app.transactional(lambda tx: place(tx, "tea")))
    assert count(lambda: app.keyed(next(keys), place, "tea")) - plain == (2 if "psycopg2" in front_end else 1)


def test_keys_expire_and_are_pruned(db, direct, monkeypatch):
    def insert(tx):
        return tx.fetch_value(INSERT, ("tea",))

    monkeypatch.setattr(ledger, "_KEYS_BETWEEN_CHORES", 4)
    assert [db.run(insert, key=key) for key in ("a", "b", "a")] == [1, 2, 1]
    assert (
        direct.value("SELECT round(extract(epoch FROM min(expires) - now()) / 3600) FROM ridethrough.request")
        == 24
    )
    direct.query("UPDATE ridethrough.request SET expires = now()")
    assert db.run(insert, key="a") == 3
    db.fetch_value("SELECT 1")
    assert direct.query("SELECT key FROM ridethrough.request") == [(b"a",)]


def test_results_are_hidden_from_a_role_that_cannot_read_every_table(db, direct, server, database):
    direct.query(
        f"CREATE ROLE narrow_{database} LOGIN PASSWORD 'x'; GRANT SELECT ON accounts TO narrow_{database}"
    )
    db.run(lambda tx: "secret", key="k", fingerprint=1)
    narrow = direct.url.replace(f"postgres:{server.password}", f"narrow_{database}:x")
    with psycopg.connect(narrow) as connection, pytest.raises(psycopg.errors.InsufficientPrivilege):
        connection.execute("SELECT FROM ridethrough.request")
    with Database(narrow) as other:
        assert other.run(lambda tx: "its own", key="k", fingerprint=1) == "its own"


def test_a_replay_waits_for_the_standby(cluster):
    def insert(tx):
        return tx.fetch_value(INSERT, ("tea",))

    with Database(cluster.url) as db:
        db.execute(INSERT, ("before",))
        cluster.cut_replication()
        first = in_thread(db.run, insert, key="k")
        (waiting,) = wait_until(lambda: backends(cluster.primary, "wait_event = 'SyncRep'"))
        cluster.primary.query("SELECT pg_cancel_backend(%s)", (waiting,))  # its key is now visible here alone
        repeat = in_thread(db.run, insert, key="k")
        wait_until(
            lambda: len(backends(cluster.primary, f"wait_event = 'SyncRep' AND pid <> {waiting}")) == 2
        )
        cluster.fail_over()
        assert (
            [(first.result(),)]
            == [(repeat.result(),)]
            == cluster.primary.query("SELECT id FROM orders WHERE item = 'tea'")
        )


def test_the_fingerprint_tells_look_alikes_apart():
    class Card(pydantic.BaseModel):
        token: pydantic.SecretStr = pydantic.SecretStr("")
        hidden: int = pydantic.Field(0, exclude=True)
        note: str | None = None

    deposit, withdrawal = (dataclasses.make_dataclass(name, ["amount"]) for name in ("Deposit", "Withdrawal"))
    values = [
        Card(),
        Card(token="a"),
        Card(token="b"),
        Card(hidden=1),
        Card(note=None),
        deposit(1),
        withdrawal(1),
    ]
    values += [enum.Enum("A", "X").X, enum.Enum("B", "X").X, 1, True, {1: 2}, {1: 3}, {1, "a"}]
    assert len({encoding.digest(value) for value in values}) == len(values)
    assert encoding.digest({1: {"a", "b"}, 2: 0}) == encoding.digest({2: 0, 1: {"b", "a"}})


def test_stored_fingerprints_results_and_batch_digests_keep_their_bytes():
    """Keys and progress that users have stored depend on these."""
    value = {"b": [1, "é", None], "a": Decimal("1.50"), "c": Model(total=2)}
    assert encoding.canonical(value).hex() == (
        "83a161a4312e3530a1629301a2c3a9c0a16393a54d6f64656c81a5746f74616ca13291a5746f74616c"
    )
    assert encoding.ResultCodec(lambda: None).decode(bytes.fromhex("9201a174")) == [1, "t"]


def test_a_keyed_function_may_take_another_role(db, direct, database):
    direct.query(f"CREATE ROLE tenant_{database}")

    def body(tx):
        tx.execute(f"SET LOCAL ROLE tenant_{database}")
        return tx.fetch_value("SELECT pg_current_xact_id()::text")

    assert db.run(body, key="k") == db.run(body, key="k")
