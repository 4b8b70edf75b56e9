"""The drill, the soak and the lab, as a user meets them."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from ridethrough.drill import checkouts
from ridethrough.lab import wait_until

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.timeout(600)
def test_an_installed_wheel_runs_the_drill(tmp_path):
    assert run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT).returncode == 0
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv")
    install = [sys.executable, "-m", "pip", "--python", tmp_path / "venv", "install"]
    command = tmp_path / "venv/bin/ridethrough"

    assert run(*install, wheel).returncode == 0
    bare = run(command, "drill", cwd=tmp_path)
    assert bare.returncode == 1 and "pip install 'ridethrough[drill]'" in bare.stderr

    assert run(*install, f"{wheel}[drill]").returncode == 0
    drill = run(command, "drill", "--json", "--html=report.html", cwd=tmp_path)
    assert drill.returncode == 0, drill.stderr
    unprotected, retrying, ours = json.loads(drill.stdout)["clients"]
    assert [ours[key] for key in ("placed", "failed", "duplicated", "lost")] == [200, 0, 0, 0]
    assert ours["replies_lost"] == 5 and unprotected["failed"] > 0 and retrying["duplicated"] > 0
    assert ours["resumed_ms"] is not None and "placed all 200" in (tmp_path / "report.html").read_text()


def test_the_drill_fails_when_its_last_row_is_not_clean(monkeypatch):
    from typer.testing import CliRunner

    from ridethrough.cli import drills
    from ridethrough.cli.commands import app

    monkeypatch.setitem(checkouts.CHECKOUTS, "ridethrough", checkouts.retry_loop)
    monkeypatch.setattr(drills, "COMPARISON", dataclasses.replace(drills.COMPARISON, every=0.01))
    result = CliRunner().invoke(app, ["drill"])
    assert result.exit_code == 1 and "The drill failed" in result.output


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_drill_leaves_nothing_behind(ending):
    drill = subprocess.Popen(
        [sys.executable, "-m", "ridethrough", "drill"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    next(line for line in drill.stderr if "checkouts" in line)
    started = psutil.Process(drill.pid).children(recursive=True)
    folder = next(
        Path(p.cmdline()[-1]).parent for p in psutil.Process(drill.pid).children() if "-D" in p.cmdline()
    )
    os.kill(drill.pid, ending)
    drill.communicate()
    wait_until(lambda: not folder.exists())
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started))
    assert drill.returncode != 0


@pytest.mark.parametrize("database", ["postgresql", "mysql"])
def test_a_short_soak(database):
    options = [f"--database={database}", "--transactions=4000", "--faults=100", "--failovers=2", "--json"]
    soak = run(sys.executable, "-m", "ridethrough", "soak", *options)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    report = json.loads(soak.stdout)
    assert report["failovers"] == 2 and report["faults"] > 50 and report["settled"] > 0
    assert (report["duplicates"], report["false_committed"], report["false_failed"]) == (0, 0, 0)
