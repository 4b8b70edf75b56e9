import pytest
from hypothesis import given
from hypothesis import strategies as st

from ridethrough.dialects.postgresql.text import read_text


def read(sql):
    return read_text(sql.encode())


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        ("/* a /* nested */ insert */ SELECT 'update', \"delete\", $x$ merge $x$ -- into", False),
        ("(select 1) union (select last_update from t)", False),
        ("SET LOCAL work_mem = '1MB'", False),
        ("EXPLAIN SELECT 1", False),
        ("EXPLAIN ANALYZE DELETE FROM t", True),
        ("SELECT * FROM t FOR KEY SHARE", True),
        ("SELECT 1 INTO t", True),
        ("SELECT pg_notify('a', 'b')", True),
        (r"SELECT E'\''; DELETE FROM t", True),
        ("NOTIFY a", True),
        ("anything unknown", True),
    ],
)
def test_writes(sql, writes):
    assert read(sql).writes is writes


@pytest.mark.parametrize(
    ("sql", "sets_state"),
    [
        ("set search_path = a", True),
        ("SELECT 1; SET ROLE a", True),
        ("SELECT set_config('a.b', lower($1), false)", True),
        ("SELECT pg_try_advisory_lock (1)", True),
        ("CREATE TEMPORARY TABLE t ()", True),
        ("SELECT 1 INTO TEMP t", True),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", True),
        ("SELECT set_config('a.b', $1, true), coalesce(a, false)", False),
        ("SELECT pg_advisory_xact_lock(1)", False),
        ("CREATE TEMP TABLE t () ON COMMIT DROP", False),
        ("INSERT INTO temp (a) VALUES (1)", False),
        ("UPDATE t SET a = 1", False),
        ("ALTER ROLE a SET work_mem = '1MB'", False),
        ("SET CONSTRAINTS ALL DEFERRED", False),
    ],
)
def test_session_state(sql, sets_state):
    assert bool(read(sql).session_state) is sets_state


@pytest.mark.parametrize(
    ("sql", "controls"),
    [
        ("INSERT INTO t VALUES (1);commit", True),
        ("END", True),
        ("ROLLBACK AND CHAIN", True),
        ("ROLLBACK TO a", False),
        ("DO $$ BEGIN COMMIT; END $$", False),
        ("CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END", False),
        ("CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END; COMMIT", True),
    ],
)
def test_transaction_control(sql, controls):
    assert read(sql).controls_transaction is controls


@given(st.lists(st.sampled_from([*"';\"\\$-/*\n é", "commit", "insert", "set a", "--", "$$"])).map("".join))
def test_quoted_text_stays_text(text):
    literal, name = text.replace("'", "''"), text.replace('"', '""')
    escaped = literal.replace("\\", "\\\\")
    assert read(f"SELECT '{literal}', E'{escaped}', $q${text} $q$ AS \"{name}\"") == read("SELECT 1")
    assert read(f"SELECT '{literal}'; COMMIT").controls_transaction
