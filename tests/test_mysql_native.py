"""Database and AsyncDatabase on MySQL and MariaDB: statements, bulk writes, sessions and logins."""

import asyncio
import contextlib
import os
import socket
import struct
import threading
from datetime import datetime, timedelta
from decimal import Decimal

import pymysql
import pytest
import trustme
from support import in_thread, items

import ridethrough
from ridethrough import NO_RETRY, RetryExhausted, UsageError
from ridethrough.engine import ledger, slots
from ridethrough.lab import wait_until

pytestmark = pytest.mark.parametrize("system_name", ["mariadb", "mysql"])

INSERT = "INSERT INTO orders (item) VALUES (%s)"


def test_statements_are_the_drivers(db, direct):
    text = "100% it's \\ \"; -- \U0001f600"
    assert db.execute(INSERT, (text,)) == ridethrough.Result(1, 1)
    assert db.fetch_all("SELECT id, item FROM orders WHERE item = %(item)s;", {"item": text}) == [(1, text)]
    assert db.fetch_one("SELECT 1.50 AS price -- note", row_factory=dict) == {"price": Decimal("1.50")}
    assert db.fetch_value("SELECT item FROM orders WHERE FALSE") is None
    assert db.fetch_value("SELECT place('a') /* why */ ; ") == 2
    with pytest.raises((TypeError, pymysql.ProgrammingError)):
        db.execute(INSERT, ())
    with pytest.raises(UsageError, match="no rows"):
        db.fetch_all(INSERT, ("no",))
    assert items(direct) == [text, "a"]


def test_values_arrive_as_they_do_through_pymysql(db, direct):
    direct.query("CREATE TABLE files (id int PRIMARY KEY, data blob)")
    blobs = [b"", bytes(range(256)), bytearray(b"\xbf' OR 1 -- \\")]
    db.insert_many("files", ["id", "data"], enumerate(blobs))
    db.execute_many("INSERT INTO files VALUES (%s, %s)", enumerate(blobs, 3))
    db.run(lambda tx: [tx.queue("INSERT INTO files VALUES (%s, %s)", row) for row in enumerate(blobs, 6)])
    assert direct.query("SELECT data FROM files ORDER BY id") == [(blob,) for blob in blobs] * 3
    assert db.fetch_all("SELECT id FROM files WHERE id IN %s AND data IN %s", ([1, 3], tuple(blobs))) == [
        (1,),
        (3,),
    ]
    now = datetime(2020, 2, 29, 1, 2, 3, 4)
    values = (None, True, 2**63, 0.1, Decimal("-1.50"), "\\'", now, now.date(), now.time(), -timedelta(1, 5))
    echo = "SELECT " + ", ".join(["%s"] * len(values))
    assert db.fetch_all(echo, values) == direct.query(echo, values)


def test_an_error_among_unread_results_fails_the_transaction(db, direct):
    script = "INSERT INTO orders (item) VALUES ('no'); SELECT 1; SELECT * FROM missing"
    for run in (db.execute, lambda sql: db.run(lambda tx: tx.execute(sql))):
        with pytest.raises(pymysql.ProgrammingError, match="missing"):
            run(script)

    def swallows(tx):
        with contextlib.suppress(pymysql.Error):
            tx.connection.cursor().execute(script)

    with pytest.raises(pymysql.ProgrammingError, match="missing"):
        db.run(swallows)
    assert items(direct) == []
    assert db.execute_many(INSERT, ((n,) for n in range(12_000))).rowcount == len(items(direct)) == 12_000


def test_bulk_writes_rerun_whole(db, direct, relay):
    direct.query(
        "CREATE TABLE `st%ock` (id int AUTO_INCREMENT PRIMARY KEY, sku char(9) UNIQUE, n int UNIQUE)"
    )
    fault = relay.drop_request("COMMIT", times=2)
    assert db.insert_many("orders", ["item"], (("x" * 9000,) for _ in range(1200))).rowcount == 1200
    ids = db.insert_many("st%ock", ["sku", "n"], [(f"s{n}", n) for n in range(250)], returning="id")
    assert ids == [id for (id,) in direct.query("SELECT id FROM `st%ock` ORDER BY n")]
    assert (fault.times_fired, len(items(direct))) == (2, 1200)

    rows = [("new", 900), ("s3", 901), ("new", 902)]
    first, second, third = db.upsert_many("st%ock", ["sku", "n"], rows, conflict="sku", returning=["id", "n"])
    assert (second, third) == ((ids[3], 901), (first[0], 902))
    assert db.upsert_many("st%ock", ["sku", "n"], [("s4", 903), ("s5", 5)], conflict="sku").rowcount == 2
    with pytest.raises(pymysql.IntegrityError, match="other than"):
        db.upsert_many("st%ock", ["sku", "n"], [("stranger", 7)], conflict="sku")
    with pytest.raises(UsageError, match="unique key"):
        db.upsert_many("st%ock", ["sku", "n"], [("s1", 1)], conflict=["sku", "n"])
    assert direct.query("SELECT sku FROM `st%ock` WHERE n IN (7, 903) ORDER BY n") == [("s7",), ("s4",)]


