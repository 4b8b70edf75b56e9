"""What is particular to MySQL and MariaDB. The faults that all databases share are in test_fault_suite.py."""

import contextlib
import re
import threading

import pytest
import sqlalchemy as sa
from apps import MYSQL_APPS, MYSQL_FRAMEWORKS, NATIVE, DjangoApp, matrix
from support import BRIEF, MySQLdb, in_thread, items, of_type, round_trips

from ridethrough import (
    CommitUnknown,
    Key,
    KeyInFlight,
    KeyReused,
    PrimaryLost,
    RetryExhausted,
    Retrying,
    SetupError,
    UsageError,
)
from ridethrough.lab import wait_until
from ridethrough.lab.mysql.node import connect

everywhere = matrix([], MYSQL_APPS)
natively = matrix([], NATIVE)
in_frameworks = matrix([], MYSQL_FRAMEWORKS)
in_sqlalchemy = matrix([], [name for name in MYSQL_FRAMEWORKS if "sqlalchemy" in name])


def insert(item, table="orders"):
    return f"INSERT INTO {table} (item) VALUES ('{item}')"


@pytest.fixture
def other(direct):
    """A plain connection, for holding locks."""
    with connect(direct.url) as connection:
        yield connection.cursor()


@pytest.fixture
def account(server, database, url):
    """Makes a user with these rights, and returns its URL."""

    def account(rights):
        server.primary.query(
            f"DROP USER IF EXISTS {database}; CREATE USER {database} IDENTIFIED BY 'hunter2';"
            f"GRANT {rights} ON {database}.* TO {database}"
        )
        return url.replace(f"root:{server.password}", f"{database}:hunter2")

    return account


def time_out_once(app, other):
    attempts = []

    def body(tx):
        attempts.append(tx.sql(insert("tea")))
        if len(attempts) == 2:
            other.execute("ROLLBACK")
        tx.sql("UPDATE accounts SET balance = 0 WHERE id = 1")

    other.execute("START TRANSACTION; UPDATE accounts SET balance = 1")
    app.transactional(body)
    return len(attempts)


@matrix([], ["blocking", "django-persistent"])
@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_lock_wait_timeout(system, open_app, rolls_back):
    settings = {"innodb_lock_wait_timeout": 1, "innodb_rollback_on_timeout": rolls_back}
    with system.new_cluster(standbys=0, settings=settings) as cluster, connect(cluster.url) as other:
        cluster.primary.query(system.tables)
        assert time_out_once(open_app(cluster.url), other.cursor()) == 2
        assert items(cluster.primary) == ["tea"]


@natively
def test_nowait_is_not_retried(app, other, events):
    other.execute("START TRANSACTION; UPDATE accounts SET balance = 1")
    with pytest.raises(app.error):
        app.transactional(lambda tx: tx.sql("SELECT * FROM accounts FOR UPDATE NOWAIT"))
    assert events == []


@everywhere
def test_an_error_that_undoes_only_its_statement_can_be_caught(app, direct):
    def body(tx):
        tx.sql(insert("tea"))
        with pytest.raises(app.error, match="Duplicate"):
            tx.sql("INSERT INTO accounts VALUES (1, 0)")
        tx.sql(insert("cake"))

    app.transactional(body)
    assert items(direct) == ["tea", "cake"]


@everywhere
def test_nothing_after_a_swallowed_deadlock_is_committed_alone(app, direct, other, events):
    attempts = []

    def body(tx):
        attempts.append(tx.sql(insert("first")))
        tx.sql("UPDATE accounts SET balance = balance + 1 WHERE id = 1")
        if len(attempts) == 1:
            waiting = in_thread(other.execute, "UPDATE accounts SET balance = balance WHERE id = 1")
            wait_until(lambda: waits(direct))
            with pytest.raises(app.error, match="Deadlock"), tx.savepoint():
                tx.sql("UPDATE accounts SET balance = 0 WHERE id = 2")
            waiting.result()
            other.execute("ROLLBACK")
        with contextlib.suppress(Exception):
            tx.sql(insert("second"))

    outweigh(other)
    app.transactional(body)
    assert items(direct) == ["first", "second"] and direct.value("SELECT sum(balance) FROM accounts") == 201
    assert "Deadlock" in str(of_type(events, Retrying)[0].error)


