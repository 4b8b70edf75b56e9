"""install --remove and prune, on PostgreSQL."""

import pytest
from doctoring import command
from support import INSERT, items

import ridethrough
from ridethrough import SetupError, UsageError
from ridethrough.cli import keeper

OURS = "SELECT count(*) FROM pg_namespace WHERE nspname = 'ridethrough'"


@pytest.fixture
def installed(direct):
    assert command("install", env={"DATABASE_URL": direct.url}).exit_code == 0
    assert direct.value(OURS) == 1
    return direct


@pytest.mark.parametrize(
    ("options", "answer", "is_removed"),
    [([], "", False), ([], "n\n", False), ([], "y\n", True), (["--yes"], "", True)],
)
def test_removal_asks_first(installed, server, options, answer, is_removed):
    result = command("install", installed.url, "--remove", *options, input=answer)
    assert (result.exit_code == 0, installed.value(OURS) == 0) == (is_removed, is_removed)
    assert ("destroys every idempotency key" in result.stderr) == (not options)
    assert server.password not in result.output


def test_the_printed_removal_runs_twice_and_a_running_program_carries_on(installed):
    with ridethrough.Database(installed.url) as db:
        db.execute(INSERT, ("before",))
        sql = command("install", "--remove", "--print").stdout
        assert installed.value(OURS) == 1
        installed.query(sql)
        installed.query(sql)
        assert installed.value(OURS) == 0
        db.execute(INSERT, ("after",))
    assert items(installed) == ["before", "after"]


def test_removal_takes_nothing_of_the_users(installed):
    installed.query("CREATE VIEW watch AS TABLE ridethrough.slot; CREATE TABLE ridethrough.mine AS SELECT 1")
    with pytest.raises(SetupError, match=r"(?s)was not removed.*view watch"):
        command("install", installed.url, "--remove", "--yes")
    assert installed.value("SELECT format FROM ridethrough.hello()") == 1
    installed.query("DROP VIEW watch")
    command("install", installed.url, "--remove", "--yes")
    assert installed.query("SELECT to_regproc('ridethrough.hello'), * FROM ridethrough.mine") == [(None, 1)]


@pytest.mark.parametrize("track_counts", ["on", "off"])
def test_an_ordinary_account_prunes_all_that_is_old(installed, server, database, monkeypatch, track_counts):
    monkeypatch.setattr(keeper, "_ROWS_AT_ONCE", 3)
    installed.query(f"""
        CREATE ROLE pruner_{database} LOGIN PASSWORD '{server.password}';
        ALTER DATABASE {database} SET track_counts = {track_counts};
        INSERT INTO ridethrough.slot SELECT lpad(age::text, 32, '0')::uuid, 1, true,
            now() - (age + 0.5) * interval '1 day' FROM generate_series(0, 10) age;
        INSERT INTO ridethrough.request SELECT 'app', '', int4send(n), '', '',
            now() + (n - 9.5) * interval '1 h' FROM generate_series(0, 10) n;
        INSERT INTO ridethrough.batch
            VALUES ('app', '', 'done', 1, '', now()), ('app', '', 'going', 1, '', NULL)
    """)
    url = installed.url.replace("//postgres:", f"//pruner_{database}:")
    left = "SELECT " + ", ".join(
        f"(SELECT count(*) FROM ridethrough.{t})" for t in ("slot", "request", "batch")
    )

    keys = 11 if track_counts == "on" else "all"
    assert f"Deleted 4 idle slots and {keys} expired keys" in command("prune", url).stdout
    assert installed.query(left) == [(7, 1, 1)]
    assert "Deleted 6 idle slots" in command("prune", "--keep-days=1", env={"DATABASE_URL": url}).stdout
    assert command("prune", url, "--keep-days=0").exit_code == 2
    assert installed.query(left) == [(1, 1, 1)]


def test_prune_installs_nothing(direct):
    with pytest.raises(SetupError, match="There is no ledger"):
        command("prune", direct.url)
    assert direct.value(OURS) == 0


def test_a_database_with_no_ledger(tmp_path):
    url = f"sqlite:///{tmp_path}/shop.db"
    for name in ("install", "prune"):
        with pytest.raises(UsageError, match="no ledger for sqlite"):
            command(name, url)
    assert command("doctor", url).exit_code == 3 and not list(tmp_path.iterdir())
