"""The doctor, install and prune on MariaDB and MySQL. test_doctor.py has the checks that are the same."""

import asyncio
import contextlib
import re

import pytest
from doctoring import Doctor, command

import ridethrough
from ridethrough.doctor.mysql import MySQL, filters, gtids
from ridethrough.lab import MySQLCluster, wait_until
from ridethrough.lab.mysql.node import connect
from ridethrough.pytest_plugin import _or_skip

TABLES = "SELECT count(*) FROM information_schema.tables WHERE table_name LIKE 'ridethrough%'"
WRITE = "INSERT INTO notes VALUES (1)"


@pytest.fixture(scope="module", params=["mariadb", "mysql"])
def shared(request):
    with _or_skip(lambda: MySQLCluster(2, flavor=request.param)) as cluster:
        cluster.primary.query("CREATE TABLE notes (n int)")
        yield cluster


@pytest.fixture
def trio(shared):
    """A primary with the ledger and two semi-synchronous replicas. Tests leave it as they found it."""
    assert command("install", shared.url).exit_code == 0
    shared.wait_for_standbys()
    return shared


@pytest.fixture
def account(trio):
    def account(*grants):
        for grant in grants:
            trio.primary.query(f"GRANT {grant} TO `o'app`")
        trio.wait_for_standbys()
        return re.sub("//.*@", "//o'app:apps-secret@", trio.url)

    trio.primary.query("CREATE USER `o'app` IDENTIFIED BY 'apps-secret'")
    yield account
    trio.primary.query("DROP USER `o'app`")


@contextlib.contextmanager
def semi_sync(cluster, name, value):
    name = f"rpl_semi_sync_{'master' if cluster.flavor == 'mariadb' else 'source'}_{name}"
    before = cluster.primary.value(f"SELECT @@{name}")
    cluster.primary.configure(**{name: value})
    try:
        yield
    finally:
        cluster.primary.configure(**{name: before})


@pytest.mark.parametrize("driver", ["", "+mysqldb"])
def test_a_healthy_cluster_has_no_findings(trio, driver):
    written = trio.primary.written()
    doctor = Doctor(trio.url.replace("://", f"{driver}://"), "--processes=4")
    assert (doctor.exit_code, doctor.found) == (0, {})
    assert [(host["role"], host["timeline"]) for host in doctor.hosts] == [
        ("primary", 1),
        *[("standby", 1)] * 2,
    ]
    assert doctor.hosts[1]["unreceived"] == {"bytes": 0, "transactions": 0, "seconds": 0}
    assert doctor.passed == {"hosts", "lag", "synchronous", "ledger", "connection-budget"}
    assert trio.primary.written() == written


def test_an_ordinary_account_is_told_what_it_cannot_see_and_the_grant(trio, account):
    doctor = Doctor(url := account("ALL ON lab.*"))
    assert (doctor.exit_code, doctor.found) == (3, {"not-seen": "unknown"}) and "lag" not in doctor.passed
    trio.primary.query(doctor["not-seen"]["remedy"])
    trio.wait_for_standbys()
    doctor = Doctor(url)
    assert doctor.found == {} and "lag" in doctor.passed
    lacking = re.sub(r",[^,]*/", "/", url)
    assert Doctor(lacking).found == {"standby-not-in-url": "warning"}


def test_rights_on_the_ledger_that_the_remedy_restores(trio, account):
    url = account("ALL ON lab.notes")
    assert "if they exist" in Doctor(url)["ledger-unusable"]["message"]
    account("SELECT ON lab.*")
    trio.primary.query(Doctor(url)["ledger-unusable"]["remedy"])
    assert "ledger" in Doctor(url).passed
    with ridethrough.Database(url) as db:
        assert db.run(lambda tx: tx.execute(WRITE).rowcount, key="k", fingerprint=1) == 1