def outweigh(other):
    """Lock the second account, in a transaction too heavy to be a deadlock's victim."""
    heavy = "INSERT INTO orders (item) VALUES " + ", ".join(["('x')"] * 50)
    for sql in ("START TRANSACTION", heavy, "UPDATE accounts SET balance = 5 WHERE id = 2"):
        other.execute(sql)


def waits(direct):
    return direct.value(
        "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'UPDATE%'"
    )


@natively
def test_an_implicit_commit_is_prevented(app, direct):
    with pytest.raises(UsageError, match="cannot be part of a transaction"):
        app.transactional(lambda tx: (tx.sql(insert("tea")), tx.sql("/* tidy */ TRUNCATE accounts")))
    assert items(direct) == [] and direct.value("SELECT count(*) FROM accounts") == 2
    app.autocommit("TRUNCATE accounts")
    assert direct.value("SELECT count(*) FROM accounts") == 0


@in_frameworks
def test_an_implicit_commit_is_noticed(app, direct, relay):
    def body(tx):
        tx.sql(insert("tea"))
        tx.sql("TRUNCATE accounts")
        tx.sql(insert("cake"))
        tx.sql("SELECT 'dropped'")

    fault = relay.drop_request("SELECT 'dropped'")
    with pytest.raises(app.error) as raised:
        app.transactional(body)
    assert (fault.times_fired, items(direct)) == (1, ["tea"])
    assert "is saved" in str(raised.value.__notes__)
    app.transaction(body)
    assert items(direct) == ["tea", "tea", "cake"]


@everywhere
def test_ddl_whose_reply_is_lost_is_unknown(app, direct, relay):
    fault = relay.drop_reply_to("CREATE TABLE other")
    with pytest.raises(CommitUnknown):
        app.autocommit("CREATE TABLE other (a int)")
    assert fault.times_fired == 1 and direct.query("SELECT * FROM other") == []


@everywhere
def test_a_procedure_is_run_again_only_if_it_did_not_commit(app, direct, relay):
    direct.query(f"CREATE PROCEDURE quiet() {insert('quiet')}")
    direct.query(f"CREATE PROCEDURE loud() BEGIN {insert('loud')}; COMMIT; {insert('after')}; END")
    fault = relay.drop_reply_to("CALL quiet")
    app.transactional(lambda tx: tx.sql("CALL quiet()"))
    assert (fault.times_fired, items(direct)) == (1, ["quiet"])

    fault = relay.drop_reply_to("CALL loud")
    with pytest.raises(CommitUnknown, match="procedure committed"):
        app.transactional(lambda tx: tx.sql("CALL loud()"))
    assert (fault.times_fired, items(direct)) == (1, ["quiet", "loud"])

    for run in (app.autocommit, lambda sql: app.transactional(lambda tx: tx.sql(sql))):
        run("CALL loud()")
    app.autocommit(insert("last"))
    assert items(direct)[2:] == ["loud", "after", "loud", "after", "last"]


@everywhere
def test_a_procedure_that_rolls_back_earlier_work_is_noticed(app, direct):
    direct.query("CREATE PROCEDURE undo_all() ROLLBACK")
    with pytest.raises(UsageError, match="procedure rolled back"):
        app.transactional(lambda tx: [tx.sql(each) for each in (insert("a"), "CALL undo_all()", insert("b"))])
    app.transactional(lambda tx: [tx.sql(each) for each in ("CALL undo_all()", insert("c"))])
    assert items(direct) == ["c"]


