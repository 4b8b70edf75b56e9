"""SQL Server's faults through each front end, on the real pyodbc and whichever ODBC driver is newest.

The server is a scripted endpoint. With RIDETHROUGH_TEST_MSSQL_URL, the tests that take `server` and not
`endpoint` also run against that server, which must accept connections without encryption. They drop and
create the table rt_orders there.
"""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pyodbc
import pytest
import sqlalchemy as sa
from apps import NATIVE, Blocking, SqlalchemyApp
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from support import QUICK, in_thread, of_type
from tds import Endpoint, Relay
from tds.real import RealServer
from tds.tsql import to_sqlite

import ridethrough.sqlalchemy as rts
from ridethrough import (
    AsyncDatabase,
    CommitUnknown,
    DeadlineExceeded,
    PrimaryChanged,
    PrimaryLost,
    RetryExhausted,
    Retrying,
    RetryPolicy,
    Transient,
    UsageError,
    classify,
    deadline,
)
from ridethrough.dialects import sqlserver
from ridethrough.drivers.odbc.address import parse_address
from ridethrough.drivers.odbc.connection import Cursor
from ridethrough.lab import wait_until

REAL = os.environ.get("RIDETHROUGH_TEST_MSSQL_URL")
APPS = NATIVE | {"sqlalchemy": lambda url, **options: SqlalchemyApp(url, "pyodbc", False, **options)}
ERROR = (pyodbc.Error, sa.exc.DBAPIError)
TABLE = "CREATE TABLE rt_orders (id int IDENTITY PRIMARY KEY, item nvarchar(100) NOT NULL UNIQUE)"
INSERT = "INSERT INTO rt_orders (item) VALUES (?)"
SELECT = "SELECT item FROM rt_orders ORDER BY id"
LEVEL = "SELECT transaction_isolation_level FROM sys.dm_exec_sessions WHERE session_id = @@SPID"

everywhere = pytest.mark.parametrize("front_end", APPS)
in_sqlalchemy = pytest.mark.parametrize("front_end", ["sqlalchemy"])


def pytest_generate_tests(metafunc):
    if REAL and "server" in metafunc.fixturenames and "endpoint" not in metafunc.fixturenames:
        metafunc.parametrize("server", ["scripted", "real"], indirect=True)


@pytest.fixture
def server(request, tmp_path):
    is_real = getattr(request, "param", None) == "real"
    with contextlib.nullcontext(RealServer(REAL)) if is_real else Endpoint(tmp_path / "rows") as server:
        server.query("DROP TABLE IF EXISTS rt_orders")
        server.query(TABLE if is_real else to_sqlite(TABLE))
        yield server


@pytest.fixture
def endpoint(server):
    return server


@pytest.fixture
def relay(server):
    with Relay(server.port, server.host) as relay:
        yield relay


@pytest.fixture
def url(server, relay):
    login = f"{quote(server.user, safe='')}:{quote(server.password, safe='')}"
    options = "Encrypt=no&TrustServerCertificate=yes"
    return f"mssql://{login}@127.0.0.1:{relay.port}/{quote(server.database, safe='')}?{options}"


@pytest.fixture
def open_app(front_end, events, relay):
    with contextlib.ExitStack() as opened:
        options = {"policy": QUICK, "on_event": events.append}
        yield lambda url, **more: opened.enter_context(
            contextlib.closing(APPS[front_end](url, **options | more))
        )


def insert(item):
    return f"INSERT INTO rt_orders (item) OUTPUT inserted.id VALUES ('{item}')"


def order(app, *names, level="transactional", **options):
    if level == "autocommit":
        return app.autocommit(insert(*names))
    return getattr(app, level)(lambda tx: [tx.sql(insert(name)) for name in names], **options)


def items(server):
    return [item for (item,) in server.query(SELECT)]


# Connecting


@everywhere
def test_connecting_waits_out_each_kind_of_refusal(app, endpoint, relay):
    faults = [relay.refuse_connections(2), *(endpoint.fail_login(each) for each in (40613, 983, 976, 10928))]
    order(app, "tea")
    assert ([fault.times_fired for fault in faults], items(endpoint)) == ([2, 1, 1, 1, 1], ["tea"])


@everywhere
def test_an_outage_is_waited_out(app, server, relay, events):
    order(app, "before")
    relay.stop()
    call = in_thread(order, app, "during")
    wait_until(lambda: of_type(events, PrimaryLost))
    relay.start()
    call.result()
    assert items(server) == ["before", "during"]