def test_removal_and_the_printed_sql(trio, account):
    assert command("install", trio.url, "--remove", input="n\n").exit_code == 1
    assert trio.primary.value(TABLES) == 4
    assert command("install", trio.url, "--remove", "--yes").exit_code == 0
    assert Doctor(account("SELECT, INSERT, UPDATE, DELETE ON lab.*")).found["ledger-missing"] == "critical"
    assert Doctor(account("CREATE ON lab.*")).found["ledger-missing"] == "note"
    assert trio.primary.value(TABLES) == 0

    trio.primary.query(command("install", "--print", "mysql://").stdout)
    assert "ledger" in Doctor(trio.url).passed
    trio.primary.query("DROP TABLE ridethrough_batch")
    assert "lacks ridethrough_batch" in Doctor(trio.url)["ledger-unusable"]["message"]
    trio.primary.query(command("install", "--print", "--remove", env={"DATABASE_URL": trio.url}).stdout)
    assert trio.primary.value(TABLES) == 0


def test_prune(trio, monkeypatch):
    monkeypatch.setattr("ridethrough.cli.keeper._ROWS_AT_ONCE", 3)
    now, day = "UNIX_TIMESTAMP() * 1000", 86_400_000
    trio.primary.query("DELETE FROM ridethrough_slot; DELETE FROM ridethrough_request")
    for n in range(11):
        trio.primary.query(f"""
            INSERT INTO ridethrough_slot VALUES (x'{n:032x}', 1, 1, {now} - {n + 0.5} * {day});
            INSERT INTO ridethrough_request VALUES ('', '', '{n}', '', '', {now} + {n - 9.5} * {day}, '')""")
    trio.primary.query(
        "INSERT INTO ridethrough_batch VALUES ('', '', 'a', 1, '', 1, ''), ('', '', 'b', 1, '', NULL, '')"
    )
    assert "Deleted 4 idle slots and 11 expired keys" in command("prune", trio.url).stdout
    left = [trio.primary.value(f"SELECT count(*) FROM ridethrough_{t}") for t in ("slot", "request", "batch")]
    assert left == [7, 1, 1]


def test_a_replica_cut_off_shows_what_it_would_lose(trio):
    with ridethrough.Database(trio.url) as db:
        db.execute(WRITE)
        trio.wait_for_standbys()
        trio.nodes[2].follow(None)
        for _ in range(3):
            db.execute(WRITE)
        doctor = Doctor(trio.url)
    trio.restore_replication()
    assert doctor.found["not-replicating"] == "warning" and "standby-not-in-url" not in doctor.found
    lag = doctor.hosts[2]["unreceived"]
    assert lag["transactions"] == 3 and lag["bytes"] > 300 and lag["seconds"] > 0


def test_a_relay_log_that_is_not_applied(trio):
    replica = trio.nodes[1]
    replica.pause_applier()
    trio.primary.query(WRITE)
    wait_until(lambda: Doctor(trio.url).hosts[1]["unapplied"]["transactions"] == 1)
    doctor = Doctor(trio.url)
    replica.configure(read_only=False)
    writable = Doctor(trio.url)
    replica.resume_applier()
    trio.wait_for_standbys()
    caught_up = Doctor(trio.url)
    replica.configure(read_only=True)

    assert doctor.found == {"apply-lag": "warning"} and doctor.hosts[1]["unreceived"]["transactions"] == 0
    assert writable.found["half-promoted"] == "critical"
    assert caught_up["two-primaries"]["host"].endswith(str(replica.port))
    assert "both writable" in caught_up["two-primaries"]["message"]


@contextlib.contextmanager
def ignoring(cluster, replica, pattern):
    def set_filter(pattern):
        thread, change = "", f"SET GLOBAL replicate_wild_ignore_table = '{pattern}'"
        if cluster.flavor == "mysql":
            thread = "SQL_THREAD"
            change = f"CHANGE REPLICATION FILTER REPLICATE_WILD_IGNORE_TABLE = ({pattern and repr(pattern)})"
        replica.query(f"STOP REPLICA {thread}; {change}; START REPLICA {thread}")
        cluster.wait_for_standbys()

    set_filter(pattern)
    try:
        yield
    finally:
        set_filter("")


