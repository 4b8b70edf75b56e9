import contextlib
import io
import threading

import psycopg
import pytest
from support import INSERT, QUICK, backends, in_thread, items, of_type

from ridethrough import NO_RETRY, RetryExhausted, Retrying, RetryPolicy, Transient, UsageError, classify
from ridethrough.dialects import postgresql
from ridethrough.lab import wait_until


def conflict_once(tx):
    if tx.attempt == 1:
        tx.execute("SELECT fail('40001')")


def test_an_error_of_the_body_rolls_back_and_is_unchanged(db, direct):
    def body(tx):
        tx.execute(INSERT, ("tea",))
        raise error

    error = KeyError("mine")
    with pytest.raises(KeyError) as raised:
        db.run(body)
    assert raised.value is error
    assert items(direct) == []


def test_a_real_deadlock_reruns_one_side_whole(db, direct, events):
    both_locked = threading.Barrier(2)

    def transfer(tx, source, target):
        tx.execute("UPDATE accounts SET balance = balance - %s WHERE id = %s", (source, source))
        if tx.attempt == 1:
            both_locked.wait(30)
        with contextlib.suppress(psycopg.Error), tx.savepoint():  # swallowing it must not commit half
            tx.execute("UPDATE accounts SET balance = balance + %s WHERE id = %s", (source, target))

    for call in [in_thread(db.run, transfer, 1, 2), in_thread(db.run, transfer, 2, 1)]:
        call.result()
    assert {type(event.error) for event in of_type(events, Retrying)} == {psycopg.errors.DeadlockDetected}
    assert direct.query("SELECT balance FROM accounts ORDER BY id") == [(101,), (99,)]


def test_a_conflict_at_commit_runs_only_the_second_attempts_hooks(db, direct):
    hooks = []

    def body(tx):
        tx.fetch_value("SELECT sum(balance) FROM accounts")
        tx.execute("UPDATE accounts SET balance = 0 WHERE id = 1")
        tx.on_commit(lambda: hooks.append(tx.attempt))
        if tx.attempt == 1:
            direct.query("""BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT sum(balance) FROM accounts;
                UPDATE accounts SET balance = 0 WHERE id = 2; COMMIT""")

    db.run(body, isolation="SERIALIZABLE")
    assert hooks == [2]


def test_a_hook_that_raises_changes_nothing(db, direct, caplog):
    seen = []

    def body(tx):
        tx.execute(INSERT, ("tea",))
        tx.on_commit(lambda: db.execute("SELECT fail('23505')"))
        tx.on_commit(lambda: seen.append(items(direct)))
        return "done"

    assert db.run(body) == "done"
    assert seen == [["tea"]]
    assert "on_commit callback raised" in caplog.text


def test_a_caught_error_still_dooms_the_attempt(db, direct):
    def body(tx, code):
        tx.execute(INSERT, (code,))
        with contextlib.suppress(psycopg.Error):
            tx.execute("SELECT fail(%s) WHERE %s", (code, tx.attempt == 1))

    db.run(body, "40001")
    with pytest.raises(psycopg.errors.UniqueViolation, match="savepoint"):
        db.run(body, "23505")
    assert items(direct) == ["40001"]


def test_a_savepoint_undoes_its_writes_and_hooks(db, direct):
    hooks = []

    def body(tx):
        with pytest.raises(KeyError), tx.savepoint():
            raise KeyError
        tx.execute(INSERT, ("kept",))
        with pytest.raises(psycopg.errors.NotNullViolation), tx.savepoint():
            with tx.savepoint():
                tx.execute(INSERT, ("undone",))
                tx.on_commit(lambda: hooks.append("undone"))
            tx.execute(INSERT, (None,))
        with (
            pytest.raises(psycopg.errors.NotNullViolation),
            tx.savepoint(),
            contextlib.suppress(psycopg.Error),
        ):
            tx.execute(INSERT, (None,))
        with tx.savepoint():
            tx.execute(INSERT, ("also kept",))
            tx.on_commit(lambda: hooks.append("kept"))

    db.run(body)
    assert (items(direct), hooks) == (["kept", "also kept"], ["kept"])


def test_only_the_outermost_call_reruns(db):
    calls = []

    def inner(tx):
        calls.append(tx.attempt)
        tx.execute("SELECT fail('40001')")

    with pytest.raises(RetryExhausted) as raised:
        db.run(lambda tx: db.run(inner))
    assert calls == [1, 2, 3, 4, 5, 6]
    assert (raised.value.attempts, raised.value.last_error.sqlstate) == (6, "40001")