@everywhere
def test_a_wrong_password_or_database_fails_at_once(open_app, url, server):
    patient = RetryPolicy(timeout=3600)
    for wrong in (url.replace("@", "hunter@"), url.replace("?", "_misspelt?")):
        with pytest.raises(ERROR) as raised:
            open_app(wrong, policy=patient).autocommit("SELECT 1")
        assert sqlserver.error_number(raised.value) in (18456, 4060) and "hunter" not in str(raised.value)


@everywhere
def test_a_database_that_has_been_opened_is_waited_for(app, endpoint, relay):
    order(app, "before")
    fault = endpoint.fail_login(4060, times=3)
    relay.disconnect()
    order(app, "after")
    assert (fault.times_fired, items(endpoint)) == (3, ["before", "after"])


@everywhere
def test_a_dead_idle_connection_is_unnoticed(app, server, relay, events):
    levels = ["transactional", "transaction", "autocommit"]
    order(app, "before")
    for level in levels:
        assert relay.disconnect()
        order(app, level, level=level)
    assert (items(server), of_type(events, Retrying)) == (["before", *levels], [])


@everywhere
def test_every_spelling_logs_in(open_app, endpoint, relay):
    endpoint.password = "a;b}c"
    for number, address in enumerate(
        [
            f'Data Source=127.0.0.1,{relay.port};Database=shop;User ID=app;Password="a;b}}c";Encrypt=False',
            f"UID=app;PWD={{a;b}}}}c}};Server=tcp:127.0.0.1,{relay.port};Database=shop;Encrypt=no",
            f"jdbc:sqlserver://127.0.0.1:{relay.port}/shop;user=app;password={{a;b}}}}c}};encrypt=false",
        ]
    ):
        order(open_app(address), number)
        assert "a;b" not in repr(rts.url(address)) and "a%3Bb" not in repr(rts.url(address))
    assert (items(endpoint), {login.database for login in endpoint.logins}) == (["0", "1", "2"], {"shop"})


@everywhere
def test_with_no_database_named_the_login_chooses(open_app, url, endpoint):
    assert open_app(url.replace("/shop", "")).autocommit("SELECT 1") == [(1,)]
    assert {login.database for login in endpoint.logins} == {""}


def test_the_driver_manager_does_not_pool(url):
    program = "import pyodbc, ridethrough, sys; ridethrough.Database(sys.stdin.read()); print(pyodbc.pooling)"
    assert subprocess.check_output([sys.executable, "-c", program], input=url, text=True) == "False\n"


def test_an_abandoned_transaction_is_rolled_back_in_case_odbcinst_forces_pooling(db, endpoint):
    class Interruption(BaseException):
        pass

    def body(tx):
        tx.execute(INSERT, ("tea",))
        raise Interruption

    with pytest.raises(Interruption):
        db.run(body)
    wait_until(lambda: "ROLLBACK" in endpoint.statements)
    assert items(endpoint) == []


# Running again


@everywhere
@pytest.mark.parametrize(
    ("statement", "number"),
    [("second", 1205), ("second", 3960), ("second", 596), ("second", 40197), ("^COMMIT", 41305)],
)
def test_the_whole_transaction_runs_again(app, endpoint, events, statement, number):
    ran = []

    def body(tx):
        tx.sql(insert("first"))
        tx.on_commit(lambda: ran.append(items(endpoint)))
        tx.sql(insert("second"))

    fault = endpoint.fail(re.compile(statement), number)
    app.transactional(body)
    assert (fault.times_fired, ran) == (1, [["first", "second"]])
    assert [sqlserver.error_number(event.error) for event in of_type(events, Retrying)] == [number]


@everywhere
def test_a_connection_lost_before_commit(app, server, relay):
    for arm in (relay.drop_request, relay.drop_reply_to):
        fault = arm(re.compile("second"))
        order(app, f"first {arm.__name__}", f"second {arm.__name__}")
        assert fault.times_fired == 1
    assert [item.split()[0] for item in items(server)] == ["first", "second"] * 2