@everywhere
def test_a_write_to_a_table_that_cannot_roll_back_is_never_run_again(app, direct, relay):
    direct.query(
        """CREATE TABLE log (item text) ENGINE = MyISAM; CREATE TABLE audited (item text);
        CREATE PROCEDURE note(what text) INSERT INTO log VALUES (what);
        CREATE TRIGGER audit BEFORE INSERT ON audited FOR EACH ROW CALL note(NEW.item)"""
    )
    # With GTIDs, MySQL refuses a statement that writes to both kinds of table.
    for number, table in enumerate(["log", "audited" if app.system.name == "mariadb" else "log"], 1):
        for run in (app.autocommit, lambda sql: app.transactional(lambda tx: tx.sql(sql))):
            fault = relay.drop_reply_to(f"INSERT INTO {table}")
            with pytest.raises(CommitUnknown, match="cannot roll back"):
                run(insert("tea", table))
            assert fault.times_fired == 1
        assert direct.value("SELECT count(*) FROM log") == 2 * number
    for failing in (app.system.conflict, "SELECT fail(1969)"):  # the second would halve a chunk
        with pytest.raises(app.error) as raised:
            app.run_batch(lambda tx, _, sql=failing: (tx.sql(insert("tea", "log")), tx.sql(sql)), [1, 2])
        assert "may be saved" in str(raised.value.__notes__)
    fault = relay.drop_reply_to("SELECT count")
    assert app.autocommit("SELECT count(*) FROM log") == [(6,)] and fault.times_fired == 1


@everywhere
def test_a_view_that_writes_is_written_once(app, direct, relay):
    direct.query(
        "CREATE VIEW inner_view AS SELECT place('tea') AS id; CREATE VIEW v AS SELECT * FROM inner_view"
    )
    for run in (app.autocommit, lambda sql: app.transactional(lambda tx: tx.sql(sql))):
        fault = relay.drop_reply_to(app.system.mark)
        run("SELECT * FROM v")
        assert fault.times_fired == 1
    assert items(direct) == ["tea", "tea"]


@everywhere
def test_an_oversized_statement_fails_at_once_and_its_transaction_goes_on(app, direct, events):
    size = direct.value("SELECT @@max_allowed_packet")

    def body(tx):
        tx.sql(insert("tea"))
        with pytest.raises(app.error, match="max_allowed_packet"):
            tx.sql(insert("x" * size))

    app.transactional(body)
    assert (items(direct), events) == (["tea"], [])


@everywhere
def test_a_connection_that_timed_out_idle_is_unnoticed(server, url, open_app, direct, relay, events):
    server.primary.query("SET GLOBAL wait_timeout = 1")
    try:
        app = open_app(url)
        app.autocommit(insert("before"))
    finally:
        server.primary.query("SET GLOBAL wait_timeout = DEFAULT")
    others = "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()"
    relay.silence(new_connections=False)
    wait_until(lambda: not direct.query(others))
    events.clear()
    threading.Timer(0.1, relay.resume).start()  # so that it seems sound when it is taken
    app.transactional(lambda tx: tx.sql(insert("after")))
    assert (items(direct), of_type(events, Retrying)) == (["before", "after"], [])


@everywhere
def test_keys(app, direct, relay):
    held, go = threading.Event(), threading.Event()

    def place(tx, item) -> int:
        order = tx.sql(insert(item))[0][0]
        if item == "slow":
            held.set()
            app.runner.pause(lambda: go.wait(30))
        return order

    fault = relay.drop_reply_to("COMMIT")
    calls = [in_thread(app.keyed, "one", place, "tea") for _ in range(4)]
    assert [call.result() for call in calls] == [direct.value("SELECT id FROM orders")] * 4
    with pytest.raises(KeyReused):
        app.keyed("one", place, "cake")
    for key in ("One", "one ", "\U0001f600" * 255, Key("one", scope="other")):
        app.keyed(key, place, "cake")

    slow = in_thread(app.keyed, "two", place, "slow")
    held.wait(30)
    with pytest.raises(KeyInFlight):
        app.keyed(Key("two", wait=False), place, "slow")
    go.set()
    assert slow.result() == app.keyed(Key("two", wait=False), place, "slow")
    assert (fault.times_fired, items(direct)) == (1, ["tea", *["cake"] * 4, "slow"])
    assert app.autocommit("SELECT @@session.innodb_lock_wait_timeout") == [(50,)]