def test_writes_that_are_not_replicated(trio, account):
    replica, ordinary = trio.nodes[1], account("ALL ON lab.*")
    assert Doctor(trio.url + "?init_command=SET%20sql_log_bin%3D0").found == {"filtered": "critical"}
    with ignoring(trio, replica, "other.%"):
        assert Doctor(trio.url).found == {}
    with ridethrough.Database(trio.url) as db:
        with ignoring(trio, replica, "la_.%"):
            doctor = Doctor(trio.url)
            db.execute(WRITE)
            trio.wait_for_standbys()
        afterwards = Doctor(ordinary)
        trio.primary.query("TRUNCATE ridethrough_slot")
    assert doctor.found == {"filtered": "critical"} and "could be lost" in doctor.outlook
    assert "replicate_wild_ignore_table" in doctor["filtered"]["message"]
    assert "lacks rows" in afterwards["filtered"]["message"]
    assert afterwards["filtered"]["host"] == doctor["filtered"]["host"] == f"127.0.0.1:{replica.port}"


def test_a_program_that_ends_meanwhile_is_not_taken_for_a_filter(trio, monkeypatch):
    db, position = ridethrough.Database(trio.url), MySQL.position
    db.execute(WRITE)

    def position_and_then_an_end(self):
        found = position(self)
        db.close()
        trio.wait_for_standbys()
        assert "ridethrough_slot" in found.witness and not trio.nodes[1].query(found.witness)
        return found

    monkeypatch.setattr(MySQL, "position", position_and_then_an_end)
    assert Doctor(trio.url).found == {}


@pytest.mark.parametrize("flavor", ["mariadb", "mysql"])
def test_a_binary_log_that_leaves_the_database_out(flavor):
    with _or_skip(lambda: MySQLCluster(0, flavor=flavor, settings={"binlog_ignore_db": "lab"})) as cluster:
        assert "binlog_ignore_db = lab" in Doctor(cluster.url)["filtered"]["message"]


@pytest.mark.parametrize(
    ("rule", "harmless", "harmful"),
    [
        ("do_db", "a,shop", "a,shops"),
        ("ignore_db", "mysql", "mysql,shop"),
        ("do_table", "", "shop.orders"),
        ("ignore_table", "a.shop", "a.b,shop.orders"),
        ("wild_do_table", "sh%.%", "shop.o%"),
        ("wild_ignore_table", r"sho\_.%", "%.cache"),
        ("rewrite_db", "(a,shop)", "(a,b),(shop,c)"),
        ("rewrite_db", "a->shop", "shop->a"),
    ],
)
def test_reading_filters(rule, harmless, harmful):
    name = f"replicate_{rule}"
    assert filters.excluding("shop", {name: harmless}, "replicate") is None
    assert filters.excluding("shop", {name: harmful}, "replicate") == f"{name} = {harmful}"


def test_a_replica_on_which_the_account_could_not_write(trio, account):
    url, replica = account("ALL ON lab.*"), trio.nodes[2]
    unlogged = "SET GLOBAL read_only = OFF; SET sql_log_bin = 0; {}; SET GLOBAL read_only = ON".format
    replica.query(unlogged("REVOKE INSERT, UPDATE ON lab.* FROM `o'app`"))
    finding = Doctor(url)["standby-unwritable"]
    assert finding["level"] == "critical" and finding["host"].endswith(str(replica.port))
    replica.query(unlogged(finding["remedy"].partition(": ")[2].rstrip(";")))
    assert Doctor(url).found == {"not-seen": "unknown"}


def test_a_read_only_session_and_a_ledger_without_transactions(trio):
    doctor = Doctor(trio.url + "?init_command=SET%20SESSION%20TRANSACTION%20READ%20ONLY")
    assert doctor.found["read-only"] == "critical"
    trio.primary.query("ALTER TABLE ridethrough_slot ENGINE = MyISAM")
    trio.primary.query(Doctor(trio.url)["ledger-unusable"]["remedy"])
    assert "ledger" in Doctor(trio.url).passed