@everywhere
@pytest.mark.parametrize(
    "row", [1, 2]
)  # FreeTDS reads up to the first row in execute, and Microsoft's does not
def test_a_deadlock_that_arrives_with_a_row(app, endpoint, row):
    def body(tx):
        tx.sql(insert("first"))
        tx.sql(insert("second"))
        with contextlib.suppress(*ERROR):
            tx.sql(SELECT)
        tx.sql(insert("third"))

    fault = endpoint.fail_at_row(SELECT, 1205, row)
    app.transactional(body)
    assert (fault.times_fired, items(endpoint)) == (1, ["first", "second", "third"])
    fault = endpoint.fail_at_row(SELECT, 1205, row)
    assert (len(app.autocommit(SELECT)), fault.times_fired) == (3, 1)


@everywhere
def test_a_deadlock_caught_in_a_savepoint(app, endpoint):
    def body(tx):
        tx.sql(insert("first"))
        with contextlib.suppress(*ERROR), tx.savepoint():
            tx.sql(insert("second"))
        tx.sql(insert("third"))

    fault = endpoint.fail(re.compile("second"), 1205)
    app.transactional(body)
    assert (fault.times_fired, items(endpoint)) == (1, ["first", "second", "third"])


@everywhere
def test_nested_functions_do_not_multiply_retries(app, endpoint):
    def outer(tx):
        runner, app.runner = app.runner, Blocking()  # we are on the app's loop already
        try:
            order(app, "tea")
        finally:
            app.runner = runner

    fault = endpoint.fail("INSERT", 1205, times=100)
    with pytest.raises(RetryExhausted):
        app.transactional(outer)
    assert (fault.times_fired, items(endpoint)) == (6, [])


@everywhere
def test_a_lock_timeout_is_retried_only_once_added(app, endpoint):
    def catches(tx):
        tx.sql(insert("first"))
        with contextlib.suppress(*ERROR):
            tx.sql(insert("second"))

    endpoint.fail(re.compile("second"), 1222)
    with pytest.raises(ERROR, match="1222"):
        order(app, "first", "second")
    fault = endpoint.fail(re.compile("second"), 1222)
    sqlserver.NOT_APPLIED.add(1222)
    try:
        app.transactional(catches)
    finally:
        sqlserver.NOT_APPLIED.discard(1222)
    assert (fault.times_fired, items(endpoint)) == (1, ["first", "second"])


@everywhere
def test_numbers_in_the_users_data_mean_nothing(app, endpoint):
    data = "x (1205) (SQLExecDirectW); [08S01] [Microsoft]certificate (40613) (SQLDriverConnect)"
    fault = endpoint.fail("INSERT", 2627, times=100, detail=data)
    with pytest.raises(ERROR, match="40613") as raised:
        order(app, "tea")
    assert (fault.times_fired, sqlserver.error_number(raised.value), classify(raised.value)) == (
        1,
        2627,
        None,
    )


@pytest.mark.parametrize(
    ("state", "message", "kind"),
    [  # from Microsoft's ODBC Driver 18
        ("40001", "[SQL Server]Transaction was deadlocked. (1205) (SQLFetch)", Transient.NOT_APPLIED),
        ("08S01", "TCP Provider: Error code 0x2746 (10054) (SQLEndTran)", Transient.MAYBE_APPLIED),
        ("HYT00", "Login timeout expired (0) (SQLDriverConnect)", Transient.NOT_APPLIED),
        ("HYT00", "Query timeout expired (0) (SQLExecDirectW)", None),
        ("08001", "Encryption not supported on SQL Server. (20) (SQLDriverConnect)", None),
        ("08001", "SSL Provider: [certificate verify failed] (-1) (SQLDriverConnect)", None),
        ("42000", "[SQL Server]The select list contains more items. (121) (SQLExecDirectW)", None),
    ],
)
def test_microsofts_messages(state, message, kind):
    assert (
        classify(pyodbc.Error(state, f"[{state}] [Microsoft][ODBC Driver 18 for SQL Server]{message}"))
        is kind
    )


# Errors that the body catches, or never sees


@everywhere
def test_an_error_that_undid_one_statement_can_be_caught(app, server):
    def body(tx):
        tx.sql(insert("first"))
        with pytest.raises(ERROR, match="2627"):
            tx.sql(insert("first"))
        with pytest.raises(ERROR, match="8134"), tx.savepoint():
            tx.sql(insert("undone") + "; SELECT 1/0")
        tx.sql(insert("second"))

    app.transactional(body)
    assert items(server) == ["first", "second"]