@everywhere
def test_a_batch_resumes_through_lost_replies(app, direct, relay):
    broken = [7]

    def save(tx, chunk):
        for item in chunk:
            tx.sql(insert(item))
            if item in broken:
                raise KeyError(broken.pop())

    fault = relay.drop_reply_to("COMMIT", times=2)
    with pytest.raises(KeyError):
        app.run_batch(save, range(10), chunk_size=2, key="import")
    for _ in range(2):
        assert app.run_batch(save, range(10), chunk_size=3, key="import") == 10
    assert (fault.times_fired, items(direct)) == (2, list("0123456789"))


@natively
def test_an_account_with_no_right_to_routines_or_to_create(open_app, account, url, direct, relay):
    app = open_app(account("SELECT, INSERT, UPDATE, DELETE"))
    assert app.autocommit("SELECT count(*) FROM accounts") == [(2,)]
    with pytest.raises(SetupError, match="ridethrough install 'm") as raised:
        app.autocommit(insert("no"))
    assert "hunter2" not in str(raised.value)

    open_app(url).autocommit("SELECT 1")  # the owner's first use installs it
    fault = relay.drop_reply_to("COMMIT")
    app.autocommit(insert("tea"))
    assert (fault.times_fired, items(direct)) == (1, ["tea"])

    direct.query("CREATE VIEW hidden AS SELECT item FROM orders")
    reader = open_app(account("SELECT"))
    assert reader.transactional(lambda tx: tx.sql("SELECT * FROM hidden")) == [("tea",)]


@natively
def test_a_commit_in_an_unapplied_relay_log_is_waited_for(cluster, open_app):
    relay, (standby,) = cluster.relay(), cluster.standbys
    app = open_app(cluster.url_via(relay, standby))
    app.autocommit(insert("before"))
    cluster.wait_for_standbys()
    standby.pause_applier()
    fault = relay.hold_reply_to("COMMIT")
    call = in_thread(app.autocommit, insert("tea"))
    fault.wait()
    cluster.primary.kill()
    relay.disconnect()
    standby.configure(read_only=False)
    with pytest.raises(Exception, match="has not applied its relay log"):
        open_app(cluster.url, policy=BRIEF).autocommit("SELECT 1")
    assert not call.done()
    standby.resume_applier()
    call.result()
    assert items(standby) == ["before", "tea"]


@matrix([], ["blocking"])
def test_an_account_that_cannot_see_the_relay_log_still_writes_once(cluster, open_app):
    relay, (standby,) = cluster.relay(), cluster.standbys
    cluster.primary.configure(binlog_format="MIXED")
    cluster.primary.query("CREATE USER app IDENTIFIED BY 'x'; GRANT ALL ON lab.* TO app")
    app = open_app(cluster.url_via(relay, standby).replace(f"root:{cluster.password}", "app:x"))
    app.autocommit(insert("before"))
    cluster.wait_for_standbys()
    standby.pause_applier()
    fault = relay.hold_reply_to("COMMIT")
    call = in_thread(app.autocommit, "UPDATE accounts SET balance = balance + 1 WHERE id = 1")
    fault.wait()
    cluster.primary.kill()
    relay.disconnect()
    standby.configure(read_only=False)
    call.result()
    standby.resume_applier()
    wait_until(lambda: "ridethrough_slot" in str(standby.query("SHOW REPLICA STATUS")) + standby.log())
    assert standby.value("SELECT balance FROM accounts WHERE id = 1") == 101


@matrix([], ["blocking"])
def test_a_replica_that_was_left_writable_is_never_taken_for_the_primary(cluster, open_app):
    open_app(cluster.url).autocommit(insert("before"))
    cluster.wait_for_standbys()
    cluster.standbys[0].configure(read_only=False)
    with pytest.raises(SetupError, match="both are writable"):
        open_app(cluster.url_via(*reversed(cluster.nodes)) + "?connect_timeout=4").autocommit(insert("no"))
    assert [items(node) for node in cluster.nodes] == [["before"]] * 2


