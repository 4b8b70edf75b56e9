"""`drill --url`, with a lab cluster as the user's own."""

import json
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from ridethrough.lab import Cluster, wait_until

SCRATCH = "SELECT table_name FROM information_schema.tables WHERE table_name LIKE 'ridethrough_drill%'"


@pytest.fixture
def start():
    started = []

    def start(url, *options):
        command = [sys.executable, "-m", "ridethrough", "drill", "--json", "--observe=0.5", "--url", url]
        started.append(
            subprocess.Popen(
                [*command, *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return started[-1]

    yield start
    for drill in started:
        drill.kill()
        drill.wait()


def read_until(drill, words):
    assert any(words in line for line in drill.stderr)


def report_of(drill, status):
    output, progress = drill.communicate()
    assert drill.returncode == status, output + progress
    return json.loads(output)


@pytest.mark.parametrize("fixture", ["pg_cluster", "mysql_cluster"])
def test_it_asks_runs_the_command_and_cleans_up(start, fixture, request, tmp_path):
    cluster = request.getfixturevalue(fixture)
    cluster.primary.query("CREATE TABLE orders AS SELECT 'mine' AS item")
    drill = start(cluster.url, f"--fail-with=touch {tmp_path}/asked", "--max-rpo=0")
    drill.stdin.write("y\n")
    drill.stdin.flush()
    wait_until((tmp_path / "asked").exists)
    new = cluster.fail_over()
    report = report_of(drill, 0)
    assert report["new_primary"] == f"127.0.0.1:{new.port}" and report["old_primary"]["states"] == ["down"]
    assert report["warnings"] == []
    assert report["clients"][0]["placed"] == report["clients"][0]["orders"] > 12
    assert (new.query(SCRATCH), new.query("SELECT item FROM orders")) == ([], [("mine",)])


def test_a_person_fails_over_behind_one_name_and_the_loss_is_counted(start):
    with Cluster(synchronous=False) as cluster:
        name = cluster.relay()
        drill = start(cluster.url_via(name))
        read_until(drill, "Trigger the failover now")
        old, (standby,) = cluster.primary, cluster.standbys
        cluster.wait_for_standbys()
        cluster.cut_replication()
        count = f"SELECT count(*) FROM {old.value(SCRATCH)}"
        wait_until(lambda: old.value(count) >= standby.value(count) + 4)
        old.configure(default_transaction_read_only="on")  # demoted in place: its connections stay open
        only_on_old = old.value(count) - standby.value(count)
        name.target = cluster.promote().port
        report = report_of(drill, 1)
        lost = report["clients"][0]["lost"]
        assert lost - only_on_old in (0, 1)  # one may have been committing while they were counted
        assert report["problems"] == [f"Lost {lost} acknowledged writes."]
        assert report["old_primary"]["host"] is None and standby.query(SCRATCH) == []


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_without_a_yes_nothing_is_touched(start, direct, tmp_path, answer):
    drill = start(direct.url, f"--fail-with=touch {tmp_path}/ran")
    _, asked = drill.communicate(answer)
    assert drill.returncode == 1 and "touch" in asked and not (tmp_path / "ran").exists()
    assert direct.value("SELECT to_regnamespace('ridethrough')") is None


def test_a_command_that_fails_is_no_pass_and_shows_no_password(start, server, direct, tmp_path, monkeypatch):
    (passfile := tmp_path / "pgpass").write_text(f"*:*:*:*:{server.password}")
    passfile.chmod(0o600)
    monkeypatch.setenv("PGPASSFILE", str(passfile))
    monkeypatch.setenv("MYSQL_PWD", "hunter2")
    shapes = shlex.quote(f'{direct.url} --password hunter3 -u admin:hunter4 {{"password": "hunter5"}}')
    command = f"echo no leader at {shapes} $MYSQL_PWD $(cat {passfile}); exit 3"
    url = direct.url.replace(f":{server.password}@", "@")
    drill = start(url, "--fail-with", command, f"--html={tmp_path}/report.html")
    output, progress = drill.communicate("y\n")
    failed, never_came = json.loads(output)["problems"]
    assert drill.returncode == 1 and "status 3" in failed and "No failover" in never_came
    reports = output + (tmp_path / "report.html").read_text()
    assert "It said: no leader at" in progress and "no leader" not in reports
    assert server.password not in reports + progress and "hunter" not in reports + progress
    assert direct.query(SCRATCH) == []


def test_an_old_primary_left_writable_is_named_with_its_table(start, pg_cluster, tmp_path):
    command = f"--fail-with=until test -e {tmp_path}/done; do sleep 0.05; done"
    drill = start(pg_cluster.url, command, "--yes", "--observe=1.5", f"--html={tmp_path}/report.html")
    read_until(drill, "The failover command is run")
    old = pg_cluster.primary
    new = pg_cluster.fail_over()
    wait_until(lambda: new.query("SELECT FROM pg_stat_activity WHERE application_name LIKE '%rt:%'"))
    old.start()
    (tmp_path / "done").touch()
    output, progress = drill.communicate()
    two_primaries, remains = json.loads(output)["warnings"]
    assert "2 writable primaries" in two_primaries and two_primaries in (tmp_path / "report.html").read_text()
    assert f"remains on 127.0.0.1:{old.port}." in remains and remains.endswith(old.value(SCRATCH))
    assert "is removed" not in progress and new.query(SCRATCH) == []


def test_a_restart_is_not_a_failover(start):
    with Cluster(standbys=0) as cluster:
        drill = start(cluster.url, "--fail-with=true", "--yes", "--wait=2")
        read_until(drill, "The command has ended")
        cluster.primary.restart()
        assert report_of(drill, 1)["problems"] == [
            "No failover happened: no other server became the primary."
        ]


def test_a_second_address_of_one_server_is_not_a_failover(start):
    with Cluster(standbys=0, settings={"listen_addresses": "127.0.0.1, 127.0.0.2"}) as cluster:
        url = cluster.url.replace("@", f"@127.0.0.2:{cluster.primary.port},")
        assert "No failover happened" in report_of(start(url, "--wait=0.1"), 1)["problems"][0]


def test_a_command_that_hangs_is_stopped(start, direct):
    drill = start(direct.url, "--fail-with=sleep 600; true", "--yes", "--wait=0.5")
    assert "was stopped after 500 ms" in report_of(drill, 1)["problems"][0]


def test_with_no_primary_left_it_says_what_is_unknown_and_what_remains(start, pg_cluster):
    drill = start(pg_cluster.url, "--wait=1", "--timeout=2")
    read_until(drill, "Trigger the failover now")
    table = pg_cluster.primary.value(SCRATCH)
    pg_cluster.primary.kill()
    report = report_of(drill, 1)
    (ours,) = report["clients"]
    assert (ours["lost"], ours["duplicated"], ours["rto"]["resumed"]) == (None, None, False)
    assert sum(error["calls"] for error in ours["errors"]) == ours["failed"] > 0
    assert "RetryExhausted" in [error["error"] for error in ours["errors"]]
    assert report["problems"][-1].endswith(f"DROP TABLE IF EXISTS {table}")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_cleans_up(start, direct, ending):
    drill = start(direct.url, "--fail-with=sleep 600; true", "--yes")
    process = psutil.Process(drill.pid)
    sleep = wait_until(lambda: next((p for p in process.children(True) if p.name() == "sleep"), None))
    assert len(direct.query(SCRATCH)) == 1
    drill.send_signal(ending)
    output, _ = drill.communicate()
    assert (drill.returncode, output, direct.query(SCRATCH)) == (130, "", [])
    wait_until(lambda: not sleep.is_running() or sleep.status() == psutil.STATUS_ZOMBIE)


def refusal(drill):
    output, progress = drill.communicate()
    assert (drill.returncode, output) == (1, "") and "Traceback" not in progress
    return progress


def test_a_wrong_password_is_told_at_once(start, direct):
    said = refusal(start(direct.url.replace("@", "wrong@")))
    assert "authentication failed" in said and "wrong" not in said and "DROP TABLE" not in said


def test_sqlite_has_nothing_to_drill(start, tmp_path):
    assert "needs a postgresql://" in refusal(start(f"sqlite:///{tmp_path}/shop.db"))
    assert list(tmp_path.iterdir()) == []


def test_a_table_that_would_be_published_is_not_written_to(start, direct):
    direct.query("CREATE PUBLICATION everything FOR ALL TABLES")
    assert "publication everything" in refusal(start(direct.url))
    assert direct.query(SCRATCH) == []


def test_it_does_not_start_on_two_primaries(start):
    with Cluster(synchronous=False) as cluster:
        cluster.promote()
        assert "starts from one primary" in refusal(start(cluster.url))
        assert [node.query(SCRATCH) for node in cluster.nodes] == [[], []]