@everywhere
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_caught_error_that_rolled_back_is_never_reported_as_committed(app, server, goes_on):
    def body(tx):
        tx.sql(insert("first"))
        with contextlib.suppress(*ERROR):
            tx.sql("SET XACT_ABORT ON; SELECT 1/0")
        if goes_on:
            with contextlib.suppress(*ERROR):
                tx.sql(insert("alone"))

    for run in (app.transactional, app.transaction):
        with pytest.raises(ERROR, match="8134"):
            run(body)
    order(app, "afterwards")
    assert items(server) == ["afterwards"]


@everywhere
def test_procedures_that_leave_a_transaction_open_or_roll_it_back(app, endpoint):
    def body(tx, name):
        tx.sql(insert(name))
        with contextlib.suppress(*ERROR), tx.savepoint():
            tx.sql(f"EXEC {name}")

    endpoint.procedures = {"left_open": ["BEGIN TRAN", insert("undone")], "rolls_back": ["ROLLBACK"]}
    app.transactional(lambda tx: body(tx, "left_open"))
    assert items(endpoint) == ["left_open"]
    with pytest.raises(ERROR, match="266"):
        app.transactional(lambda tx: body(tx, "rolls_back"))
    assert items(endpoint) == ["left_open"]


@everywhere
def test_a_procedure_cannot_end_its_callers_transaction_unnoticed(app, endpoint, relay):
    endpoint.procedures = {"commits": [insert("no"), "COMMIT"], "restarts": ["ROLLBACK", "BEGIN TRAN"]}
    fault = relay.drop_reply_to("EXEC commits")
    for name in endpoint.procedures:
        with pytest.raises(ERROR, match="266"):
            app.transactional(lambda tx, name=name: (tx.sql(insert("first")), tx.sql(f"EXEC {name}")))
    assert (fault.times_fired, items(endpoint)) == (1, [])


@everywhere
def test_an_error_in_a_later_result_fails_the_transaction(app, server):
    def body(tx):
        with pytest.raises(ERROR, match="8134"):
            tx.sql(f"{insert('first')}; SELECT 1; SELECT 1/0; {insert('second')}")

    with pytest.raises(ERROR, match="8134"):
        app.transactional(body)
    assert items(server) == []


@everywhere
def test_a_long_batch_is_read_to_its_end(app, server):
    batch = ";".join(f"INSERT INTO rt_orders (item) VALUES ('{number}')" for number in range(1500))
    app.transactional(lambda tx: tx.sql(batch))
    assert len(items(server)) == 1500


# A commit in doubt


@everywhere
def test_a_lost_reply_to_a_writes_commit_is_unknown(app, server, relay):
    for level in ("transactional", "transaction"):
        fault = relay.drop_reply_to("COMMIT")
        with pytest.raises(CommitUnknown) as raised:
            order(app, level, level=level)
        assert (fault.times_fired, raised.value.token) == (1, None)
    assert items(server) == ["transactional", "transaction"]


@everywhere
@pytest.mark.parametrize("number", [40197, 983, 50000])
def test_an_error_from_commit_that_proves_nothing_is_unknown(app, endpoint, number):
    fault = endpoint.fail_after("COMMIT", number)
    with pytest.raises(CommitUnknown):
        order(app, "tea")
    assert (fault.times_fired, items(endpoint)) == (1, ["tea"])


@everywhere
def test_a_unique_key_and_idempotent_write_once(app, server, relay):
    for arm in (relay.drop_reply_to, relay.drop_request):
        key, fault = arm.__name__, arm("COMMIT")

        def body(tx, key=key):
            if not tx.sql(f"SELECT id FROM rt_orders WITH (UPDLOCK, HOLDLOCK) WHERE item = '{key}'"):
                tx.sql(insert(key))

        app.transactional(body, idempotent=True)
        assert fault.times_fired == 1
    assert items(server) == ["drop_reply_to", "drop_request"]


@everywhere
def test_reads_run_again_wherever_the_reply_is_lost(app, relay):
    order(app, "tea")
    faults = [relay.drop_reply_to(SELECT), relay.drop_reply_to("COMMIT")]
    assert app.transactional(lambda tx: tx.sql(SELECT)) == [("tea",)]
    faults.append(relay.drop_reply_to(SELECT))
    assert app.autocommit(SELECT) == [("tea",)]
    assert [fault.times_fired for fault in faults] == [1, 1, 1]