def test_charsets_as_people_type_them(trio):
    for charset in ("utf-8", "UTF8"):
        with ridethrough.Database(f"{trio.url}?charset={charset}") as db:
            assert db.fetch_value("SELECT @@character_set_client") == "utf8mb4"
    result = command("doctor", f"{trio.url}?charset=klingon")
    assert result.exit_code == 3 and "Leave charset out" in result.stderr


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (b"password=hunter2\n", "Put [client]"),
        (b"[client]\npassword=hunter2\n[client]\n", "Merge"),
        (b"[client]\n=hunter2\n", "name=value"),
        (b"[client]\npassword=hunter2\xff\n", "UTF-8"),
    ],
)
def test_a_bad_option_file_is_named_and_not_quoted(trio, tmp_path, text, remedy):
    (path := tmp_path / "my.cnf").write_bytes(text)
    url = f"{trio.url}?read_default_file={path}"

    def blocking():
        with ridethrough.Database(url) as db:
            db.fetch_value("SELECT 1")

    async def awaiting():
        async with ridethrough.AsyncDatabase(url) as db:
            await db.fetch_value("SELECT 1")

    for use in (blocking, lambda: asyncio.run(awaiting())):
        with pytest.raises(ridethrough.UsageError, match=re.escape(remedy)) as raised:
            use()
        assert str(path) in str(raised.value) and raised.value.__context__ is None
    result = command("doctor", url)
    assert result.exit_code == 3 and remedy in result.stderr and "hunter2" not in result.output


def test_semi_synchronous_settings(trio):
    with semi_sync(trio, "timeout", 10_000):
        assert Doctor(trio.url).found == {"falls-back": "warning"}
    with semi_sync(trio, "enabled", False):
        assert Doctor(trio.url).found == {"asynchronous": "warning"}
    with semi_sync(trio, "timeout", 1):
        trio.cut_replication()
        trio.primary.query(WRITE)
        doctor = Doctor(trio.url)
    trio.restore_replication()
    assert doctor.found == {"falls-back": "critical", "not-replicating": "critical"}
    assert "would lose" in doctor.outlook


def test_the_connection_budget(trio, account):
    url = account("ALL ON lab.*")
    assert "connection-budget" in Doctor(url, "--processes=14").found  # of 151
    assert "connection-budget" in Doctor(url, "--processes=12").passed
    trio.primary.query("ALTER USER `o'app` WITH MAX_USER_CONNECTIONS 2")
    with connect(re.sub(r",.*/", "/", url), ssl_disabled=trio.flavor == "mariadb"):
        doctor = Doctor(url, "--processes=1")
    assert "max_user_connections" in doctor["connection-budget"]["message"]
    assert "has 1 of the 2 connections" in doctor["connections-in-use"]["message"]


def test_a_frozen_host_and_a_wrong_password(trio):
    trio.nodes[2].freeze()
    doctor = Doctor(trio.url, "--wait=1")
    trio.nodes[2].thaw()
    assert doctor.roles == ["primary", "standby", "unreachable"] and doctor.found == {"host-down": "warning"}
    assert Doctor(trio.url.replace(trio.password, "wrong")).roles == ["refused"] * 3


@pytest.mark.parametrize("flavor", ["mariadb", "mysql"])
def test_a_stray_write_and_a_former_primary(flavor):
    with _or_skip(lambda: MySQLCluster(2, flavor=flavor)) as cluster:
        old, new, other = cluster.nodes
        command("install", cluster.url)
        cluster.wait_for_standbys()
        cluster.promote(new)
        with ridethrough.Database(cluster.url) as db:
            db.execute("CREATE TABLE notes (n int)")
        cluster.wait_for_standbys()
        doctor = Doctor(cluster.url)
        assert [host["timeline"] for host in doctor.hosts] == [1, 2, 2]
        assert doctor.found == {"two-primaries": "critical", "no-spare-standby": "warning"}
        assert doctor["two-primaries"]["host"].endswith(str(old.port))
        assert Doctor(cluster.url_via(old, other)).found["stale-primary"] == "critical"

        other.query(f"SET GLOBAL read_only = OFF; {WRITE}; SET GLOBAL read_only = ON")
        assert Doctor(cluster.url_via(new, other)).found["diverged"] == "critical"


@pytest.mark.parametrize(
    ("wanted", "held", "count"),
    [
        ("a:1-10", "a:1-3:5,\na:2-4:12", 5),
        ("a:1-2:tag:1-4,\nb:7", "a:1-9:tag:4", 4),
        ("0-1-5,0-2-9,1-1-2,", "0-1-7,", 4),
        ("", "0-1-7", 0),
    ],
)
def test_counting_missing_transactions(wanted, held, count):
    assert gtids.missing(wanted, held) == count