def test_streams(db, direct, relay):
    db.insert_many("orders", ["item"], [(n,) for n in range(2500)])
    query = "SELECT item FROM orders WHERE id <= 2500 ORDER BY id"
    fault = relay.drop_reply_to("SELECT item")
    assert [item for (item,) in db.stream(query)] == items(direct) and fault.times_fired == 1

    def copy_some(tx):
        return [tx.execute(INSERT, row) for row in tx.stream(query) if row[0].endswith("00")]

    assert len(db.run(copy_some)) == 24
    rows = db.stream(query)
    next(rows)
    rows.close() if hasattr(rows.__class__, "close") else rows.aclose()
    assert list(db.stream("SELECT place('once')")) == [(direct.value("SELECT max(id) FROM orders"),)]
    assert len(items(direct)) == 2525


def test_the_drivers_connection_is_inside_the_transaction(db, direct, relay):
    kept = []

    def body(tx, ending):
        kept.append(tx.connection)
        with kept[-1].cursor() as cursor:
            cursor.execute(INSERT, ("tea",))
            with contextlib.suppress(UsageError):
                ending(kept[-1], cursor)

    with pytest.raises(UsageError, match="Nothing was committed"):
        db.run(body, lambda connection, cursor: connection.commit())
    fault = relay.drop_reply_to("COMMIT")
    db.run(body, lambda connection, cursor: cursor.execute("COMMIT"))
    assert (fault.times_fired, items(direct)) == (1, ["tea"])
    with pytest.raises(KeyError):
        db.run(lambda tx: (body(tx, lambda connection, cursor: connection.begin()), {}[0]))
    assert items(direct) == ["tea"]
    db.run(body, lambda connection, cursor: None)
    with pytest.raises(UsageError, match="back to the pool"):
        kept[-1].cursor().execute(INSERT, ("no",))


def test_set_up_runs_on_every_connection_and_lasting_state_needs_a_session(open_db, url, relay, request):
    settings = "SET autocommit = 0, time_zone = '+09:00'"
    db = open_db(url, on_connect=lambda connection: connection.query(settings))
    for _ in range(2):
        db.execute(INSERT, ("tea",))
        assert db.fetch_one("SELECT @@autocommit, @@time_zone") == (0, "+09:00")
        relay.disconnect()
    for statement in (
        "SET names latin1",
        "USE mysql",
        "SELECT GET_LOCK('a', 0)",
        "CREATE TEMPORARY TABLE t (a int)",
    ):
        with pytest.raises(UsageError, match="session"):
            db.execute(statement)
    with db.session() as session:
        database = session.fetch_value("SELECT DATABASE()")
        session.execute("USE mysql")
        session.execute(f"INSERT INTO {database}.orders (item) VALUES ('cake')")
    assert db.fetch_value("SELECT count(*) FROM orders") == 3


def test_a_statement_that_a_deadline_ends_is_stopped_on_the_server(db, direct):
    sleeping = "SELECT count(*) FROM information_schema.processlist WHERE info LIKE 'SELECT BENCH%'"
    db.execute("SELECT 1")
    with ridethrough.deadline(0.5), pytest.raises(ridethrough.DeadlineExceeded):
        db.execute("SELECT BENCHMARK(9999999999, SHA2(RAND(), 256))")
    assert direct.value(sleeping) == 1
    db.execute("SELECT 1")
    wait_until(lambda: not direct.value(sleeping))


@pytest.mark.parametrize("sessions", [1, 8])
def test_the_ledger_is_tidied_while_a_slot_is_in_use(db, direct, open_db, sessions):
    def write_in_each(count):
        if count:
            db.run(lambda tx: (tx.execute(INSERT, ("tea",)), in_thread(write_in_each, count - 1).result()))

    other = open_db(direct.url)
    other.execute(INSERT, ("other",))
    ((in_use,),) = direct.query("SELECT id FROM ridethrough_slot")
    write_in_each(sessions)
    assert direct.value("SELECT count(*) FROM ridethrough_slot") == sessions + 1
    direct.query("INSERT INTO ridethrough_request VALUES ('', '', 'expired', '', '', 1, '')")

    def close_meanwhile(tx):
        tx.execute("SELECT n FROM ridethrough_slot WHERE id = %s AND is_open = 1 FOR UPDATE", (in_use,))
        db.close()

    other.run(close_meanwhile)
    assert direct.query("SELECT id FROM ridethrough_slot") == [(in_use,)]
    assert direct.query("SELECT name FROM ridethrough_request") == []


