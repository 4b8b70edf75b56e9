"""The lab's clusters, seen through plain drivers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import aiomysql
import psycopg
import pymysql
import pytest
from support import MySQLdb

from ridethrough.errors import UsageError
from ridethrough.lab import MySQLCluster, Relay, wait_until
from ridethrough.lab.mysql import query
from ridethrough.lab.mysql.node import connect

TABLE = "CREATE TABLE t (n int PRIMARY KEY)"


@pytest.fixture(scope="module", params=["mariadb", "mysql"])
def flavor(request):
    return request.param


@pytest.fixture(scope="module")
def lone(flavor):
    settings = {"max_allowed_packet": "64M", "local_infile": True}
    with MySQLCluster(0, flavor=flavor, settings=settings) as cluster:
        yield cluster


@pytest.fixture
def relay(lone):
    lone.primary.query(f"DROP TABLE IF EXISTS t; {TABLE}")
    with lone.relay() as relay:
        yield relay


@pytest.fixture(params=["pymysql", "mysqlclient"])
def cursor(request, lone, relay):
    driver = {"pymysql": pymysql, "mysqlclient": MySQLdb}[request.param]
    options = {"client_flag": pymysql.constants.CLIENT.MULTI_STATEMENTS, "local_infile": True}
    connection = driver.connect(**login(lone, relay), **options, database="lab", autocommit=True)
    yield connection.cursor()
    connection.close()


def login(cluster, relay):
    cluster.primary.query("FLUSH PRIVILEGES")  # empties MySQL's password cache, so that logging in needs RSA
    return {
        "host": "127.0.0.1",
        "port": relay.port,
        "user": "root",
        "password": cluster.password,
    }


def rows(node):
    return [n for (n,) in node.query("SELECT n FROM t ORDER BY n")]


def test_semi_synchronous_commits_outlive_crashes_and_an_unapplied_relay_log(flavor):
    with MySQLCluster(flavor=flavor) as cluster, ThreadPoolExecutor() as thread:
        old, standby = cluster.nodes
        assert cluster.version.lower().startswith(flavor)
        old.query(f"{TABLE}; CREATE USER app IDENTIFIED BY 'pw'; GRANT ALL ON lab.* TO app")
        cluster.wait_for_standbys()
        with pytest.raises(pymysql.OperationalError, match="read-only"):
            query(f"mysql://app:pw@127.0.0.1:{standby.port}/lab", "INSERT INTO t VALUES (0)")

        standby.pause_applier()
        old.query("INSERT INTO t VALUES (1)")
        cluster.cut_replication()
        assert rows(standby) == []
        unacknowledged = thread.submit(old.query, "INSERT INTO t VALUES (2)")
        wait_until(lambda: any("semi-sync" in str(row) for row in old.query("SHOW PROCESSLIST")))
        old.configure(max_connections=77)
        cluster.fail_over()
        assert isinstance(unacknowledged.exception(), pymysql.OperationalError)
        assert rows(standby) == [1] and standby.is_primary and standby.promoted_at and not old.is_primary

        old.start()
        old.query("INSERT INTO t VALUES (3)")
        standby.query("INSERT INTO t VALUES (4)")
        assert rows(old) == [1, 2, 3] and old.value("SELECT @@max_connections") == 77
        cluster.rejoin(old)
        assert rows(old) == [1, 4] and not old.is_primary


def test_an_asynchronous_cut_loses_commits(flavor):
    with MySQLCluster(flavor=flavor, synchronous=False) as cluster:
        cluster.primary.query(f"{TABLE}; INSERT INTO t VALUES (1)")
        cluster.wait_for_standbys()
        cluster.cut_replication()
        cluster.primary.query("INSERT INTO t VALUES (2)")
        assert rows(cluster.fail_over()) == [1]


def test_the_standby_that_received_most_is_promoted_and_followed(flavor):
    with MySQLCluster(2, flavor=flavor) as cluster:
        behind, ahead = cluster.standbys
        behind.follow(None)
        ahead.pause_applier()
        cluster.primary.query(f"{TABLE}; INSERT INTO t VALUES (1)")
        assert cluster.fail_over() is ahead
        ahead.query("INSERT INTO t VALUES (2)")
        cluster.wait_for_standbys()
        assert rows(behind) == [1, 2]


def test_a_reply_is_dropped_only_after_its_last_result(lone, relay, cursor):
    # The first result overflows the server's buffer, so it is sent while later statements have yet to run.
    script = "SELECT REPEAT('x', 100000);\nDO SLEEP(0.1);\nBEGIN;\nINSERT INTO t VALUES (1);\nCOMMIT"
    fault = relay.drop_reply_to("COMMIT")
    with pytest.raises(cursor.connection.OperationalError):
        cursor.execute(script)
    assert fault.times_fired == 1 and rows(lone.primary) == [1]


def test_a_dropped_request_never_runs(lone, relay, cursor):
    fault = relay.drop_request("INSERT")
    cursor.execute("CREATE PROCEDURE p() BEGIN DO 1; INSERT INTO t VALUES (1); END")
    cursor.execute("DROP PROCEDURE p")
    with pytest.raises(cursor.connection.OperationalError):
        cursor.execute("INSERT INTO t VALUES (1)")
    assert fault.times_fired == 1 and rows(lone.primary) == []


def test_a_stranded_request_runs_to_its_end(lone, relay, cursor):
    fault = relay.hold_request("INSERT", disconnect=True)
    with pytest.raises(cursor.connection.OperationalError):
        cursor.execute("SELECT REPEAT('x', 100000); SELECT SLEEP(0.05); SELECT 1; INSERT INTO t VALUES (1)")
    assert rows(lone.primary) == []
    fault.release()
    assert wait_until(lambda: rows(lone.primary)) == [1]


def test_the_relay_finds_the_end_of_every_kind_of_reply(relay, cursor, tmp_path):
    (tmp_path / "rows").write_text("1\n2\n")
    large = "x" * 2**24
    fault = relay.let_through("", times=5)
    before = relay.round_trips
    cursor.execute("SELECT '', NULL")
    cursor.execute("SELECT * FROM t")
    with pytest.raises(cursor.connection.ProgrammingError):
        cursor.execute("SELECT * FROM absent")
    cursor.connection.ping()
    assert relay.round_trips - before == 4
    assert cursor.execute("LOAD DATA LOCAL INFILE %s INTO TABLE t", (str(tmp_path / "rows"),)) == 2
    cursor.execute(f"SELECT '{large}' AS large; SELECT 2")
    assert cursor.fetchone() == (large,) and cursor.nextset()
    assert fault.times_fired == 5


def test_replies_without_eof_packets_are_followed_too(lone, relay):
    # PyMySQL cannot parse these replies, so the packets are read one by one.
    flags = pymysql.constants.CLIENT.MULTI_STATEMENTS | pymysql.constants.CLIENT.DEPRECATE_EOF
    with connect(lone.url_via(relay), client_flag=flags, read_timeout=10) as connection:
        fault = relay.let_through("SELECT")
        connection._execute_command(3, "SELECT 7; SELECT SLEEP(0.1); INSERT INTO t VALUES (1)")
        kinds = [connection._read_packet().get_all_data()[0] for _ in range(4)]
        assert kinds == [1, 3, 1, 0xFE]  # a count of columns, a column, a row and the end
        assert fault.times_fired == 1 and rows(lone.primary) == [1]


def test_aiomysql_logs_in_through_the_relay(lone, relay):
    async def insert():
        async with aiomysql.connect(**login(lone, relay), db="lab", autocommit=True) as connection:
            await connection.query("INSERT INTO t VALUES (1)")

    fault = relay.drop_reply_to("INSERT")
    with pytest.raises(pymysql.OperationalError):
        asyncio.run(insert())
    assert fault.times_fired == 1 and rows(lone.primary) == [1]


def test_the_fixtures_lead_to_the_primary(mysql_cluster, mysql_relay):
    assert query(mysql_cluster.url_via(mysql_relay), "SELECT @@port; DO 1") == [(mysql_cluster.primary.port,)]
    with pytest.raises(UsageError, match="one host"):
        connect(mysql_cluster.url)
    with pytest.raises(UsageError, match="is the primary"):
        mysql_cluster.rejoin(mysql_cluster.primary)


def test_postgresql_clusters_share_neither_identity_nor_password(server, pg_cluster):
    identity = "SELECT system_identifier FROM pg_control_system()"
    assert server.primary.value(identity) != pg_cluster.primary.value(identity)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(pg_cluster.primary.url, password=server.password)


def test_unknown_names_are_refused():
    with pytest.raises(UsageError, match="flavor"):
        MySQLCluster(flavor="percona")
    with pytest.raises(UsageError, match="protocol"):
        Relay(1, protocol="tds")