def test_nested_calls_join_unless_independent(db, direct):
    def failing(tx):
        tx.execute(INSERT, ("undone",))
        raise KeyError

    def outer(tx, fail):
        db.execute(INSERT, (f"joined {fail}",))
        with pytest.raises(KeyError):
            db.run(failing)
        with db.independent():
            db.execute(INSERT, (f"independent {fail}",))
        if fail:
            raise ValueError

    db.run(outer, False)
    with pytest.raises(ValueError):
        db.run(outer, True)
    assert items(direct) == ["joined False", "independent False", "independent True"]


def test_isolation(db):
    def level(tx):
        return tx.fetch_value("SHOW transaction_isolation")

    assert db.run(level, isolation=psycopg.IsolationLevel.REPEATABLE_READ) == "repeatable read"
    assert db.run(lambda tx: db.run(level, isolation="read committed")) == "read committed"
    with pytest.raises(UsageError, match="outermost"):
        db.run(lambda tx: db.run(level, isolation="serializable"))
    with pytest.raises(UsageError, match="must be one of"):
        db.run(level, isolation="serializable; DROP TABLE orders")


def test_the_users_own_read_only_is_not_retried(db, events):
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        db.run(lambda tx: tx.execute(INSERT, ("tea",)), read_only=True)
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        db.run(lambda tx: (tx.execute("SET TRANSACTION READ ONLY"), tx.execute(INSERT, ("tea",))))
    assert db.run(lambda tx: tx.connection.execute("SELECT 1").fetchone(), read_only=True) == (1,)
    assert events == []


def test_a_lock_timeout_is_retried_and_nowait_is_not(db, direct):
    def wait_briefly(tx):
        if tx.attempt == 2:
            holder.rollback()
        tx.execute("SET LOCAL lock_timeout = '10ms'")
        tx.execute("UPDATE accounts SET balance = 1")
        return tx.attempt

    with psycopg.connect(direct.url) as holder:
        holder.execute("SELECT FROM accounts FOR UPDATE")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            db.execute("SELECT FROM accounts FOR UPDATE NOWAIT")
        assert db.run(wait_briefly) == 2


def test_a_statement_timeout_is_retried_only_on_request(db, monkeypatch):
    def slow_once(tx):
        tx.execute("SET LOCAL statement_timeout = '50ms'" if tx.attempt == 1 else "SELECT")
        tx.execute("SELECT pg_sleep(%s)", (10 if tx.attempt == 1 else 0,))
        return tx.attempt

    with pytest.raises(psycopg.errors.QueryCanceled) as raised:
        db.run(slow_once)
    assert db.run(slow_once, policy=QUICK.handle(psycopg.errors.QueryCanceled)) == 2
    postgresql.NOT_APPLIED.add("57014")
    try:
        assert db.run(slow_once) == 2
        assert classify(raised.value) is Transient.NOT_APPLIED
    finally:
        postgresql.NOT_APPLIED.remove("57014")


def test_the_calls_policy_beats_the_databases_which_beats_the_default(open_db, url):
    import ridethrough

    def attempts(db, **options):
        with pytest.raises(RetryExhausted) as raised:
            db.execute("SELECT fail('40001')", **options)
        return raised.value.attempts

    plain, own = open_db(url, policy=None), open_db(url, policy=RetryPolicy(2, 0))
    ridethrough.set_default_policy(RetryPolicy(1, 0))
    try:
        assert (attempts(plain), attempts(own), attempts(own, policy=NO_RETRY)) == (2, 3, 1)
    finally:
        ridethrough.set_default_policy(RetryPolicy())


def test_files_are_rewound_and_iterators_refused(db, direct):
    def load(tx, lines):
        for line in lines:
            tx.execute(INSERT, (line.strip(),))
        conflict_once(tx)

    file = io.StringIO("header\na\nb\n")
    file.readline()
    db.run(load, lines=file)
    with pytest.raises(UsageError, match="only once"):
        db.run(load, iter(["c"]))
    assert items(direct) == ["a", "b"]


def test_a_rerun_that_writes_nothing_is_flagged(db, caplog):
    todo = ["tea"]

    def body(tx):
        while todo:
            tx.execute(INSERT, (todo.pop(),))
        conflict_once(tx)

    db.run(body)
    assert "rerun wrote nothing" in caplog.text


def test_tx_is_useless_after_its_call(db):
    tx = db.run(lambda tx: tx)
    with pytest.raises(UsageError, match="has ended"):
        tx.execute("SELECT 1")