def test_tidying_that_meets_a_lock_leaves_the_session_as_it_was(db, direct, open_db, monkeypatch, caplog):
    monkeypatch.setattr(slots, "_COMMITS_PER_SLOT", 1)
    monkeypatch.setattr(ledger, "_TIDY_AT_MOST_EVERY", 0)
    db.execute(INSERT, ("tea",))
    look = "SELECT CONNECTION_ID(), @@innodb_lock_wait_timeout, count(*) FROM orders"
    session, patience, _ = db.fetch_one(look)

    def look_meanwhile(tx):
        tx.execute("SELECT n FROM ridethrough_slot FOR UPDATE")
        monkeypatch.setattr(slots, "_KEEP_RETIRED", 0)
        with caplog.at_level("DEBUG", "ridethrough"):
            db.fetch_one(look)

    open_db(direct.url).run(look_meanwhile)
    assert "chore was refused" in caplog.text
    direct.query(INSERT, ("more",))
    assert db.fetch_one(look) == (session, patience, 2)


def test_a_late_commit_is_barred_and_a_purge_gives_unknown(db, direct, relay, url, monkeypatch):
    from ridethrough.dialects.mysql import MySQL

    monkeypatch.setattr(MySQL, "evict", lambda self, orphans: [])
    for _ in range(2):  # on a new slot, and then on a used one
        fault = relay.hold_request("COMMIT", disconnect=True)
        with pytest.raises(RetryExhausted):
            db.execute(INSERT, ("late",), policy=NO_RETRY)
        fault.release()
        wait_until(lambda: not direct.query("DO SLEEP(0.11); SELECT 1 FROM information_schema.innodb_trx"))
        db.execute(INSERT, ("tea",))
    assert items(direct) == ["tea", "tea"]

    ledger = direct.value("SELECT ledger FROM ridethrough_ledger").decode()
    (slot,) = direct.query("SELECT LOWER(HEX(id)) FROM ridethrough_slot WHERE is_open")[0]
    assert db.resolve(f"rt1.{slot}.1.1.{ledger}") is True
    direct.query("DO SLEEP(0.01);" + MySQL("").purge(0).sql.decode())
    for token in (f"rt1.{slot}.1.1.{ledger}", f"rt1.{'f' * 32}.1.1.another"):
        with pytest.raises(ridethrough.CommitUnknown):
            db.resolve(token)


def test_closing_deletes_the_slots_and_expired_keys(db, direct):
    db.run(
        lambda tx: tx.execute(INSERT, ("tea",)).rowcount, key=ridethrough.Key("k", keep=0.001), fingerprint=1
    )
    threading.Event().wait(0.01)
    db.close()
    left = "SELECT (SELECT count(*) FROM ridethrough_slot) + (SELECT count(*) FROM ridethrough_request)"
    assert direct.value(left) == 0


def test_hopeless_logins_fail_at_once(open_db, url, server, database):
    for wrong, code in (
        (url.replace(server.password, "hunter2"), 1045),
        (url.replace(database, "missing"), 1049),
    ):
        with pytest.raises(pymysql.OperationalError) as raised:
            open_db(wrong).execute("SELECT 1")
        assert raised.value.args[0] == code and "hunter2" not in str(raised.value)
    with pytest.raises(pymysql.OperationalError, match="SSL is required"):
        open_db(url + "?ssl_mode=REQUIRED").execute("SELECT 1")  # the relay offers none


def test_a_password_that_is_not_ascii_and_unusual_modes(open_db, server, url, database, system_name):
    server.primary.query(
        f"CREATE USER {database} IDENTIFIED BY 's\u20ac\xe9'; GRANT ALL ON {database}.* TO {database}"
    )
    url = url.replace(f"root:{server.password}", f"{database}:s\u20ac\xe9")
    for modes in ("", "ANSI,NO_BACKSLASH_ESCAPES", *["ORACLE"] * (system_name == "mariadb")):
        db = open_db(f"{url}?sql_mode={modes}")
        assert (
            db.run(lambda tx: tx.execute(INSERT, ("tea",)).rowcount, key=modes or "none", fingerprint=1) == 1
        )


def test_an_upsert_returns_the_row_that_it_wrote(db, direct):
    direct.query(
        """CREATE TABLE stock (id int AUTO_INCREMENT PRIMARY KEY, sku char(9) UNIQUE, n int);
        INSERT INTO stock VALUES (1, 'a', 0), (2, 'xb', 0);
        CREATE TRIGGER prefix BEFORE INSERT ON stock FOR EACH ROW SET NEW.sku = CONCAT('x', NEW.sku)"""
    )
    rows = [("a", 7), ("b", 0), (None, 9)]
    answers = db.upsert_many("stock", ["sku", "n"], rows, conflict="sku", returning=["sku", "n"])
    assert answers == [("xa", 7), ("xb", 0), (None, 9)]