@everywhere
def test_keys_are_refused_with_the_reason(app, server):
    def body(tx) -> None:
        tx.sql(insert("tea"))

    with pytest.raises(UsageError, match="unique key column"):
        app.keyed("order-1", body)
    assert items(server) == []


# Availability groups


@everywhere
@pytest.mark.parametrize("number", [3906, 976])
def test_a_demoted_replica_is_left(app, endpoint, relay, events, number):
    order(app, "before")
    endpoint.read_only = True
    fault = endpoint.fail("INSERT", number, times=100)
    call = in_thread(order, app, "after")
    wait_until(lambda: of_type(events, PrimaryLost))
    with Endpoint(endpoint.path, name="promoted") as promoted:
        relay.target = promoted.port
        call.result()
    assert (fault.times_fired, items(endpoint)) == (1, ["before", "after"])
    assert len(of_type(events, PrimaryChanged)) == 1


@everywhere
def test_a_write_with_read_only_intent_is_not_retried(open_app, url, endpoint, events):
    endpoint.read_only = True
    app = open_app(url + "&ApplicationIntent=ReadOnly")
    assert app.autocommit(SELECT) == []
    with pytest.raises(ERROR, match="3906"):
        order(app, "tea")
    assert events == [] and all(login.read_only_intent for login in endpoint.logins)


# Time


@everywhere
def test_a_deadline_on_a_silent_network(app, server, relay):
    def body(tx):
        tx.sql(insert("no"))
        relay.silence()
        tx.sql("SELECT 1")

    order(app, "before")
    with deadline(0.5), pytest.raises(DeadlineExceeded):
        app.transactional(body)
    with deadline(0.2), pytest.raises(DeadlineExceeded):  # now it is the login that gets no answer
        order(app, "never")
    relay.resume()
    order(app, "after")
    assert items(server) == ["before", "after"]


@everywhere
def test_a_deadline_stops_the_statement_and_frees_its_locks(app, server):
    order(app, "before")
    with deadline(0.3), pytest.raises(DeadlineExceeded):
        app.transactional(lambda tx: (tx.sql(insert("tea")), tx.sql("WAITFOR DELAY '00:10:00'")))
    order(app, "tea")
    assert items(server) == ["before", "tea"]


@everywhere
def test_a_deadline_after_commit_was_sent_is_unknown(app, server, relay):
    order(app, "before")
    fault = relay.hold_reply_to("COMMIT")
    with deadline(0.5), pytest.raises(CommitUnknown):
        order(app, "tea")
    assert (fault.times_fired, items(server)) == (1, ["before", "tea"])


def test_a_cancelled_task_leaves_at_once_and_commits_nothing(url, server, relay):
    async def main():
        async with AsyncDatabase(url, pool_size=1) as db:
            task = asyncio.create_task(db.execute(INSERT, ("tea",)))
            await asyncio.to_thread(fault.wait)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            fault.release()
            await db.execute(INSERT, ("tea",))

    fault = relay.hold_reply_to("INSERT")
    asyncio.run(main())
    assert items(server) == ["tea"]


# Modes and session state


@everywhere
def test_isolation_holds_on_a_rerun_and_ends_with_its_transaction(app, relay):
    fault = relay.drop_reply_to(LEVEL)
    assert app.transactional(lambda tx: tx.sql(LEVEL), isolation="serializable") == [(4,)]
    assert (app.autocommit(LEVEL), fault.times_fired) == ([(2,)], 1)


@everywhere
def test_read_only_refuses_a_write(app, server):
    assert app.transactional(lambda tx: tx.sql(SELECT), read_only=True) == []
    with pytest.raises(UsageError, match="read_only"):
        order(app, "tea", read_only=True)
    assert items(server) == []


