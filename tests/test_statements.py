import datetime
from decimal import Decimal

import psycopg
import pytest
from psycopg import sql
from psycopg.rows import dict_row, namedtuple_row
from support import INSERT, backends, items

from ridethrough import NO_RETRY, CommitUnknown, UsageError
from ridethrough.engine import gate
from ridethrough.lab import wait_until


def test_each_shape_of_result(db):
    assert db.fetch_value(INSERT, ("tea",)) == 1
    assert db.execute("UPDATE accounts SET balance = %(to)s", {"to": 7}).rowcount == 2
    assert db.fetch_all("SELECT * FROM accounts ORDER BY id") == [(1, 7), (2, 7)]
    assert db.fetch_one("SELECT * FROM accounts ORDER BY id") == (1, 7)
    assert db.fetch_one("SELECT 1 WHERE false") is None
    assert db.fetch_value("SELECT 1 WHERE false") is None
    assert db.execute("").rowcount == -1


def test_values_and_composed_sql_are_the_drivers(db):
    values = (Decimal("1.10"), datetime.date(2024, 2, 29), [1, 2], b"\0\xff", None, "'; --%s é")
    for _ in range(8):  # past the point where it is prepared
        assert db.fetch_one("SELECT %s, %s, %s, %s, %s, %s", values) == values
    assert db.fetch_value(sql.SQL("SELECT count(*) FROM {}").format(sql.Identifier("accounts"))) == 2


def test_row_factories(open_db, url):
    db = open_db(url, row_factory=dict_row)
    assert db.fetch_all("SELECT 1 AS a") == [{"a": 1}]
    assert db.fetch_value("SELECT 1 AS a") == 1
    assert db.fetch_one("SELECT 1 AS a", row_factory=namedtuple_row).a == 1
    assert list(db.stream("SELECT 1 AS a")) == [{"a": 1}]


@pytest.mark.parametrize(
    ("statement", "params", "error"),
    [
        ("INSERT INTO orders (item) VALUES ('tea')", None, psycopg.ProgrammingError),  # no rows to fetch
        ("INSERT INTO orders (item) VALUES ('tea') RETURNING 'infinity'::date", None, psycopg.DataError),
        (INSERT, (object(),), psycopg.ProgrammingError),
        (INSERT, (), psycopg.ProgrammingError),
        (INSERT, (None,), psycopg.errors.NotNullViolation),
        ("SELECT " + ",".join(["%s"] * 70_000), [1] * 70_000, psycopg.OperationalError),
        ("COPY orders FROM STDIN", None, UsageError),
    ],
    ids=range(7),
)
def test_a_call_that_raises_saves_nothing_and_is_not_retried(db, direct, statement, params, error):
    with pytest.raises(error):
        db.fetch_value(statement, params)
    assert items(direct) == []
    assert db.stats()["retries"] == 0
    assert db.fetch_value("SELECT 1") == 1


def test_a_script_is_one_transaction(db, direct, relay):
    with pytest.raises(psycopg.errors.DivisionByZero):
        db.execute("INSERT INTO orders (item) VALUES ('no'); SELECT 1/0")
    fault = relay.drop_reply_to("COMMIT")
    db.execute("INSERT INTO orders (item) VALUES ('a;'); INSERT INTO orders (item) VALUES ('b');")
    assert fault.times_fired == 1
    assert items(direct) == ["a;", "b"]


def test_round_trips(db, direct, relay, monkeypatch):
    monkeypatch.setattr(gate, "OVERDUE", 60)  # every call is counted, so the prober must keep out

    def count(call):
        before = relay.round_trips
        call()
        return relay.round_trips - before

    db.execute(INSERT, ("warm",))
    wait_until(lambda: len(backends(direct)) == 1)
    for _ in range(8):
        assert count(lambda: db.execute(INSERT, ("tea",))) == 2
        assert count(lambda: db.run(lambda tx: tx.fetch_value(INSERT, ("tea",)))) == 2
        assert count(lambda: db.fetch_all("SELECT * FROM accounts WHERE id = %s", (1,))) == 1
        assert count(lambda: db.run(lambda tx: None)) == 0


def test_reads_write_nothing(db, direct, relay):
    db.fetch_value("SELECT 1")
    faults = [relay.drop_reply_to("SELECT 2"), relay.drop_reply_to("COMMIT")]
    assert db.fetch_value("SELECT 2") == 2
    assert db.run(lambda tx: (tx.execute("SET LOCAL work_mem = '8MB'"), tx.fetch_value("SELECT 3"))[1]) == 3
    assert len(list(db.stream("SELECT generate_series(1, 2500)"))) == 2500
    assert [fault.times_fired for fault in faults] == [1, 1]
    assert direct.value("SELECT count(*) FROM ridethrough.slot") == 0


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT place('tea')",
        "WITH x AS (INSERT INTO orders (item) VALUES ('tea') RETURNING id) SELECT id FROM x",
    ],
)
@pytest.mark.parametrize("lost", ["SELECT place", "WITH", "COMMIT", "SELECT ridethrough.mark"])
@pytest.mark.parametrize("alone", [True, False])
def test_a_query_that_writes_is_written_once(db, direct, relay, statement, lost, alone):
    fault = relay.drop_reply_to(statement[:12] if lost in ("SELECT place", "WITH") else lost)
    order = db.fetch_value(statement) if alone else db.run(lambda tx: tx.fetch_value(statement))
    assert fault.times_fired == 1
    assert direct.query("SELECT id, item FROM orders") == [(order, "tea")]


