"""Asking a server what it is and what it is doing. None of this needs the ledger or any right."""

from ridethrough.dialects.base import Activity, Ask, Command, Role, Server

__all__ = ["activity", "is_still_standby", "role"]

# Every connection asks this with its server's caches cold, where each view or operator costs dearly.
_ROLE = Command(
    "role",
    b"""SELECT system_identifier, extract(epoch FROM pg_postmaster_start_time())::text,
    CASE WHEN NOT pg_is_in_recovery() THEN pg_walfile_name(pg_current_wal_lsn()) END,
    current_setting('default_transaction_read_only'), pg_backend_pid(), to_regnamespace('ridethrough')::oid
FROM pg_control_system()""",
)
# Read-only by the server's or the database's setting is a demotion. By the role's or the
# client's, it is the user's own choice, and no other server would be different.
_IS_OWN_CHOICE = Command(
    "read_only_by",
    b"SELECT setting = 'off' OR source IN ('user', 'database user', 'client', 'session') "
    b"FROM pg_settings WHERE name = 'default_transaction_read_only'",
)
_STILL_STANDBY = Command("still_standby", b"SELECT pg_is_in_recovery()")


async def role(ask: Ask) -> Role:
    cluster, started, wal_file, read_only, backend, ledger_stamp = await ask(_ROLE)
    timeline = int(wal_file[:8], 16) if wal_file else None
    writable = bool(timeline) and (read_only == "off" or (await ask(_IS_OWN_CHOICE))[0] == "t")
    return Role(Server(str(cluster), str(started), timeline, writable), int(backend or 0), ledger_stamp or "")


async def is_still_standby(ask: Ask) -> bool:
    return (await ask(_STILL_STANDBY))[0] == "t"


async def activity(ask: Ask, recent: float) -> Activity:
    # A backend whose state is hidden or not tracked counts as working.
    command = Command(
        "activity",
        b"""SELECT string_agg(pid::text, ',') FILTER (
           WHERE (state LIKE 'idle%' AND state_change < clock_timestamp() - $1::interval) IS NOT TRUE),
       string_agg(pid::text, ',') FILTER (
           WHERE state = 'active' AND wait_event IN ('ClientWrite', 'ClientRead')),
       bool_or(wait_event = 'SyncRep' AND query_start < clock_timestamp() - interval '0.5 s')
FROM pg_stat_activity WHERE usename = session_user""",
        (b"%f s" % recent,),
    )
    row = await ask(command)
    working, blocked = (frozenset(map(int, pids.split(","))) if pids else frozenset() for pids in row[:2])
    return Activity(working, blocked, row[2] == "t")