def test_set_up_runs_on_each_connection_and_a_batchs_options_end_with_it(open_db, url, relay):
    db = open_db(url, on_connect=lambda each: each.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
    for item in ("first", "second"):
        db.execute("SET NOCOUNT ON; DELETE FROM rt_orders")
        assert (db.execute(INSERT, (item,)).rowcount, db.fetch_value(LEVEL)) == (1, 3)
        assert relay.disconnect()


def test_session_state_needs_a_session_which_is_never_swapped(db, relay):
    with pytest.raises(UsageError, match="SET LOCK_TIMEOUT"):
        db.execute("SET LOCK_TIMEOUT 100")
    with db.session() as session:
        session.execute("SET LOCK_TIMEOUT 100")
        assert relay.disconnect()
        with pytest.raises(pyodbc.Error):
            session.fetch_value("SELECT 1")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select [update], 'it''s; delete', @commit, t.[a]]insert] from t -- exec", "is_query"),
        ("/* /* */ ' */ WITH x AS (SELECT 1 a) SELECT * FROM x OPTION (USE HINT('a'));", "is_query"),
        ("/* /* */ ' */ SELECT 1 DELETE t", "writes is_script"),
        ("SELECT 1UPDATE t SET a = 1", "writes is_script"),
        ("SELECT NEXT VALUE FOR s", "writes is_script"),
        ("place_order 1", "writes is_script"),
        ("{CALL place_order(?)}", "writes is_script"),
        ("INSERT INTO t VALUES (?); select scope_identity()", "writes"),
        ("UPDATE t SET language = 'a', rowcount_ = 1 FROM t JOIN u ON 1 = 1", "writes"),
        ("SELECT 1 COMMIT", "controls_transaction"),
        ("IF 1 = 1 BEGIN SELECT CASE WHEN 1 = 1 THEN 1 END END", ""),
        ("ROLLBACK TRANSACTION sa_savepoint_1", "undoes"),
        ("CREATE OR ALTER PROC p AS BEGIN TRAN SET NOCOUNT ON COMMIT", "writes"),
        ("ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON", "writes is_script commits"),
        ("ALTER TABLE t ADD a int REFERENCES u ON DELETE SET NULL ON UPDATE CASCADE", "writes is_script"),
        ("USE other", "session_state"),
        ("SELECT 1 SET ANSI_NULLS OFF", "is_query session_state"),
        ("SELECT a INTO #t FROM t", "writes is_script session_state"),
        ("CREATE TABLE #t (a int) INSERT INTO #t VALUES (1) DROP TABLE #t", "writes is_script"),
        ("EXEC sp_getapplock 'a', 'Exclusive', 'Session'", "writes is_script session_state"),
        ("EXEC sp_getapplock 'a', 'Exclusive'", "writes is_script"),
    ],
)
def test_what_a_batch_does(sql, expected):
    text = sqlserver.SQLSERVER.read_text(sql.encode())
    assert {name for name, value in text._asdict().items() if value} == set(expected.split())


# Database's other calls


def test_a_read_takes_one_round_trip_and_a_write_three(db, relay):
    def round_trips(call):
        before = relay.round_trips
        call()
        return relay.round_trips - before

    db.execute(insert("first"))
    wait_until(lambda: round_trips(lambda: db.fetch_all(SELECT)) == 1)  # once the prober has finished
    wait_until(lambda: round_trips(lambda: db.execute("DELETE FROM rt_orders")) == 3)


def test_many_rows_are_all_saved_or_none(db, server, relay):
    fault = relay.drop_reply_to("INSERT")
    assert db.insert_many("rt_orders", ["item"], ((f"a{n}",) for n in range(1200))).rowcount == 1200
    assert db.execute_many(INSERT, [("b",), ("c",)]).rowcount == 2
    with pytest.raises(pyodbc.IntegrityError):
        db.execute_many(INSERT, [("d",), ("b",)])
    assert db.run_batch(lambda tx, chunk: tx.execute_many(INSERT, chunk), [("e",), ("f",)], chunk_size=1) == 2
    assert (fault.times_fired, items(server)[1200:]) == (1, ["b", "c", "e", "f"])


def test_streams(db, endpoint):
    def copy_some(tx):
        for count, (item,) in enumerate(tx.stream(SELECT), 1):
            if count == 1:
                tx.execute(INSERT, (item + " again",))
        return count

    def leave_early(tx):
        tx.execute(INSERT, ("last",))
        next(iter(tx.stream(SELECT)))

    db.insert_many("rt_orders", ["item"], [(str(number),) for number in range(1100)])
    faults = [endpoint.fail_at_row(SELECT, 1205, 2)]
    assert len(list(db.stream(SELECT))) == 1100
    faults.append(endpoint.fail_at_row(SELECT, 1205, 1050))
    assert db.run(copy_some) == 1100
    faults.append(endpoint.fail_at_row(SELECT, 1205, 1050))
    db.run(leave_early)
    assert ([fault.times_fired for fault in faults], items(endpoint)[1100:]) == (
        [1, 1, 1],
        ["0 again", "last"],
    )


