"""The lab's scenarios, with their figures checked against the rows."""

import dataclasses
import json
import os
import pty
import subprocess
import sys
from collections import Counter

import pytest
from typer.testing import CliRunner

from ridethrough.cli import drills
from ridethrough.cli.commands import app
from ridethrough.drill import in_lab, steps
from ridethrough.drill.scenarios import SCENARIOS
from ridethrough.lab import MissingProgram

NUMBERS = "SELECT number FROM orders WHERE client = 'ridethrough'"
OLD_PRIMARY_ENDS = {
    "crash": "down",
    "switchover": "standby",
    "frozen": "writable old primary",
    "async-loss": "down",
    "sync-cut": "down",
    "old-primary": "standby",
    "storm": "down",
    "patroni": "standby",
}


def drill(*arguments):
    return CliRunner().invoke(app, ["drill", *arguments], catch_exceptions=False, env={"COLUMNS": "200"})


def rewrite(monkeypatch, name, **changes):
    monkeypatch.setitem(SCENARIOS, name, dataclasses.replace(SCENARIOS[name], **changes))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("database", ["postgresql", "mysql"])
def test_every_scenario_passes_and_agrees_with_the_rows(database, monkeypatch, tmp_path):
    stored = {}
    for name, scenario in SCENARIOS.items():

        def read_rows(stage, name=name):
            steps.finish_calls(stage)
            primary = stage.cluster.leader() if name == "patroni" else stage.cluster.primary
            stored[name] = primary.name, [number for (number,) in primary.query(NUMBERS)]

        rewrite(monkeypatch, name, steps=[*scenario.steps, read_rows])

    result = drill("--all", "--json", f"--database={database}", f"--html={tmp_path / 'all.html'}")

    everything = json.loads(result.stdout)
    reports = {report["scenario"]: report for report in everything["drills"]}
    assert {name: report["problems"] for name, report in reports.items() if not report["passed"]} == {}
    assert result.exit_code == 0 and everything["passed"]
    assert {*reports, *everything["skipped"]} == {*SCENARIOS} - (
        {"patroni"} if database == "mysql" else set()
    )
    assert f"{len(reports)} of {len(reports)} drills passed" in (tmp_path / "all.html").read_text()
    for name, report in reports.items():
        (ours,), (primary, numbers) = report["clients"], stored[name]
        missing = sorted(set(range(ours["orders"])) - set(numbers))
        assert missing == (list(range(10, 60)) if name == "async-loss" else []), name
        assert (ours["placed"], ours["failed"]) == (len(numbers) + len(missing), 0), name
        assert ours["lost"] == ours["reported_lost"] == len(missing), name
        assert (ours["rpo_seconds"] > 0) == bool(missing), name
        assert ours["duplicated"] == len(numbers) - len(set(numbers)) == 0, name
        rto = ours["rto"]
        assert rto["seconds"] == pytest.approx(rto["cluster_seconds"] + rto["client_seconds"]), name
        if name == "lost-replies":
            assert (ours["replies_lost"], report["new_primary"]) == (5, None)
        else:
            assert report["new_primary"] in (primary, "HAProxy"), name
            assert report["old_primary"]["states"][-1] == OLD_PRIMARY_ENDS[name], name
    assert reports["old-primary"]["old_primary"]["refused"]
    assert reports["storm"]["clients"][0]["orders"] > 500


@pytest.mark.parametrize("database", ["postgresql", "mysql"])
def test_the_other_clients_write_to_an_old_primary_and_are_caught(database, monkeypatch):
    on_old = Counter()

    def read_old_primary(stage):
        steps.finish_calls(stage)
        on_old.update(
            client for (client,) in stage.first.query("SELECT client FROM orders WHERE number >= 10")
        )

    planned = SCENARIOS["old-primary"].steps
    rewrite(monkeypatch, "old-primary", steps=[*planned[:-2], read_old_primary])  # and do not wipe it
    result = drill("old-primary", "--compare", "--json", f"--database={database}")
    unprotected, _, ours = json.loads(result.stdout)["clients"]
    assert 0 < unprotected["stray"] <= unprotected["lost"] <= on_old["no retry"]
    assert (ours["stray"], on_old["ridethrough"], result.exit_code) == (0, 0, 0)


def test_on_mysql_the_other_clients_fail_or_write_twice():
    result = drill("lost-replies", "--compare", "--json", "--database=mysql")
    clients = json.loads(result.stdout)["clients"]
    assert [(row["failed"], row["duplicated"]) for row in clients] == [(5, 0), (0, 5), (0, 0)]


def test_the_limits_set_the_exit_status():
    result = drill("async-loss", "--max-rto=0.001", "--max-rpo=0")
    assert result.exit_code == 1 and "\x1b" not in result.output
    assert "over the limit of 1 ms" in result.stdout and "Lost 50 acknowledged writes in" in result.stdout


def test_a_scenario_whose_faults_never_happen_fails(monkeypatch):
    expected = dataclasses.replace(SCENARIOS["old-primary"].expected, replies_lost=1, lost=50)
    rewrite(monkeypatch, "crash", steps=[steps.orders(2)], expected=expected)
    result = drill("crash")
    assert result.exit_code == 1
    for words in ("No failover happened", "Only 0 of 1 replies", "never reported as refused", "loses 50"):
        assert words in result.stdout


def test_without_patroni_the_rest_run_except_in_ci(monkeypatch):
    def missing(**_):
        raise MissingProgram("patroni is missing.")

    monkeypatch.setattr(in_lab, "Patroni", missing)
    monkeypatch.setattr(drills, "SCENARIOS", {name: SCENARIOS[name] for name in ("patroni", "lost-replies")})
    monkeypatch.delenv("CI", raising=False)
    result = drill("--all")
    assert result.exit_code == 0 and "Not run: patroni" in result.stdout and "1 of 1 drills" in result.stdout
    monkeypatch.setenv("CI", "true")
    with pytest.raises(MissingProgram):
        drill("--all")


def test_a_terminal_gets_a_live_view():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ridethrough", "drill", "lost-replies"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # how a terminal says that the program has gone
            while True:
                screen += os.read(ours, 1 << 16)
    os.close(ours)
    assert process.returncode == 0 and screen.count(b" waiting") > 1 and b"standby" in screen


def test_the_list():
    assert [line.split()[0] for line in drill("--list").stdout.splitlines()] == list(SCENARIOS)
    assert len(json.loads(drill("--list", "--json").stdout)) == 9


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["krash"], "are: crash, switchover"),
        (["crash", "--all"], "not both"),
        (["patroni", "--database=mysql"], "The scenarios for mysql are"),
        (["--fail-with=true"], "needs --url"),
        (["--url=postgresql://127.0.0.1:1/shop", "--all"], "does not go with --url"),
        (["--url=postgresql://127.0.0.1:1/shop", "--fail-with= "], "It is empty"),
        (["--url="], "It is empty"),
        (["--max-rto=nan"], "a number of seconds"),
        (["--max-rpo=-1"], "a number of seconds"),
        (["--html=no/such/folder/report.html"], "not a folder"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(arguments, words):
    result = drill(*arguments)
    assert result.exit_code == 2 and words in result.output
