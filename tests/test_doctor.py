"""The doctor finds each fault that the lab sets up on PostgreSQL, and none where there is none."""

import contextlib
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import pytest
from doctoring import Doctor, command
from support import Direct

from ridethrough.doctor import survey
from ridethrough.doctor.findings import Code
from ridethrough.doctor.postgresql import PostgreSQL, parse_standby_names
from ridethrough.lab import Cluster, PgBouncer, wait_until
from ridethrough.pytest_plugin import _or_skip

FITTING = ["--processes=4", "--failover-time=10", "--http-timeout=30", "--deadline=25"]
WRITE = "INSERT INTO notes VALUES (1)"


def as_role(url, name):
    return re.sub(r"//.*@", f"//{name}:apps-secret@", url)


@pytest.fixture(scope="module")
def shared():
    with Cluster(standbys=2, settings={"wal_level": "logical", "autovacuum": "off"}) as cluster:
        cluster.primary.query("CREATE TABLE notes (n int); CREATE ROLE app LOGIN PASSWORD 'apps-secret'")
        assert command("install", cluster.url).exit_code == 0
        yield cluster


@pytest.fixture
def trio(shared):
    """A primary and two standbys, one of which must confirm each commit. Tests leave it as they found it."""
    shared.wait_for_standbys()
    return shared


@contextlib.contextmanager
def changed(node, **settings):
    before = {name: node.value(f"SHOW {name}") for name in settings}
    node.configure(**settings)
    try:
        yield
    finally:
        node.configure(**before)


@contextlib.contextmanager
def cut_off(cluster, *nodes):
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(changed(node, primary_conninfo=""))
        left = len(cluster.standbys) - len(nodes)
        wait_until(lambda: len(cluster.primary.query("SELECT FROM pg_stat_replication")) == left)
        yield


def test_a_healthy_cluster_has_no_findings(trio):
    doctor = Doctor(trio.url, *FITTING)
    assert (doctor.exit_code, doctor.found, doctor.report["skipped"]) == (0, {}, [])
    assert [(host["role"], host["timeline"]) for host in doctor.hosts] == [
        ("primary", 1),
        ("standby", 1),
        ("standby", 1),
    ]
    assert doctor.passed == {
        *("hosts", "lag", "synchronous", "ledger", "connection-budget", "policy", "http-timeout")
    }
    assert "No acknowledged commit would be lost" in doctor.outlook