def test_the_drivers_connection_is_inside_the_transaction(db, direct, relay):
    def body(tx):
        connection = tx.connection
        with connection.transaction(), connection.cursor() as cursor:
            with cursor.copy("COPY orders (item) FROM STDIN") as copy:
                copy.write_row(("copied",))
            cursor.executemany("INSERT INTO orders (item) VALUES (%s)", [("many",)] * 12_000)
        with pytest.raises(psycopg.errors.NotNullViolation), connection.transaction():
            connection.execute(INSERT, (None,))
        conflict_once(tx)

    fault = relay.drop_reply_to("COMMIT")
    db.run(body)
    assert fault.times_fired == 1
    assert items(direct) == ["copied"] + ["many"] * 12_000


@pytest.mark.parametrize("swallow", [False, True])
@pytest.mark.parametrize(
    "end",
    [
        lambda tx: tx.connection.commit(),
        lambda tx: tx.connection.rollback(),
        lambda tx: tx.connection.execute("COMMIT AND CHAIN"),
        lambda tx: tx.connection.execute("ROLLBACK; BEGIN"),
    ],
    ids=range(4),
)
def test_a_body_cannot_end_its_transaction(db, direct, end, swallow):
    def body(tx):
        tx.execute(INSERT, ("before",))
        with pytest.raises(KeyError), tx.savepoint():
            connection = tx.connection
            raise KeyError
        with contextlib.suppress(Exception) if swallow else contextlib.nullcontext():
            end(tx)
        with contextlib.suppress(Exception):
            connection.execute(INSERT, ("after",))
            connection.commit()

    with pytest.raises(UsageError, match="Nothing was committed"):
        db.run(body)
    assert items(direct) == []


def test_a_stray_commit_whose_reply_is_lost_writes_nothing(db, direct, relay):
    fault = relay.drop_reply_to("COMMIT")
    with pytest.raises(UsageError):
        db.run(lambda tx: (tx.execute(INSERT, ("tea",)), tx.connection.commit()))
    assert (fault.times_fired, items(direct)) == (1, [])


def test_on_connect_runs_on_every_connection(open_db, url, relay):
    db = open_db(url, on_connect=lambda connection: connection.execute("SET TimeZone = 'Asia/Tokyo'"))
    fault = relay.drop_reply_to("SET TimeZone")
    assert db.fetch_value("SHOW TimeZone") == "Asia/Tokyo"
    assert relay.disconnect() and fault.times_fired == 1
    assert db.fetch_value("SHOW TimeZone") == "Asia/Tokyo"


def test_a_session_keeps_its_lock_through_a_conflict_and_frees_it_at_the_end(db, direct):
    with db.session() as session:
        session.execute("SELECT pg_advisory_lock(1)")
        session.execute("SET work_mem = '9MB'")
        session.run(conflict_once)
        assert (
            db.fetch_value("SHOW work_mem")
            == session.connection.execute("SHOW work_mem").fetchone()[0]
            == "9MB"
        )
        assert direct.value("SELECT pg_try_advisory_lock(1)") is False
    wait_until(lambda: direct.value("SELECT pg_try_advisory_lock(1)"))
    assert db.fetch_value("SHOW work_mem") != "9MB"
    with pytest.raises(UsageError, match="ended"):
        session.execute("SELECT 1")


def test_a_lost_session_settles_its_commit_and_then_raises(open_db, url, direct, relay):
    db = open_db(url, pool_size=1)
    with db.session() as session:
        fault = relay.drop_reply_to("COMMIT")
        assert session.fetch_value(INSERT, ("tea",)) == 1
        with pytest.raises(psycopg.OperationalError, match="locks"):
            session.execute(INSERT, ("never",))
    with db.session() as session:
        direct.query("SELECT pg_terminate_backend(unnest(%s::int[]), 5000)", (backends(direct),))
        with pytest.raises(psycopg.OperationalError, match="locks"):
            session.execute(INSERT, ("never",))
    assert (fault.times_fired, items(direct)) == (1, ["tea"])


def test_files_inside_lists_and_dicts_are_rewound_too(db, direct):
    def load(tx, uploads):
        tx.execute(INSERT, (uploads["files"][0].read(),))
        conflict_once(tx)

    db.run(load, {"files": [io.StringIO("whole")]})
    assert items(direct) == ["whole"]


def test_the_drivers_connection_leaves_nothing_for_the_next_caller(db, direct):
    def body(tx):
        connection = getattr(tx.connection, "target", tx.connection)
        connection.row_factory = psycopg.rows.dict_row
        return tx.connection

    kept = db.run(body)
    assert db.fetch_one("SELECT 1") == (1,)
    with pytest.raises(UsageError, match="back to the pool"):
        kept.execute(INSERT, ("no",))
    assert items(direct) == []


def test_a_statement_inside_the_drivers_pipeline_is_refused_once(db, events):
    def body(tx):
        with tx.connection.pipeline():
            tx.execute("SELECT 1")

    with pytest.raises(UsageError, match="pipeline"):
        db.run(body)
    assert events == []