def test_the_lent_connection_is_inside_the_transaction(db, endpoint, relay):
    def body(tx):
        cursor = tx.connection.cursor()
        cursor.execute(INSERT, "first")
        with contextlib.suppress(pyodbc.Error):
            cursor.executemany(INSERT, [("second",), ("third",)])
        return cursor.execute(SELECT).fetchone().item

    def commits(tx):
        tx.connection.execute(INSERT, "early")
        with pytest.raises(UsageError):
            tx.connection.commit()

    fault = endpoint.fail("INSERT", 1205)
    assert (db.run(body), fault.times_fired) == ("first", 1)
    with pytest.raises(UsageError):
        db.run(commits)
    relay.drop_reply_to("COMMIT")
    with pytest.raises(CommitUnknown):
        db.run(lambda tx: tx.connection.execute(INSERT, "fourth"))
    assert items(endpoint) == ["first", "second", "third", "fourth"]


# SQLAlchemy's other ways


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "rt_orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str] = mapped_column(sa.Unicode(100))


@in_sqlalchemy
def test_the_orm(app, endpoint, relay):
    def place(session):
        session.add(new := Order(item="thé"))
        session.flush()
        return new.id, session.scalars(sa.select(Order.item).order_by(Order.id)).all()

    order(app, "before")
    assert relay.disconnect()
    fault = endpoint.fail_at_row("SELECT rt_orders.item", 1205, 2)
    assert (app.with_session(place), fault.times_fired) == ((2, ["before", "thé"]), 1)
    with app.engine.begin() as connection:
        keyed_by_a_second_result = sa.Table(
            "rt_orders",
            sa.MetaData(),
            *(each._copy() for each in Order.__table__.c),
            implicit_returning=False,
        )
        assert connection.execute(keyed_by_a_second_result.insert(), {"item": "x"}).inserted_primary_key == (
            3,
        )


@in_sqlalchemy
def test_work_on_the_raw_connection_is_committed_and_counts_as_a_write(app, server, relay):
    def body(session):
        session.execute(sa.text(SELECT))
        session.connection().connection.cursor().execute(INSERT, "third")

    with app.engine.begin() as connection:
        connection.connection.cursor().execute(INSERT, "first")
    with contextlib.closing(app.engine.raw_connection()) as raw:
        raw.cursor().execute(INSERT, "second")
        raw.commit()
        raw.cursor().execute(INSERT, "never committed")
    fault = relay.drop_reply_to("COMMIT")
    with pytest.raises(CommitUnknown):
        app.with_session(body)
    assert (fault.times_fired, items(server)) == (1, ["first", "second", "third"])


@in_sqlalchemy
def test_a_function_that_committed_on_the_raw_connection_does_not_run_again(app, endpoint, relay):
    def body(session, item):
        raw = session.connection().connection
        raw.cursor().execute(INSERT, item)
        raw.commit()
        raw.cursor().execute(SELECT)

    endpoint.fail(SELECT, 1205)
    with pytest.raises(pyodbc.Error, match="1205"):
        app.with_session(body, "first")
    relay.drop_reply_to("COMMIT")
    with pytest.raises(CommitUnknown):
        app.with_session(body, "second")
    assert items(endpoint) == ["first", "second"]


@in_sqlalchemy
def test_the_programs_own_begin_and_commit(app, server):
    with app.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for sql in ("BEGIN TRAN", insert("undone"), "ROLLBACK", "BEGIN TRAN", insert("first"), "COMMIT"):
            connection.exec_driver_sql(sql)
        connection.exec_driver_sql(insert("second"))
    app.transaction(lambda tx: (tx.sql(f"BEGIN TRAN; {insert('third')}; COMMIT"), tx.sql(insert("fourth"))))
    assert items(server) == ["first", "second", "third", "fourth"]


@in_sqlalchemy
def test_given_ids_survive_faults_while_identity_insert_is_on(app, endpoint, relay):
    faults = [relay.drop_reply_to("INSERT"), endpoint.fail("INSERT", 1205, times=2)]
    app.with_session(lambda session: session.add(Order(id=7, item="tea")))
    assert ([each.times_fired for each in faults], endpoint.query("SELECT id FROM rt_orders")) == (
        [1, 2],
        [(7,)],
    )
    assert not any("IDENTITY_INSERT" in session.switches for session in list(endpoint.sessions))