def test_the_text_report_from_database_url(trio):
    done = subprocess.run(
        [sys.executable, "-m", "ridethrough", "doctor", "--processes=50"],
        env={"DATABASE_URL": trio.url, "PYTHONPATH": ":".join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and done.stdout.startswith("WARNING: If 127.0.0.1")
    assert "Remedy: " in done.stdout and "skipped  policy" in done.stdout
    assert trio.password not in done.stdout + done.stderr


def test_it_only_reads(server, direct):
    next_transaction = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text"
    before = direct.value(next_transaction)
    doctor = Doctor(direct.url, *FITTING)
    assert doctor.found == {"no-standby": "critical", "asynchronous": "warning", "ledger-missing": "note"}
    assert direct.value("SELECT to_regnamespace('ridethrough')") is None
    assert direct.value(next_transaction) == before
    assert doctor.exit_code == 2 and "no host in the URL could take over" in doctor.outlook


def test_an_ordinary_account_is_told_what_it_cannot_see_and_the_grant(trio):
    doctor = Doctor(as_role(trio.url, "app"), *FITTING)
    assert (doctor.exit_code, doctor.found) == (3, {"not-seen": "unknown"})
    assert "synchronous" not in doctor.passed and "should be lost" in doctor.outlook

    trio.primary.query(doctor["not-seen"]["remedy"])
    trio.wait_for_standbys()
    doctor = Doctor(as_role(trio.url, "app"), *FITTING)
    trio.primary.query("REVOKE pg_read_all_stats FROM app")
    assert (doctor.exit_code, doctor.found) == (0, {}) and "synchronous" in doctor.passed


def test_a_view_that_was_revoked_is_not_seen(trio):
    trio.primary.query("REVOKE SELECT ON pg_stat_replication FROM PUBLIC")
    doctor = Doctor(as_role(trio.url_via(trio.primary), "app"))
    trio.primary.query("GRANT SELECT ON pg_stat_replication TO PUBLIC")
    assert doctor.found == {"not-seen": "unknown"} and "pg_stat_replication" in doctor["not-seen"]["remedy"]
    assert "could not be seen" in doctor.outlook


@pytest.mark.parametrize("role", ["postgres", "app"])
class TestWithAnyAccount:
    @pytest.fixture
    def examine(self, trio, role):
        def examine(*options, hosts=trio.nodes):
            url = trio.url_via(*hosts)
            doctor = Doctor(url if role == "postgres" else as_role(url, role), *options)
            if role == "app":
                doctor.found.pop("not-seen", None)
            return doctor

        return examine

    def test_a_standby_missing_from_the_url(self, trio, examine):
        doctor = examine(hosts=trio.nodes[:2])
        assert doctor.found == {"standby-not-in-url": "warning"}
        assert re.findall(r"node\d", doctor["standby-not-in-url"]["message"]) == ["node3"]
        assert examine(hosts=trio.nodes[:1]).found == {"standby-not-in-url": "critical"}

    def test_a_standby_cut_off_shows_what_it_would_lose(self, trio, examine):
        trio.primary.query(WRITE)
        trio.wait_for_standbys()
        behind = trio.nodes[2]
        with cut_off(trio, behind):
            trio.primary.query("INSERT INTO notes SELECT generate_series(1, 1000)")
            doctor = examine()
            received = behind.value("SELECT pg_last_wal_receive_lsn()")
            missing = trio.primary.value("SELECT pg_current_wal_flush_lsn() - %s", (received,))
        assert doctor.found == {"not-replicating": "warning", "no-spare-standby": "warning"}
        lag = doctor.hosts[2]["unreceived"]
        assert 30_000 < lag["bytes"] <= missing and lag["seconds"] > 0

    def test_writes_stopped_for_want_of_a_standby(self, trio, examine):
        with cut_off(trio, *trio.standbys):
            doctor = examine()
        assert doctor.found == {"not-replicating": "critical", "writes-stopped": "critical"}

    @pytest.mark.parametrize(
        ("settings", "found"),
        [
            ({"synchronous_standby_names": ""}, {"asynchronous": "warning"}),
            ({"synchronous_commit": "local"}, {"asynchronous": "warning"}),
            ({"synchronous_standby_names": "NODE2"}, {"no-spare-standby": "warning"}),
            ({"synchronous_standby_names": "FIRST 2 (*)"}, {"no-spare-standby": "warning"}),
            ({"synchronous_standby_names": "node9"}, {"writes-stopped": "critical"}),
            ({"synchronous_standby_names": "node2, node3"}, {}),
        ],
    )
    def test_synchronous_settings(self, trio, examine, settings, found):
        with changed(trio.primary, **settings):
            wait_until(lambda: examine().found == found)  # the senders read their settings a moment later

    def test_paused_replay(self, trio, examine):
        trio.nodes[1].query("SELECT pg_wal_replay_pause()")
        trio.primary.query(WRITE)
        wait_until(lambda: examine().hosts[1]["unapplied"]["bytes"])
        doctor = examine()
        trio.nodes[1].query("SELECT pg_wal_replay_resume()")
        assert doctor.found == {"apply-lag": "warning"} and "paused" in doctor["apply-lag"]["message"]


@pytest.fixture
def stalled(trio):
    """The relay through which the last standby follows. It holds a write that came after a quiet time."""
    relay, slow = trio.relay(), trio.nodes[2]
    conninfo = slow.value("SHOW primary_conninfo").replace(str(trio.primary.port), str(relay.port))
    with changed(slow, primary_conninfo=conninfo):
        wait_until(lambda: relay.connections)
        trio.primary.query(WRITE)
        trio.wait_for_standbys()
        relay.silence()
        trio.primary.query("SELECT pg_sleep(0.5)")
        trio.primary.query(WRITE)
        yield relay
        relay.disconnect()


def test_a_standby_that_receives_slowly(trio, stalled):
    strict, lenient = Doctor(trio.url, "--max-lag=0.4"), Doctor(trio.url, "--max-lag=600")
    assert (strict.found, lenient.found) == ({"lag": "warning"}, {})
    assert strict["lag"]["host"].endswith(str(trio.nodes[2].port))


def test_a_write_after_a_quiet_time_is_not_taken_for_that_much_lag(trio, stalled, monkeypatch):
    measure = PostgreSQL.standby

    def measure_and_let_it_catch_up(self, position):
        standby = measure(self, position)
        if standby.unreceived.is_behind:
            stalled.resume()
        return standby

    monkeypatch.setattr(PostgreSQL, "standby", measure_and_let_it_catch_up)
    monkeypatch.setattr(survey, "_CATCH_UP", 60)
    began = time.monotonic()
    lag = Doctor(trio.url).hosts[2]["unreceived"]
    assert lag["bytes"] > 0 and 0 < lag["seconds"] <= time.monotonic() - began


def test_a_subscriber_is_not_a_standby(trio):
    with psycopg.connect(trio.primary.url, replication="database", autocommit=True):
        wait_until(lambda: len(trio.primary.query("SELECT FROM pg_stat_replication")) == 3)
        assert Doctor(trio.url).found == {}


def test_ignored_findings_are_shown_and_do_not_count(trio):
    doctor = Doctor(trio.url_via(*trio.nodes[:2]), "--ignore=standby-not-in-url")
    assert doctor.exit_code == 0 and doctor["standby-not-in-url"]["ignored"]


def test_dead_mute_and_frozen_hosts(trio):
    hanging = trio.relay(trio.nodes[2])
    held = hanging.hold_reply_to("start transaction")
    with socket.create_server(("127.0.0.1", 0)) as mute, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        extra = "".join(f",127.0.0.1:{each.getsockname()[1]}" for each in (mute, dead))
        url = trio.url_via(*trio.nodes[:2], hanging).removesuffix("/postgres") + f"{extra}/postgres"
        doctor = Doctor(url + "?connect_timeout=0", "--wait=1")
    assert held.times_fired == 1
    assert doctor.roles == ["primary", "standby", "standby", "unreachable", "unreachable"]
    assert doctor.found == {"host-down": "warning", "not-seen": "unknown"}
    assert doctor.hosts[3]["error"] == "no answer in 1 s" and doctor.hosts[2]["unreceived"] is None


def test_the_only_standby_in_the_url_is_down(trio):
    gone = trio.relay(trio.nodes[1])
    gone.silence()
    doctor = Doctor(trio.url_via(trio.primary, gone), "--wait=1")
    assert doctor.found == {"no-standby": "critical", "host-down": "warning"}


def test_names_that_fail_hang_or_have_an_unused_address(trio, monkeypatch):
    with socket.socket(socket.AF_UNIX) as never:
        real = socket.getaddrinfo

        def look_up(host, port, **options):
            if host == "hangs.test":
                wait_until(lambda: never.fileno() < 0)
            if host != "both.test":
                raise socket.gaierror("unknown name")
            return [(0, 0, 0, "", ("::1", port)), *real("127.0.0.1", port, **options)]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        url = trio.url.replace("127.0.0.1", "both.test").removesuffix("/postgres")
        doctor = Doctor(f"{url},gone.test,hangs.test/postgres", "--wait=1")
    assert doctor.roles == ["primary", "standby", "standby", "unreachable", "unreachable"]
    assert ["name was not found" in host["error"] for host in doctor.hosts[3:]] == [True, True]


def test_a_wrong_password(trio):
    doctor = Doctor(trio.url.replace(trio.password, "not-the-secret"))
    assert doctor.roles == ["refused"] * 3 and doctor.found["login-refused"] == "critical"
    assert "not-the-secret" not in doctor.text and not doctor.passed


def test_a_url_of_standbys(trio):
    url = trio.url_via(*trio.standbys)
    assert Doctor(url).found == {"no-primary": "critical"}
    assert Doctor(url + "?target_session_attrs=standby").found == {"no-primary": "unknown"}


def test_hosts_of_two_clusters(trio, server):
    server.primary.query("CREATE ROLE app LOGIN PASSWORD 'apps-secret'")
    doctor = Doctor(as_role(trio.url_via(*trio.nodes, server.primary), "app"))
    server.primary.query("DROP ROLE app")
    assert doctor.found["mixed-clusters"] == "critical" and "two-primaries" not in doctor.found


def test_a_demoted_primary(trio):
    with changed(trio.primary, default_transaction_read_only="on"):
        assert Doctor(trio.url).found == {"no-primary": "critical", "demoted": "warning"}


def test_a_standby_that_would_stay_read_only(trio):
    with changed(trio.nodes[1], default_transaction_read_only="on"):
        doctor = Doctor(trio.url)
    assert doctor.found == {"standby-unwritable": "critical"} and "writes would fail" in doctor.outlook
    assert doctor["standby-unwritable"]["host"].endswith(str(trio.nodes[1].port))


@pytest.mark.parametrize("scope", ["", "IN DATABASE postgres"])
def test_a_role_that_is_read_only(trio, scope):
    url = as_role(trio.url, "app")
    trio.primary.query(f"ALTER ROLE app {scope} SET default_transaction_read_only = on")
    trio.wait_for_standbys()
    doctor, reader = Doctor(url), Doctor(url + "?target_session_attrs=prefer-standby")
    trio.primary.query(doctor["read-only"]["remedy"])
    trio.wait_for_standbys()
    assert doctor.found == {"read-only": "critical", "not-seen": "unknown"}
    assert reader.found == Doctor(url).found == {"not-seen": "unknown"}


def test_one_server_at_two_addresses_is_one_primary(trio):
    assert Doctor(trio.url_via(trio.relay(), *trio.nodes)).found == {}


def test_a_pooler_or_proxy_in_the_path(trio):
    with _or_skip(lambda: PgBouncer(trio)) as bouncer:
        doctor = Doctor(bouncer.url, "--processes=500")
        assert Direct(bouncer.url).value("SHOW lock_timeout") == "0"
    assert doctor.found == {"pooler": "note", "single-address": "unknown", "connection-budget": "unknown"}
    doctor = Doctor(trio.url_via(trio.relay()))
    assert doctor.hosts[0]["via"] == "proxy" and doctor.found == {"single-address": "unknown"}


def test_old_and_rival_primaries():
    with Cluster(standbys=2, synchronous=False) as cluster:
        old, new, other = cluster.nodes
        new.promote()
        doctor = Doctor(cluster.url)
        assert [host["timeline"] for host in doctor.hosts] == [1, 2, 1] and doctor.exit_code == 2
        assert doctor["two-primaries"]["host"].endswith(str(old.port)) and "disagree" in doctor.outlook
        assert doctor["diverged"]["host"].endswith(str(other.port))

        other.follow(new)
        wait_until(lambda: other.query("SELECT FROM pg_stat_wal_receiver WHERE received_tli = 2"))
        assert Doctor(cluster.url_via(old, other)).found["stale-primary"] == "critical"

        other.copy(old)
        other.promote()
        doctor = Doctor(cluster.url_via(new, other))
        assert "both primaries on timeline 2" in doctor["two-primaries"]["message"]


class TestTheLedger:
    @pytest.fixture
    def clerk(self, direct, database):
        direct.query(f"CREATE ROLE doctors_{database} LOGIN PASSWORD 'apps-secret'")
        return as_role(direct.url, f"doctors_{database}")

    def test_missing_where_it_cannot_be_installed(self, clerk, direct):
        finding = Doctor(clerk)["ledger-missing"]
        assert finding["level"] == "critical" and "ridethrough install postgresql://127" in finding["remedy"]
        direct.query("CREATE PUBLICATION everything FOR ALL TABLES")
        assert "--subscribers-ready" in Doctor(direct.url)["ledger-missing"]["remedy"]

    @pytest.mark.parametrize(
        "damage",
        [
            "REVOKE USAGE ON SCHEMA ridethrough FROM PUBLIC",
            "REVOKE EXECUTE ON FUNCTION ridethrough.seal FROM PUBLIC",
            "ALTER FUNCTION ridethrough.mark OWNER TO pg_monitor",
            "ALTER TABLE ridethrough.slot SET UNLOGGED",
        ],
    )
    def test_rights_that_the_remedy_restores(self, clerk, direct, damage):
        command("install", direct.url)
        direct.query(damage)
        direct.query(Doctor(clerk)["ledger-unusable"]["remedy"])
        assert "ledger" in Doctor(clerk).passed

    def test_a_table_dropped(self, clerk, direct):
        command("install", direct.url)
        direct.query("DROP TABLE ridethrough.batch")
        assert "it lacks batch" in Doctor(clerk)["ledger-unusable"]["message"]


def test_the_connection_budget(trio):
    trio.primary.query("CREATE ROLE capped LOGIN PASSWORD 'apps-secret' CONNECTION LIMIT 4")
    trio.wait_for_standbys()
    app, capped = as_role(trio.url, "app"), as_role(trio.url, "capped")

    def fits(url, processes, pool_size):
        return (
            "connection-budget"
            not in Doctor(url, f"--processes={processes}", f"--pool-size={pool_size}").found
        )

    assert fits(capped, 2, 1) and not fits(capped, 1, 4)
    with contextlib.ExitStack() as stack:
        wait_until(lambda: fits(app, 1, 96))  # 100, less the 3 that are reserved
        assert not fits(app, 1, 97)
        for _ in range(3):
            stack.enter_context(psycopg.connect(capped, target_session_attrs="primary"))
        assert not fits(app, 1, 94)
        assert "has 3 of the 4 connections" in Doctor(capped)["connections-in-use"]["message"]


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ("--failover-time=35", {"policy"}),
        ("--failover-time=35 --policy-timeout=60", set()),
        ("--max-retries=0", {"policy"}),
        ("--http-timeout=60", {"http-timeout"}),
        ("--http-timeout=60 --policy-timeout=15", set()),
        ("--http-timeout=60 --deadline=60", {"http-timeout"}),
        ("--http-timeout=10 --deadline=8 --failover-time=9", {"slow-failover"}),
    ],
)
def test_the_timeout_chain(trio, options, found):
    assert set(Doctor(trio.url, *options.split()).found) == found


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["redis://app:hunter2@127.0.0.1"], "not supported"),
        (["postgresql://127.0.0.1", "--wait=nan"], "--wait must be"),
        (["postgresql://127.0.0.1", "--processes=0"], "--processes must be"),
        (["postgresql://127.0.0.1", "--ignore=nothing"], "nothing"),
        (["--no-such-option"], "No such option"),
    ],
)
def test_bad_input_is_unknown_to_monitoring(arguments, complaint):
    result = command("doctor", *arguments)
    assert result.exit_code == 3 and complaint in result.stderr and "hunter2" not in result.output


@pytest.mark.parametrize("url", ["postgresql://app:it's\\ hunter2@127.0.0.1/db", "user=app password=hunter2"])
@pytest.mark.parametrize(
    "line",
    ["URL", "doctor URL URL", "doctor URL --ignore URL", "doctor --ignore=URL", "soak --database URL"],
)
def test_a_usage_error_shows_no_password(url, line):
    result = command(*(word.replace("URL", url) for word in line.split()))
    assert result.exit_code in (2, 3) and "<address>" in result.stderr and "hunter2" not in result.output


@pytest.mark.parametrize(
    ("setting", "parsed"),
    [
        ("", (0, set())),
        ("first, any", (1, {"first", "any"})),
        ('2("a, ""B""",c)', (2, {'a, "b"', "c"})),
        ("any 2 (*)", (2, {"*"})),
    ],
)
def test_reading_synchronous_standby_names(setting, parsed):
    assert parse_standby_names(setting) == parsed


def test_the_manual_lists_every_code():
    manual = (Path(__file__).parent.parent / "docs/doctor.md").read_text()
    assert [code for code in Code if f"`{code}`" not in manual] == []
