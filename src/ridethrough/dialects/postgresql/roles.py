"""Asking a server what it is and what it is doing. None of this needs the ledger or any right."""

from ridethrough.dialects.base import Activity, Ask, Command, Role, Server

__all__ = ["activity", "is_still_standby", "role"]

# Read-only by the server's or the database's setting is a demotion. By the role's or the
# client's, it is the user's own choice, and no other server would be different.
_ROLE = Command(
    "role",
    b"""SELECT system_identifier, extract(epoch FROM pg_postmaster_start_time())::text,
    CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END,
    CASE WHEN current_setting('default_transaction_read_only') = 'off' THEN true
         ELSE (SELECT source IN ('user', 'database user', 'client', 'session')
               FROM pg_settings WHERE name = 'default_transaction_read_only') END,
    pg_backend_pid(), coalesce(to_regnamespace('ridethrough')::oid, 0)
FROM pg_control_system()""",
)

_STILL_STANDBY = Command("still_standby", b"SELECT pg_is_in_recovery()")


async def role(ask: Ask) -> Role:
    cluster, started, timeline, accepts_writes, backend, ledger_stamp = await ask(_ROLE)
    number = int(timeline, 16) if timeline else None
    server = Server(str(cluster), str(started), number, writable=bool(number) and accepts_writes == "t")
    return Role(server, int(backend or 0), ledger_stamp)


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