def test_a_function_that_catches_errors_still_writes(db, direct):
    direct.query("""CREATE FUNCTION quiet() RETURNS void LANGUAGE plpgsql AS
        'BEGIN PERFORM place(''tea''); EXCEPTION WHEN OTHERS THEN NULL; END'""")
    db.execute("SELECT quiet()")
    assert items(direct) == ["tea"]


def test_a_notification_is_sent_once(db, direct, relay):
    with psycopg.connect(direct.url, autocommit=True) as listener:
        listener.execute("LISTEN news")
        fault = relay.drop_reply_to("COMMIT")
        db.execute("SELECT pg_notify('news', 'once')")
        direct.query("NOTIFY news, 'end'")
        assert [each.payload for each in listener.notifies(stop_after=2)] == ["once", "end"]
    assert fault.times_fired == 1


def test_statements_that_cannot_run_in_a_transaction(db, direct, relay):
    direct.query("""CREATE PROCEDURE twice(code text) LANGUAGE plpgsql AS
        'BEGIN PERFORM place(''saved''); COMMIT; IF code <> '''' THEN PERFORM fail(code); END IF; END'""")
    db.execute("VACUUM orders")
    db.execute("CREATE INDEX CONCURRENTLY ON orders (item)")
    db.execute("CALL twice('')")
    with pytest.raises(psycopg.errors.DeadlockDetected, match="is saved"):
        db.execute("CALL twice('40P01')")
    assert items(direct) == ["saved"] * 2

    relay.let_through("CALL")  # the try inside a transaction goes through
    fault = relay.drop_reply_to("CALL")
    with pytest.raises(CommitUnknown) as raised:
        db.execute("CALL twice('')")
    assert (fault.times_fired, raised.value.token) == (1, None)
    assert items(direct) == ["saved"] * 3


@pytest.mark.parametrize(
    "statement",
    ["SET work_mem = '8MB'", "LISTEN news", "CREATE TEMP TABLE t ()", "SELECT pg_advisory_lock(1)", "BEGIN"],
)
def test_session_state_and_transaction_control_are_refused(db, statement):
    with pytest.raises(UsageError, match=r"db\.session|transactional"):
        db.execute(statement)


def test_a_stream_is_retried_until_its_first_row_and_never_after(db, relay):
    query = "SELECT generate_series(1, %s::int)"
    before = relay.drop_reply_to("FETCH")
    assert [n for (n,) in db.stream(query, (3000,))] == list(range(1, 3001))
    rows = iter(db.stream(query, (3000,)))
    seen = [next(rows)]
    after = relay.drop_reply_to("FETCH")
    with pytest.raises(psycopg.OperationalError):
        seen.extend(rows)
    assert (before.times_fired, after.times_fired) == (1, 1)
    assert len(seen) == len(set(seen))


def test_a_stream_left_early_frees_its_connection(open_db, url, direct):
    db = open_db(url, pool_size=1)
    rows = db.stream("SELECT generate_series(1, 5000)")
    next(rows)
    (getattr(rows, "aclose", None) or rows.close)()
    assert db.fetch_value("SELECT 1") == 1
    wait_until(lambda: not backends(direct, "state = 'idle in transaction'"))


def test_a_stream_that_writes_has_committed_before_its_first_row(db, direct):
    assert next(db.stream("INSERT INTO orders (item) SELECT generate_series(1, 2000) RETURNING id")) == (1,)
    assert [next(db.stream("SELECT place('tea')"))] == direct.query("SELECT max(id) FROM orders")
    assert len(items(direct)) == 2001


def test_statements_can_run_between_the_rows_of_a_stream(db, direct):
    def copy_some(tx):
        for (n,) in tx.stream("SELECT generate_series(1, 2000)"):
            if n % 1000 == 0:
                tx.execute(INSERT, (str(n),))

    db.run(copy_some)
    assert items(direct) == ["1000", "2000"]


@pytest.mark.parametrize("change", ["ALTER TABLE accounts ADD note text", "DEALLOCATE ALL"])
def test_a_prepared_statement_that_went_stale_is_unnoticed(db, change):
    for _ in range(8):
        db.fetch_all("SELECT * FROM accounts")
    db.execute(change)
    assert len(db.fetch_all("SELECT * FROM accounts", policy=NO_RETRY)) == 2


def test_prepared_statements_stay_few(db):
    for n in range(450):
        for _ in range(7):
            assert db.fetch_value(f"SELECT {n}") == n
    assert 0 < db.fetch_value("SELECT count(*) FROM pg_prepared_statements") <= 200


def test_a_large_value_goes_both_ways(db):
    value = "é" * 5_000_000
    assert db.fetch_value("SELECT %s::text", (value,)) == value


def test_a_long_query_that_writes_is_never_streamed_uncommitted(db, direct):
    assert next(db.stream("SELECT place('early') FROM generate_series(1, 2500)")) > (0,)
    late = "SELECT CASE WHEN n = 1500 THEN place('late') END FROM generate_series(1, 2500) n"
    with pytest.raises(UsageError, match="fetch_all"):
        list(db.stream(late))
    assert items(direct) == ["early"] * 2500


def test_a_notification_from_a_read_only_transaction_is_not_repeated(db, relay):
    fault = relay.drop_reply_to("COMMIT")
    with pytest.raises(CommitUnknown):
        db.run(lambda tx: tx.execute("NOTIFY news"), read_only=True)
    assert fault.times_fired == 1