def test_tls(open_db, system, tmp_path):
    authority = trustme.CA()
    with system.new_cluster(standbys=0) as cluster:
        both = cluster.write(
            "tls.pem", authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes().decode()
        )
        cluster.primary.configure_next_start(ssl_cert=both, ssl_key=both, tls_version="TLSv1.2,TLSv1.3")
        cluster.primary.restart()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        checked = f"?ssl-mode=VERIFY_IDENTITY&ssl_ca={tmp_path}/ca.pem"
        for url in (cluster.url, cluster.url.replace("127.0.0.1", "localhost") + checked):
            assert open_db(url).fetch_one("SHOW STATUS LIKE 'Ssl_cipher'")[1]
        with pytest.raises(pymysql.OperationalError):
            open_db(cluster.url + checked).execute("SELECT 1")


def test_probes_finish_their_logins_and_quit(cluster, open_db):
    db = open_db(cluster.url)
    db.execute(INSERT, ("before",))
    (standby,) = cluster.standbys

    def aborted():
        return [
            standby.query(f"SHOW GLOBAL STATUS LIKE 'Aborted_{what}'")[0][1]
            for what in ("connects", "clients")
        ]

    before = aborted()
    standby.freeze()
    cluster.primary.kill()
    with pytest.raises(RetryExhausted):
        db.execute(INSERT, ("no",), policy=ridethrough.RetryPolicy(timeout=1.5))
    standby.thaw()
    cluster.promote()
    db.execute(INSERT, ("after",))
    db.close()
    wait_until(
        lambda: standby.value("SELECT count(*) FROM information_schema.processlist WHERE user = 'root'") == 1
    )
    assert aborted()[0] == before[0]


def test_a_blocked_host_is_explained_and_not_hammered(open_db, system_name):
    """A real server never blocks a loopback client."""
    refusal = b"\xff" + struct.pack("<H", 1129) + b"Host is blocked because of many connection errors"
    logins = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def refuse():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as client:
                        logins.append(client.sendall(len(refusal).to_bytes(4, "little") + refusal))

        threading.Thread(target=refuse, daemon=True).start()
        db = open_db(f"{system_name}://app@127.0.0.1:{listener.getsockname()[1]}/shop")
        with pytest.raises(pymysql.OperationalError) as raised:
            db.execute("SELECT 1")
        listener.shutdown(socket.SHUT_RDWR)
    assert "flush-hosts" in raised.value.__notes__[0] and len(logins) == 1


def test_cancellation_and_several_event_loops(url, direct, relay):
    db = ridethrough.AsyncDatabase(url, pool_size=1)

    async def cancel_at(statement):
        await db.execute(INSERT, ("tea",))
        fault = relay.hold_reply_to(statement)
        task = asyncio.create_task(db.execute(INSERT, (statement,)))
        await asyncio.to_thread(fault.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as raised:
            await task
        fault.release()
        return await db.resolve(token) if (token := getattr(raised.value, "token", None)) else None

    assert [asyncio.run(cancel_at(statement)) for statement in ("INSERT INTO orders", "COMMIT")] == [
        None,
        True,
    ]
    asyncio.run(db.close())
    assert items(direct) == ["tea", "tea", "COMMIT"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
def test_a_forked_child_leaves_its_parents_connection_alone(direct, driver):
    with ridethrough.Database(direct.url.replace("://", f"+{driver}://")) as db:
        db.execute(INSERT, ("parent",))
        mine = db.fetch_value("SELECT CONNECTION_ID()")
        if not (child := os.fork()):
            try:
                db.execute(INSERT, ("child",))
                db.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert db.fetch_value("SELECT CONNECTION_ID()") == mine
    assert items(direct) == ["parent", "child"]


def test_two_databases_with_different_policies(open_db, url, relay, servers, system_name):
    from systems import SYSTEMS

    other = servers(SYSTEMS["postgresql"])
    with other.relay() as other_relay:
        strict, patient = open_db(url, policy=NO_RETRY), open_db(other.url_via(other_relay))
        faults = [each.drop_request("SELECT 42") for each in (relay, other_relay)]
        strict.execute("SELECT 1")
        with pytest.raises(RetryExhausted):
            strict.run(lambda tx: (tx.execute("SELECT 1"), tx.execute("SELECT 42")))
        assert patient.run(lambda tx: (tx.execute("SELECT 1"), tx.fetch_value("SELECT 42")))[1] == 42
        assert [fault.times_fired for fault in faults] == [1, 1]
