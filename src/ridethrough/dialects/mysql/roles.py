"""Asking a server what it is and what it is doing.

MySQL has no timelines, and GTID sets that have diverged do not say which is the newer. So the ledger keeps
one: a number, and the id of the server that it belongs to. A writable server that finds another's id there
has been promoted, and is on the next timeline.
"""

import re
from collections.abc import Mapping

from ridethrough.dialects.base import Activity, Ask, Command, Role, Row, Server
from ridethrough.dialects.mysql import errors

IS_WRITABLE = "CAST(@@global.read_only AS CHAR) IN ('0', 'OFF')"

_ACCEPTS_WRITES = f"{IS_WRITABLE} AND NOT @@innodb_read_only"
# Both times are taken at the start of the statement, so their difference never wavers.
_ROLE = f"""SELECT CONNECTION_ID(), @@server_id, CONCAT_WS(' ', @@hostname, @@port, (
    SELECT UNIX_TIMESTAMP() - CAST(variable_value AS SIGNED)
    FROM /*M! information_schema.global_status */ /*!80000 performance_schema.global_status */
    WHERE variable_name = 'Uptime')), {_ACCEPTS_WRITES}"""
_STILL_STANDBY = Command("still_standby", f"SELECT {_ACCEPTS_WRITES}".encode())
_REPLICA_STATUS = Command("replica_status", b"SHOW REPLICA STATUS", named=True)
_NOT_FOR_US = (1046, 1049, 1142, 1143, 1146, 1227)
"""No database, no table, or no right."""
_UNAPPLIED = (
    "writable, but it has not applied its relay log (START REPLICA SQL_THREAD applies it, and "
    "RESET REPLICA ALL gives it up)"
)


async def role(ask: Ask, ledger_table: str) -> Role:
    ledger = f"{_ROLE}, ledger, timeline, primary_id FROM {ledger_table} WHERE one = 1"
    row = await _if_allowed(ask, Command("role", ledger.encode()))
    backend, server_id, run, writable, identity, timeline, primary_id = row or await ask(
        Command("role", f"{_ROLE}, '', 1, @@server_id".encode())
    )
    cluster, started, is_new = identity or "", f"{server_id} {run}", primary_id != server_id
    server = Server(cluster, started, None, writable=False)
    if writable == "1":
        status = await _if_allowed(ask, _REPLICA_STATUS) if is_new or not identity else ()
        source = dict(zip(status[::2], status[1::2], strict=True)) if status else {}
        if source and await _has_backlog(ask, source):
            server = Server(cluster, started, None, writable=False, hindrance=_UNAPPLIED)
        else:
            # One that still follows a source, or may, could be a replica that was left writable.
            follows = status is None or _field(source, "IO_Running") not in ("", "No")
            number = int(timeline or 1) + is_new
            server = Server(
                cluster,
                started,
                number,
                True,
                presumed=is_new and follows,
                is_unrecorded=is_new,
                node=str(server_id) if identity else "",
            )
    return Role(server, int(backend or 0), cluster)


def server_id(server: Server) -> int:
    return int(server.started.split()[0])


async def is_still_standby(ask: Ask) -> bool:
    return (await ask(_STILL_STANDBY))[0] != "1"


async def activity(ask: Ask, recent: float) -> Activity:
    sql = f"""SELECT JSON_ARRAYAGG(IF(command <> 'Sleep' OR time < {recent}, id, 0)),
    MAX(state LIKE '%semi-sync%' AND command = 'Query' AND time >= 1) FROM information_schema.processlist"""
    working, stalled = await ask(Command("activity", sql.encode()))
    return Activity(frozenset(map(int, re.findall(r"\d+", working or ""))), frozenset(), stalled == "1")


async def _if_allowed(ask: Ask, command: Command) -> Row | None:
    try:
        return await ask(command)
    except Exception as error:
        if errors.number(error) not in _NOT_FOR_US:
            raise
        return None


async def _has_backlog(ask: Ask, status: Mapping[str | None, str | None]) -> bool:
    """By GTIDs if there are any, since they leave out a transaction of which only a part arrived."""
    if received := _field(status, "Retrieved_Gtid_Set"):
        applied = f"GTID_SUBSET(_utf8mb4 x'{received.encode().hex()}', @@global.gtid_executed)"
    elif (received := _field(status, "Gtid_IO_Pos")) and _field(status, "Using_Gtid") != "No":
        applied = f"MASTER_GTID_WAIT(_utf8mb4 x'{received.encode().hex()}', 0) = 0"
    else:
        read = _field(status, "Log_File"), _field(status, "Read_Log_Pos")
        done = _field(status, "Relay_Log_File_Of_Source"), _field(status, "Exec_Log_Pos")
        return (
            bool(done[0]) and read != done and "read all relay log" not in _field(status, "SQL_Running_State")
        )
    return (await ask(Command("applied", f"SELECT {applied}".encode())))[0] != "1"


def _field(status: Mapping[str | None, str | None], name: str) -> str:
    """The servers differ in the words that they put into a column's name."""
    for column, value in status.items():
        neutral = re.sub(r"^Relay_(Master|Source)_Log_File$", "Relay_Log_File_Of_Source", column or "")
        if re.sub(r"(Slave|Replica|Master|Source)_", "", neutral) == name:
            return value or ""
    return ""
