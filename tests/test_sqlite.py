"""SQLite: the same calls, with no server."""

import contextlib
import datetime
import sqlite3
import threading
import uuid
from decimal import Decimal

import pytest
import sqlalchemy as sa
from apps import DjangoApp, NativeApp, SqlalchemyApp
from support import in_thread

import ridethrough
from ridethrough import Database, DeadlineExceeded, KeyReused, RetryPolicy, UsageError

TABLE = "CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT NOT NULL UNIQUE, price TEXT)"
FRONT_ENDS = {
    "blocking": lambda url: NativeApp(url, False),
    "asyncio": lambda url: NativeApp(url, True),
    "sqlalchemy": lambda url: SqlalchemyApp(url, "pysqlite", False),
    "sqlalchemy-async": lambda url: SqlalchemyApp(url, "aiosqlite", True),
    "django": DjangoApp,
}


@pytest.fixture
def path(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "shop.db")) as connection:
        connection.execute(TABLE)
    return path


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture(params=FRONT_ENDS)
def app(request, url):
    with contextlib.closing(FRONT_ENDS[request.param](url)) as app:
        yield app


def items(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return [item for (item,) in connection.execute("SELECT item FROM orders ORDER BY id")]


def insert(item):
    return f"INSERT INTO orders (item) VALUES ('{item}') RETURNING id"


def test_transactions_savepoints_and_hooks(app, path):
    ran = []

    def body(tx):
        with contextlib.suppress(KeyError), tx.savepoint():
            tx.sql(insert("undone"))
            tx.on_commit(lambda: ran.append("undone"))
            raise KeyError
        tx.on_commit(lambda: ran.append(items(path)))
        return tx.sql(insert("tea"))

    def fails(tx):
        with tx.savepoint():
            tx.sql(insert("no"))
        raise KeyError

    assert app.transactional(body) == [(1,)]
    for run in (app.transactional, app.transaction):
        with pytest.raises(KeyError):
            run(fails)
    app.autocommit(insert("cake"))
    assert (ran, items(path)) == ([["tea"]], ["tea", "cake"])


def test_a_rollback_that_the_body_swallowed_is_never_reported_as_committed(app, path):
    def body(tx):
        tx.sql(insert("tea"))
        with contextlib.suppress(Exception):
            tx.sql("INSERT OR ROLLBACK INTO orders (item) VALUES ('tea')")
        with contextlib.suppress(Exception):
            tx.sql(insert("cake"))

    with pytest.raises(Exception, match="UNIQUE"):
        app.transactional(body)
    assert items(path) == []


def test_threads_do_not_lose_updates(app, path):
    app.autocommit(insert("0"))

    def add(tx):
        ((count,),) = tx.sql("SELECT item FROM orders")
        tx.sql(f"UPDATE orders SET item = {int(count) + 1}")

    for call in [in_thread(lambda: [app.transactional(add) for _ in range(20)]) for _ in range(6)]:
        call.result()
    assert items(path) == ["120"]


def test_keys(app, path):
    def place(tx, item) -> int:
        return tx.sql(insert(item))[0][0]

    calls = [in_thread(app.keyed, "one", place, "tea") for _ in range(4)]
    assert [call.result() for call in calls] == [1] * 4
    with pytest.raises(KeyReused):
        app.keyed("one", place, "cake")
    assert app.keyed(ridethrough.Key("brief", keep=0.001), place, "a") == 2
    threading.Event().wait(0.01)
    assert app.keyed("brief", place, "b") == 3


def test_a_batch_resumes(app, path):
    broken = [5]

    def save(tx, chunk):
        for item in chunk:
            tx.sql(insert(item))
            if item in broken:
                raise KeyError(broken.pop())

    with pytest.raises(KeyError):
        app.run_batch(save, range(9), chunk_size=2, key="import")
    assert items(path) == list("0123")
    for _ in range(2):
        assert app.run_batch(save, range(9), chunk_size=3, key="import") == 9
    assert items(path) == list("012345678")


def test_every_policy_is_ignored(open_db, url):
    attempts = []

    def body(tx):
        attempts.append(tx.attempt)
        raise KeyError

    with pytest.raises(KeyError):
        open_db(url, policy=RetryPolicy().handle(KeyError)).run(body)
    assert attempts == [1]


def test_statements(open_db, url):
    db, token = open_db(url), uuid.uuid4()
    assert (
        db.execute("INSERT INTO orders (item, price) VALUES (?, ?)", (token, Decimal("9.90"))).lastrowid == 1
    )
    assert db.fetch_one("SELECT price, '100%%' FROM orders WHERE item = %s", (token,)) == ("9.90", "100%")
    assert db.fetch_all("SELECT %(day)s AS day", {"day": datetime.date(2020, 1, 2)}, row_factory=dict) == [
        {"day": "2020-01-02"}
    ]
    assert db.fetch_value("SELECT '%s' || ?", ("%s",)) == "%s%s"
    db.execute(
        "CREATE TABLE log (x);"
        "CREATE TRIGGER t AFTER DELETE ON orders BEGIN INSERT INTO log VALUES (';'); END;"
    )
    assert db.execute("DELETE FROM orders").rowcount == 1 and db.fetch_value("SELECT x FROM log") == ";"
    assert db.fetch_value("PRAGMA journal_mode = WAL") == "wal"
    db.execute("VACUUM")
    with pytest.raises(UsageError, match="on_connect"):
        db.execute("PRAGMA foreign_keys = ON")
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        db.run(lambda tx: tx.execute(insert("no")), read_only=True)
    db.execute(insert("yes"))


def test_bulk_and_streams(open_db, url, path):
    db = open_db(url)
    assert db.insert_many("orders", ["item"], ((str(n),) for n in range(2500))).rowcount == 2500
    rows = [("new", "1"), ("7", "2"), ("new", "3")]
    assert db.upsert_many("orders", ["item", "price"], rows, conflict="item", returning="id") == [
        2501,
        8,
        2501,
    ]
    assert db.execute_many("UPDATE orders SET price = %s WHERE id = %s", [("a", 1), ("b", 2)]).rowcount == 2
    with pytest.raises(sqlite3.IntegrityError):
        db.insert_many("orders", ["item"], [(f"x{n % 900}",) for n in range(1000)])
    assert [item for (item,) in db.stream("SELECT item FROM orders ORDER BY id")] == items(path)
    assert len(items(path)) == 2501
    rows = iter(db.stream("SELECT id FROM orders"))
    assert db.execute("DELETE FROM orders WHERE id = ?", next(rows)).rowcount == 1
    assert len(list(rows)) == 2500


def test_the_drivers_connection_cannot_commit(open_db, url, path):
    def body(tx):
        tx.connection.execute("INSERT INTO orders (item) VALUES ('tea')")
        tx.connection.commit()

    with pytest.raises(sqlite3.DatabaseError, match="not authorized"):
        open_db(url).run(body)
    assert items(path) == []
    open_db(url).run(lambda tx: tx.connection.execute("INSERT INTO orders (item) VALUES ('cake')").rowcount)
    assert items(path) == ["cake"]


def test_a_deadline_ends_the_wait_for_a_lock(open_db, url, path):
    db = open_db(url)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with ridethrough.deadline(0.3), pytest.raises(DeadlineExceeded):
            db.execute(insert("no"))
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            open_db(url + "?timeout=0.05").execute(insert("no"))
    db.execute(insert("tea"))
    assert items(path) == ["tea"]


@pytest.mark.parametrize("address", ["sqlite://", "sqlite:///:memory:", " 'sqlite+pysqlite://'\n"])
def test_a_database_in_memory_is_shared_by_threads_and_by_nothing_else(address):
    with Database(address) as db, Database(address) as other:
        db.execute(TABLE)
        for call in [in_thread(db.execute, insert(n)) for n in range(8)]:
            call.result()
        assert db.fetch_value("SELECT count(*) FROM orders") == 8
        assert other.fetch_all("SELECT * FROM sqlite_master") == []


@pytest.mark.parametrize(
    "address", ["sqlite://shop.db", "sqlite:/shop.db", "sqlite:////no/such/shop.db", "sqlite://?timeout=x"]
)
def test_a_bad_address_shows_the_spellings(address):
    with pytest.raises(ValueError, match=r"sqlite:///relative|seconds"):
        Database(address)


def test_sqlalchemy_in_memory_and_its_view_of_the_tables():
    engine = ridethrough.sqlalchemy.protect(sa.create_engine("sqlite://"))

    @ridethrough.sqlalchemy.transactional(engine)
    def create(connection):
        connection.exec_driver_sql(TABLE)

    create.with_key("once")()
    create.with_key("once")()
    assert sa.inspect(engine).get_table_names() == ["orders"]


def test_a_rollback_on_the_drivers_connection_is_never_reported_as_committed(open_db, url, path):
    def body(tx):
        tx.execute(insert("tea"))
        with contextlib.suppress(sqlite3.IntegrityError):
            tx.connection.execute("INSERT OR ROLLBACK INTO orders (item) VALUES ('tea')")

    with pytest.raises(UsageError, match="Nothing was committed"):
        open_db(url).run(body)
    assert items(path) == []


def test_the_drivers_connection_does_not_overtake_the_queue(open_db, url, path):
    def body(tx):
        connection = tx.connection
        tx.queue("DELETE FROM orders")
        connection.execute("INSERT INTO orders (item) VALUES ('tea')")

    open_db(url).run(body)
    assert items(path) == ["tea"]
