import datetime
import uuid
from decimal import Decimal

import psycopg
import pytest
from psycopg.types.json import Json, Jsonb
from support import INSERT, items

from ridethrough import Database, UsageError

MANY = [str(n) for n in range(1200)]


def test_each_call_reruns_whole_from_a_generator(db, direct, relay):
    calls = [
        lambda rows: db.execute_many("INSERT INTO orders (item) VALUES (%s)", rows),
        lambda rows: db.insert_many("orders", ["item"], rows),
        lambda rows: db.upsert_many("orders", ["item"], rows, conflict=["id"]),
    ]
    for call in calls:
        faults = [relay.drop_request("COMMIT"), relay.drop_reply_to("COMMIT")]
        assert call((item,) for item in MANY).rowcount == 1200
        assert [fault.times_fired for fault in faults] == [1, 1]
        assert call([]).rowcount == 0
    assert items(direct) == MANY * 3


def test_a_connection_lost_in_mid_copy(db, direct, relay):
    fault = relay.drop_request("COPY")
    db.insert_many("orders", ["item"], zip(MANY))
    assert (fault.times_fired, items(direct)) == (1, MANY)


def test_returning_gives_the_committed_ids_in_input_order(db, direct, relay):
    fault = relay.drop_request("COMMIT")
    ids = db.insert_many("orders", ["item"], ({"item": item} for item in MANY), returning="id")
    assert fault.times_fired == 1 and ids[0] == 1201
    assert direct.query("SELECT id, item FROM orders ORDER BY id") == list(zip(ids, MANY, strict=True))


def test_upsert_updates_and_the_last_row_for_a_key_wins(db, direct):
    rows = [(2, 5), (3, 6), (2, 7)]
    assert db.upsert_many("accounts", ["id", "balance"], rows, ["id"], returning=["id", "balance"]) == rows
    assert direct.query("SELECT * FROM accounts ORDER BY id") == [(1, 100), (2, 7), (3, 6)]
    direct.query("CREATE TABLE tags (name text PRIMARY KEY)")
    assert db.upsert_many("tags", ["name"], [("a",), ("a",)], "name").rowcount == 1
    assert db.upsert_many("tags", ["name"], [("a",), ("b",)], "name", returning="name") == ["a", "b"]


def test_names_are_quoted_and_calls_join_a_transaction(db, direct):
    direct.query('CREATE SCHEMA "my shop"; CREATE TABLE "my shop"."a""; %s $1" ("b"" %" text UNIQUE)')
    table, column = ("my shop", 'a"; %s $1'), 'b" %'

    def body(tx, fail):
        db.insert_many(table, [column], zip(MANY))
        tx.upsert_many(table, [column], zip(MANY), [column])
        tx.execute_many(INSERT, [("tea",)])
        if fail:
            raise KeyError

    with pytest.raises(KeyError):
        db.run(body, True)
    db.run(body, False)
    assert (direct.value('SELECT count(*) FROM "my shop"."a""; %s $1"'), items(direct)) == (1200, ["tea"])


@pytest.mark.parametrize(
    ("last", "error"),
    [
        ((None,), psycopg.IntegrityError),
        (("\0",), psycopg.DataError),
        (("a", "b"), UsageError),
        ("a", UsageError),
    ],
)
def test_one_bad_row_saves_nothing(db, direct, last, error):
    with pytest.raises(error):
        db.insert_many("orders", ["item"], [*zip(MANY * 50), last])
    assert items(direct) == [] and db.stats()["retries"] == 0
    db.insert_many("orders", ["item"], zip(MANY))


def test_insert_many_stores_what_insert_would(url, direct, relay):
    """Every kind of value into every kind of column: the same rows, or both refuse."""
    moment = datetime.datetime(2024, 2, 29, 23, 30)
    values = [
        7,
        2**40,
        1.5,
        0.1,
        Decimal("2.50"),
        True,
        "12",
        "a\tb\\\n",
        b"\0\xff",
        None,
        uuid.UUID(int=5),
        [1, 2],
    ]
    values += [moment, moment.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=-5))), moment.date()]
    values += [Json({"b": 1, "a": 2}), Jsonb({"b": 1, "aa": 2, "a": 3})]
    kinds = [
        "int",
        "bigint",
        "numeric(20, 1)",
        "float8",
        "real",
        "bool",
        "text",
        "varchar(3)",
        "bytea",
        "uuid",
        "date",
    ]
    kinds += ["timestamp", "timestamptz", "json", "jsonb", "int[]", "int GENERATED ALWAYS AS IDENTITY"]
    copies = relay.let_through("COPY", times=float("inf"))

    def stored(tx, insert, *args):
        try:
            with tx.savepoint():
                tx.execute("TRUNCATE t")
                insert(*args)
                return tx.fetch_all("SELECT DISTINCT c::text FROM t")
        except psycopg.Error:
            return "refused"

    def compare(tx, kind):
        tx.execute(f"CREATE TEMP TABLE t (c {kind}) ON COMMIT DROP")
        for value in values:
            ours = stored(tx, tx.insert_many, "t", ["c"], [(value,)] * 100)
            assert ours == stored(tx, tx.execute, "INSERT INTO t VALUES (%s)", (value,)), (kind, value)

    with Database(url) as db:
        for kind in kinds:
            db.run(compare, kind)
    assert copies.times_fired > 50


@pytest.mark.parametrize("call", ["insert_many", "upsert_many", "execute_many"])
def test_a_caught_error_does_not_commit_the_rows_before_it(db, direct, call):
    def body(tx):
        rows = [*zip(MANY), (object(),)]
        arguments = {"execute_many": (INSERT, rows), "upsert_many": ("orders", ["item"], rows, "id")}
        with pytest.raises(psycopg.ProgrammingError, match="adapt"):
            getattr(tx, call)(*arguments.get(call, ("orders", ["item"], rows)))

    with pytest.raises(psycopg.ProgrammingError, match="savepoint"):
        db.run(body)
    assert items(direct) == []


def test_a_generator_that_reuses_its_row_or_lives_on_self(url, direct, relay):
    def rows():
        row = {}
        for row["item"] in "ab":
            yield row

    with Database(url) as db:

        class Importer:
            @db.transactional
            def load(self, tx):
                tx.insert_many("orders", ["item"], self.rows)

        db.insert_many("orders", ["item"], rows())
        (importer := Importer()).rows, fault = rows(), relay.drop_request("COMMIT")
        with pytest.raises(UsageError, match="only once"):
            importer.load()
    assert (fault.times_fired, items(direct)) == (1, ["a", "b"])