@matrix([], ["django-persistent"])
def test_settings_and_the_last_id_outlive_a_replaced_connection(app, direct, relay):
    def body(tx):
        tx.sql("SET time_zone = '+09:00'")
        raise KeyError

    with pytest.raises(KeyError):
        app.transaction(body)  # a rollback does not undo it
    fault = relay.drop_reply_to("COMMIT")
    ((order,),) = app.autocommit(insert("tea"))
    assert app.autocommit("SELECT LAST_INSERT_ID(), @@time_zone") == [(order, "+09:00")]
    assert fault.times_fired == 1


@in_sqlalchemy
def test_a_connection_lost_while_its_mode_is_set(app, direct, relay):
    app.transaction(lambda tx: tx.sql(insert("before")))
    fault = relay.drop_request(re.compile("(?i)^set autocommit ?= ?1"))
    app.autocommit(insert("tea"))
    assert (fault.times_fired, items(direct)) == (1, ["before", "tea"])


@matrix([], ["sqlalchemy-pymysql"])
def test_a_driver_that_refuses_several_statements_still_does(app, direct):
    app.autocommit(insert("a;b"))
    for run in (app.autocommit, lambda sql: app.transaction(lambda tx: tx.sql(sql))):
        with pytest.raises(app.error, match="syntax"):
            run("SELECT 1; DELETE FROM orders")
        run(insert("tea"))
    assert items(direct) == ["a;b", "tea", "tea"]


@in_frameworks
@pytest.mark.parametrize("replaced", [False, True])
def test_set_transaction_in_autocommit_reaches_the_next_statement_only(app, direct, relay, replaced):
    def body(tx):
        tx.sql("SET TRANSACTION READ ONLY -- for the next")
        tx.sql("SELECT 1")
        assert not replaced or relay.disconnect()
        for _ in range(2):  # as unprotected, only a statement that gets as far as a table uses it up
            with pytest.raises(app.error, match="READ ONLY"):
                tx.sql(insert("refused"))  # its table's name is looked up first
        tx.sql("SELECT * FROM orders")
        tx.sql(insert("tea"))

    app.in_autocommit(body)
    assert items(direct) == ["tea"]


@in_sqlalchemy
def test_an_unused_set_transaction_ends_with_the_return_to_the_pool(open_app, url, direct):
    app = open_app(url, engine_options={"isolation_level": "AUTOCOMMIT", "pool_size": 1})

    def on_a_checkout(sql):
        with app.sync_engine.connect() as connection:
            connection.exec_driver_sql(sql)

    for sql in (insert("before"), "SET TRANSACTION READ ONLY", insert("after")):
        app.runner.call(on_a_checkout, sql)
    assert items(direct) == ["before", "after"]


@everywhere
def test_round_trips(app, relay, front_end):
    def trips(run, *args):
        return round_trips(relay, lambda: run(*args))

    if front_end != "django-per-request":
        assert trips(app.transactional, lambda tx: tx.sql(insert("tea"))) == 2
    if not front_end.startswith(("sqlalchemy", "django-per-r")):  # these spend some on their own modes
        assert (trips(app.autocommit, insert("tea")), trips(app.autocommit, "SELECT * FROM orders")) == (2, 1)


@everywhere
def test_a_procedure_that_rolls_back_and_then_fails_is_noticed_even_if_that_is_caught(app, direct):
    direct.query("CREATE PROCEDURE refuse() BEGIN ROLLBACK; SIGNAL SQLSTATE '45000'; END")

    def body(tx):
        tx.sql(insert("debit"))
        with contextlib.suppress(app.error):
            tx.sql("CALL refuse()")
        tx.sql(insert("credit"))

    with pytest.raises(UsageError, match="procedure rolled back"):
        app.transactional(body)
    assert items(direct) == []


@matrix([], ["blocking", "django-persistent"])
def test_a_chunk_or_key_that_a_procedure_half_committed_is_neither_skipped_nor_repeated(app, direct):
    direct.query(f"CREATE PROCEDURE save() BEGIN {insert('half')}; COMMIT; END")

    def work(tx, chunk) -> None:
        tx.sql("CALL save()")
        raise KeyError

    for call in (lambda: app.run_batch(work, [1, 2], 1, key="import"), lambda: app.keyed("one", work, 1)):
        with pytest.raises(KeyError):
            call()
        with pytest.raises((UsageError, KeyInFlight), match="procedure committed"):
            call()
    assert items(direct) == ["half", "half"]


