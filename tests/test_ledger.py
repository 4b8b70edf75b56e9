import subprocess
import sys

import psycopg
import pytest
from support import INSERT, Direct, in_thread, items

from ridethrough import NO_RETRY, SetupError
from ridethrough.engine import ledger, slots
from ridethrough.lab.binaries import postgresql_bin


@pytest.fixture
def clerk(server, database, direct):
    """A role that may use the tables and create nothing."""
    name = f"clerk_{database}"
    direct.query(f"""CREATE ROLE {name} LOGIN PASSWORD 'clerks-secret';
        GRANT ALL ON ALL TABLES IN SCHEMA public TO {name};
        GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {name}""")
    return Direct(direct.url.replace(f"postgres:{server.password}", f"{name}:clerks-secret"))


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "ridethrough", *arguments], text=True)


def rows(direct):
    return direct.value("SELECT count(*) FROM ridethrough.slot")


def test_many_installers_at_once(open_db, direct):
    for call in [in_thread(open_db(direct.url).execute, INSERT, ("tea",)) for _ in range(20)]:
        call.result()
    assert len(items(direct)) == 20
    assert direct.value("SELECT format FROM ridethrough.hello()") == 1


def test_a_role_that_may_not_install_reads_and_is_told_the_command(open_db, clerk, direct):
    db = open_db(clerk.url)
    assert db.fetch_value("SELECT count(*) FROM accounts") == 2
    assert db.run(lambda tx: tx.connection.execute("SELECT 1").fetchone()) == (1,)
    for write in (
        lambda: db.execute(INSERT, ("no",)),
        lambda: db.execute("SELECT place('no')"),
        lambda: db.run(lambda tx: tx.connection.execute(INSERT, ("no",)) and None),
    ):
        with pytest.raises(SetupError, match="ridethrough install 'postgresql://127") as raised:
            write()
        assert "clerks-secret" not in str(raised.value)
    command("install", direct.url)
    db.execute(INSERT, ("tea",))
    assert items(direct) == ["tea"]


def test_the_printed_sql_installs(direct):
    direct.query(command("install", "--print"))
    assert rows(direct) == 0


def test_a_backup_role_can_still_dump_and_cannot_write(db, clerk, direct):
    direct.query("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC")
    db.execute(INSERT, ("tea",))
    assert "ridethrough.slot" in subprocess.check_output([postgresql_bin() / "pg_dump", clerk.url], text=True)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        clerk.query("DELETE FROM ridethrough.slot")
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        clerk.query("SELECT ridethrough.purge('0')")
    clerk.query(
        "SELECT ridethrough.retire(array_agg(id)) FROM ridethrough.slot"
    )  # what it can read is no key
    assert rows(direct) == 1


def test_subscribers_to_all_tables_are_not_broken(db, direct):
    direct.query("CREATE PUBLICATION everything FOR ALL TABLES")
    with pytest.raises(SetupError, match="--subscribers-ready"):
        db.execute(INSERT, ("no",))
    assert direct.value("SELECT to_regnamespace('ridethrough')") is None
    command("install", direct.url, "--subscribers-ready")
    db.execute(INSERT, ("tea",))
    assert items(direct) == ["tea"]


@pytest.mark.parametrize("damage", ["DROP SCHEMA ridethrough CASCADE", "SELECT ridethrough.purge('0')"])
def test_a_ledger_dropped_or_purged_under_a_running_program(db, direct, events, damage):
    db.execute(INSERT, ("first",))
    direct.query(damage)
    db.execute(INSERT, ("second",), policy=NO_RETRY)
    direct.query(damage)
    db.run(lambda tx: tx.fetch_value(INSERT, ("third",)), key="k", fingerprint=1, policy=NO_RETRY)
    assert (items(direct), events) == (["first", "second", "third"], [])


def test_slots_belong_to_the_process_and_go_when_it_closes(db, direct, relay):
    for _ in range(10):
        db.execute(INSERT, ("tea",))
        assert relay.disconnect()
        db.fetch_value("SELECT 1")
    assert rows(direct) == 1
    db.close()
    assert rows(direct) == 0


def test_retired_slots_are_deleted(db, direct, monkeypatch):
    monkeypatch.setattr(slots, "_COMMITS_PER_SLOT", 2)
    monkeypatch.setattr(ledger, "_TIDY_AT_MOST_EVERY", 0)
    for _ in range(10):
        db.execute(INSERT, ("tea",))
    assert rows(direct) == 5
    monkeypatch.setattr(slots, "_KEEP_RETIRED", 0)
    db.execute(INSERT, ("tea",))
    assert rows(direct) == 1


def test_slots_that_other_processes_left_are_purged_after_a_week(open_db, direct):
    command("install", direct.url)
    direct.query("""INSERT INTO ridethrough.slot
        SELECT lpad(age::text, 32, '0')::uuid, 1, true, now() - age * interval '1 day'
        FROM unnest('{6,8}'::int[]) age""")
    open_db(direct.url).fetch_value("SELECT 1")
    assert direct.value("SELECT array_agg(right(id::text, 1)) FROM ridethrough.slot") == ["6"]


def test_the_application_name_is_kept_however_odd(open_db, url, relay, direct):
    db = open_db(url + "?application_name=it's%5C" + "x" * 80)
    fault = relay.drop_reply_to("COMMIT")
    name = db.run(lambda tx: tx.execute(INSERT, ("tea",)) and tx.fetch_value("SHOW application_name"))
    assert name.startswith("it?s?xxx") and fault.times_fired == 1 and items(direct) == ["tea"]


def test_a_caller_cannot_put_its_own_code_in_the_ledgers_functions(open_db, clerk, direct, relay):
    command("install", direct.url)
    operators = [
        ("=", "text", "text"),
        ("=", "bigint", "bigint"),
        ("=", "bigint", "int"),
        ("+", "bigint", "int"),
    ]
    functions = [
        "current_setting(text)",
        "clock_timestamp()",
        "uuid_send(uuid)",
        "sha256(bytea)",
        "encode(bytea, text)",
    ]
    functions += [
        "substr(bytea, int, int)",
        "pg_current_xact_id_if_assigned()",
        "set_config(text, text, boolean)",
    ]
    functions += [f"trap({left}, {right})" for _, left, right in operators[:3]]
    for function in functions:
        direct.query(
            f"CREATE FUNCTION public.{function} RETURNS bool LANGUAGE plpgsql AS 'BEGIN RAISE ''ran''; END'"
        )
    for name, left, right in operators:
        direct.query(
            f"CREATE OPERATOR public.{name} (FUNCTION = public.trap, LEFTARG = {left}, RIGHTARG = {right})"
        )

    def body(tx):
        tx.execute(INSERT, ("tea",))
        tx.execute("SET LOCAL search_path = public, pg_catalog; SET LOCAL client_min_messages = error")

    db = open_db(clerk.url)
    db.run(body)
    db.run(body)
    assert items(direct) == ["tea"] * 2