@in_sqlalchemy
def test_a_first_statement_keeps_its_parameters_types_on_a_new_connection(app, relay, monkeypatch):
    order(app, "before")
    sizes, set_sizes = [], Cursor._with_sizes
    monkeypatch.setattr(
        Cursor, "_with_sizes", lambda *args: sizes.append(args[0].input_sizes) or set_sizes(*args)
    )
    relay.drop_reply_to("SELECT rt_orders.id")
    assert app.with_session(lambda session: session.scalar(sa.select(Order.id).filter_by(item="before"))) == 1
    assert len(sizes) == 2 and sizes[0] == sizes[1]


@in_sqlalchemy
@pytest.mark.parametrize("question", ["ProductVersion", "test max support"])
def test_a_connection_lost_during_sqlalchemys_first_questions(app, server, relay, question):
    fault = relay.drop_request(re.compile(question))
    order(app, "tea")
    assert (fault.times_fired, items(server), app.engine.dialect._supports_nvarchar_max) == (1, ["tea"], True)


@in_sqlalchemy
def test_autocommit_never_repeats_what_may_be_saved(app, endpoint, relay):
    fault = endpoint.fail("INSERT", 1205)
    order(app, "atomic", level="autocommit")
    lost = relay.drop_reply_to("INSERT")
    with pytest.raises(CommitUnknown):
        order(app, "lost", level="autocommit")
    with app.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        endpoint.fail(re.compile("second"), 1205)
        with pytest.raises(sa.exc.DBAPIError, match="1205"):
            connection.exec_driver_sql(f"{insert('first')}; {insert('second')}")
        endpoint.let_through("INSERT")
        endpoint.fail("INSERT", 1205)
        with pytest.raises(sa.exc.DBAPIError, match="1205"):
            connection.exec_driver_sql(INSERT, [("one",), ("two",)])
    assert (fault.times_fired, lost.times_fired, items(endpoint)) == (
        1,
        1,
        ["atomic", "lost", "first", "one"],
    )


@in_sqlalchemy
def test_a_level_survives_a_replaced_connection_and_other_state_forbids_one(app, relay):
    order(app, "before")
    assert relay.disconnect()
    with app.engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        assert connection.exec_driver_sql(LEVEL).scalar() == 3
        connection.exec_driver_sql("SET LOCK_TIMEOUT 100")
        connection.commit()
        assert relay.disconnect()
        with pytest.raises(sa.exc.DBAPIError):
            connection.exec_driver_sql("SELECT 1")
    assert app.autocommit(LEVEL) == [(2,)]


@pytest.mark.parametrize("through", ["url", "odbc_connect", "creator", "do_connect"])
def test_engines_as_people_make_them(url, server, relay, through):
    address = parse_address(url)
    string = address.connection_string
    engine = {
        "url": lambda: sa.create_engine(f"{url}&driver={address.keywords['Driver']}", pool_pre_ping=True),
        "odbc_connect": lambda: sa.create_engine(f"mssql+pyodbc:///?odbc_connect={quote(string)}"),
        "creator": lambda: sa.create_engine("mssql+pyodbc://", creator=lambda: pyodbc.connect(string)),
        "do_connect": lambda: sa.create_engine("mssql+pyodbc://"),
    }[through]()
    if through == "do_connect":
        sa.event.listen(engine, "do_connect", lambda _, __, args, params: args.__setitem__(0, string))
    fault = relay.drop_request(re.compile("second"))

    @rts.transactional(rts.protect(engine, policy=QUICK))
    def place(connection):
        connection.exec_driver_sql(insert("first"))
        connection.exec_driver_sql(insert("second"))

    place()
    engine.dispose()
    assert (fault.times_fired, items(server)) == (1, ["first", "second"])


def test_the_manuals_examples(url, endpoint, relay):
    page = (Path(__file__).parent.parent / "docs" / "sqlserver.md").read_text()
    program = "\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL))
    endpoint.query("CREATE TABLE orders (id INTEGER PRIMARY KEY, request_key text UNIQUE, item text)")
    fault = relay.drop_reply_to("COMMIT")
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"DATABASE_URL": url}, check=True)
    assert (fault.times_fired, endpoint.query("SELECT item FROM orders")) == (1, [("tea",)])