@natively
def test_a_function_that_has_just_been_created_is_known_to_write(app, direct, relay):
    with pytest.raises(app.error, match="does not exist"):
        app.autocommit("SELECT charge()")
    for name in ("charge", "refund"):
        app.autocommit("SELECT 1 AS refund")
        direct.query(f"CREATE FUNCTION {name}() RETURNS int RETURN place('{name}')")
        fault = relay.drop_reply_to(f"SELECT {name}")
        app.autocommit(f"SELECT {name}()")
        assert fault.times_fired == 1
    assert items(direct) == ["charge", "refund"]


@matrix([], ["blocking"])
def test_a_primary_is_refused_after_its_successor_took_the_same_timeline(system, open_app):
    with system.new_cluster(standbys=2, synchronous=False) as cluster:
        cluster.primary.query(system.tables)
        app, (_, second, third) = open_app(cluster.url, policy=BRIEF), cluster.nodes
        app.autocommit(insert("first"))
        cluster.wait_for_standbys()
        third.follow(None)
        cluster.primary.kill()
        for node in (second, third):
            node.promote()
            app.autocommit(insert(node.name))
            node.kill()
        second.start()
        with pytest.raises(RetryExhausted, match="former primary"):
            app.autocommit(insert("no"))
        assert items(second) == ["first", second.name]


@in_sqlalchemy
@pytest.mark.parametrize("first", ["DO begin_order()", "SELECT begin_order()"])
def test_a_deadlock_among_streamed_rows_is_never_reported_as_committed(app, direct, other, first):
    lock = "UPDATE accounts SET balance = 0 WHERE id = 1"
    direct.query(f"CREATE FUNCTION begin_order() RETURNS int BEGIN {lock}; RETURN place('first'); END")
    attempts = []

    def body(session):
        attempts.append(session.execute(sa.text(first)))
        if len(attempts) == 1:
            in_thread(other.execute, "UPDATE accounts SET balance = 5 WHERE id = 1; ROLLBACK")
            wait_until(lambda: waits(direct))
        locking = sa.text("SELECT * FROM accounts ORDER BY id")  # it locks, being serializable
        with contextlib.suppress(app.error):
            session.execute(locking, execution_options={"stream_results": True}).first()
        session.execute(sa.text(insert("second")))

    unbuffered = {"stream_results": True}
    app.with_session(
        lambda session: session.scalar(sa.text("SELECT 1 FOR UPDATE"), execution_options=unbuffered)
    )
    outweigh(other)
    app.with_session(body, isolation="serializable")
    assert (len(attempts), items(direct)) == (2, ["first", "second"])


@matrix([], ["sqlalchemy-pymysql", "sqlalchemy-mysqlclient"])
@pytest.mark.parametrize("raw", ["CALL save()", "INSERT INTO log VALUES ('tea')"])
def test_what_a_raw_cursor_saved_is_not_run_again(app, direct, relay, raw):
    direct.query("CREATE TABLE log (item text) ENGINE = MyISAM")
    direct.query(f"CREATE PROCEDURE save() BEGIN {insert('tea')}; COMMIT; END")

    def body(session):
        session.connection().connection.cursor().execute(raw)
        session.execute(sa.text("SELECT 'dropped'"))

    fault = relay.drop_request("SELECT 'dropped'")
    with pytest.raises(app.error):
        app.with_session(body)
    assert (fault.times_fired, len(items(direct) + direct.query("SELECT * FROM log"))) == (1, 1)


@matrix([], ["sqlalchemy-pymysql", "sqlalchemy-aiomysql", "django-persistent"])
def test_what_works_unprotected_still_does(app, direct, database):
    def locked(tx):
        tx.sql("LOCK TABLES orders WRITE")
        tx.sql(insert("tea"))
        assert direct.query(f"SHOW OPEN TABLES FROM {database} WHERE In_use")

    def counted(tx):
        tx.sql("SET sql_log_bin = 1")  # only outside a transaction
        tx.sql("UPDATE accounts SET balance = 7")
        return tx.sql("SELECT ROW_COUNT()")

    app.transaction(locked)
    app.transaction(lambda tx: tx.sql(insert("cake")))
    app.transaction(lambda tx: tx.sql("UNLOCK TABLES"))
    assert app.transaction(counted) == [(2,)] and items(direct) == ["tea", "cake"]
    with pytest.raises(app.error, match="empty"):
        app.transaction(lambda tx: tx.sql(";"))
    if hasattr(app, "connection"):
        direct.query("CREATE PROCEDURE two() BEGIN SELECT 1; SELECT 2; END")
        with app.connection.cursor() as cursor:
            cursor.callproc("two")
            assert (cursor.fetchall(), cursor.nextset(), cursor.fetchall()) == (((1,),), 1, ((2,),))


@matrix([], ["sqlalchemy-pymysql", "django-persistent"])
def test_without_the_decorator_what_may_be_saved_is_in_doubt(app, direct, relay):
    direct.query(f"CREATE PROCEDURE save() BEGIN {insert('tea')}; COMMIT; END")
    direct.query(f"CREATE PROCEDURE log_error() BEGIN ROLLBACK; {insert('error')}; COMMIT; END")
    for name in ("save", "log_error"):
        relay.drop_request("SELECT 'dropped'")
        with pytest.raises(CommitUnknown):
            app.transaction(lambda tx, name=name: (tx.sql(f"CALL {name}()"), tx.sql("SELECT 'dropped'")))
    fault = relay.drop_reply_to("SET @id")
    app.autocommit("SET @id = place('once')")
    assert (fault.times_fired, items(direct)) == (1, ["tea", "error", "once"])


@matrix([], ["django-persistent"])
def test_in_autocommit_a_half_run_procedure_or_a_locked_write_is_not_taken_for_undone(app, direct, relay):
    refuse = "SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = 1836"
    direct.query(f"CREATE PROCEDURE half() BEGIN {insert('tea')}; {refuse}; END")
    with pytest.raises(app.error) as raised:
        app.autocommit("CALL half()")
    assert "is saved" in str(raised.value.__cause__.__notes__)
    app.autocommit("LOCK TABLES orders WRITE")
    relay.drop_reply_to("INSERT")
    with pytest.raises(CommitUnknown):
        app.autocommit(insert("cake"))
    assert items(direct) == ["tea", "cake"]


@matrix([], ["sqlalchemy-pymysql"])
def test_a_procedure_on_a_raw_cursor_cannot_roll_back_earlier_work_unnoticed(app, direct):
    direct.query("CREATE PROCEDURE undo_all() ROLLBACK")

    def body(session):
        session.execute(sa.text(insert("first")))
        session.connection().connection.cursor().callproc("undo_all")
        session.execute(sa.text(insert("second")))

    with pytest.raises(UsageError, match="procedure rolled back"):
        app.with_session(body)
    assert items(direct) == []


@pytest.mark.parametrize(("system_name", "front_end"), [("mariadb", "django-persistent")])
def test_django_with_unbuffered_cursors(url, direct, front_end):
    options = {"OPTIONS": {"cursorclass": MySQLdb.cursors.SSCursor}}
    with contextlib.closing(DjangoApp(url, options)) as app:
        assert app.autocommit(insert("tea") + " RETURNING id") == [(1,)]
    assert items(direct) == ["tea"]


@matrix([], ["blocking"])
def test_an_administrator_does_not_commit_on_a_primary_made_read_only(cluster, open_app, events):
    app, old = open_app(cluster.url), cluster.primary
    app.autocommit(insert("before"))
    old.configure(read_only=True)
    call = in_thread(app.autocommit, insert("after"))
    wait_until(lambda: of_type(events, PrimaryLost))
    cluster.promote()
    call.result()
    assert (items(old), items(cluster.primary)) == (["before"], ["before", "after"])
