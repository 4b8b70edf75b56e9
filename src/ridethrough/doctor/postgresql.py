"""Reading a PostgreSQL server. Any account will do; pg_read_all_stats shows the rest."""

import re
from typing import Any, ClassVar, NamedTuple

import psycopg
from psycopg.rows import namedtuple_row

from ridethrough.doctor.facts import (
    Basics,
    Flaw,
    Follower,
    Lag,
    Ledger,
    Limit,
    Remedies,
    Standby,
    Synchrony,
    Unseen,
)

# All of it ends with the transaction, so that nothing is left on a pooler's connection.
_BEGIN = """start transaction isolation level read committed read only;
SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL lock_timeout = '1s'"""

_BASICS = """
WITH others AS (
    SELECT usename = session_user AS is_ours, datname = current_database() AS is_here FROM pg_stat_activity
    WHERE datid IS NOT NULL AND usesysid IS NOT NULL AND pid <> pg_backend_pid()
      AND coalesce(backend_type, 'client backend') = 'client backend')
SELECT split_part(current_setting('server_version'), ' ', 1) AS version, inet_server_port() AS port,
       coalesce(nullif(current_setting('cluster_name'), ''), 'walreceiver') AS name,
       current_setting('max_connections')::int AS max_connections,
       current_setting('superuser_reserved_connections')::int
           + coalesce(current_setting('reserved_connections', true)::int, 0) AS reserved,
       r.rolsuper, r.rolconnlimit, d.datconnlimit, counts.*
FROM pg_roles r, pg_database d,
     (SELECT count(*) AS total, count(*) FILTER (WHERE is_ours) AS ours,
             count(*) FILTER (WHERE is_here) AS here, count(*) FILTER (WHERE is_ours AND is_here) AS ours_here
      FROM others) counts
WHERE r.rolname = session_user AND d.datname = current_database()"""

# A subscriber (which has a database) or a backup reads the log too, and could never take over.
_SENDERS = """
SELECT r.application_name AS name, host(r.client_addr) AS address, r.state, r.sync_state,
       a.datid IS NULL AND r.state IS DISTINCT FROM 'backup'
           AND r.application_name !~ '^(pg_basebackup|pg_receivewal|barman_)' AS is_standby
FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid) ORDER BY 1"""

_SYNCHRONY = """
SELECT current_setting('synchronous_standby_names') AS names,
       current_setting('synchronous_commit') AS level"""

_LEDGER = """
SELECT quote_ident(current_user) AS account,
       EXISTS (SELECT FROM pg_proc WHERE pronamespace = s.oid AND proname = 'hello') AS is_installed,
       has_schema_privilege(s.oid, 'USAGE') AND (
           SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
           WHERE pronamespace = s.oid AND prosecdef) AS may_call,
       coalesce(has_schema_privilege(s.oid, 'CREATE'),
                has_database_privilege(current_database(), 'CREATE')) AS may_install,
       EXISTS (SELECT FROM pg_publication WHERE puballtables) AS publishes_all,
       ARRAY(SELECT name FROM unnest('{slot,request,batch,horizon}'::text[]) name
             WHERE NOT EXISTS (SELECT FROM pg_class WHERE relnamespace = s.oid AND relname = name)
       ) AS missing,
       ARRAY(SELECT oid::regclass::text FROM pg_class
             WHERE relnamespace = s.oid AND relkind = 'r' AND relpersistence <> 'p' ORDER BY 1) AS unlogged,
       (SELECT min(p.proowner::regrole::text)
        FROM pg_proc p, pg_class c, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) needed
        WHERE p.pronamespace = s.oid AND p.prosecdef AND c.relnamespace = s.oid AND c.relkind = 'r'
          AND NOT has_table_privilege(p.proowner, c.oid, needed)) AS powerless_owner
FROM (SELECT) one LEFT JOIN pg_namespace s ON s.nspname = 'ridethrough'"""

_READ_ONLY = """
SELECT setting = 'on' AS is_on, source, quote_ident(session_user) AS account,
       quote_ident(current_database()) AS database
FROM pg_settings WHERE name = 'default_transaction_read_only'"""

_POSITION = """
SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint AS lsn,
       extract(epoch FROM clock_timestamp())::float8 AS at,
       ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint AS timeline"""

# After a restart, receiving starts again at the beginning of a segment, behind what has been replayed.
_STANDBY = """
SELECT (greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) - '0/0')::bigint AS received,
       (pg_last_wal_replay_lsn() - '0/0')::bigint AS replayed,
       extract(epoch FROM pg_last_xact_replay_timestamp())::float8 AS last_commit_at,
       extract(epoch FROM clock_timestamp())::float8 AS now,
       pg_is_wal_replay_paused() AS is_paused, current_setting('recovery_min_apply_delay') AS delay,
       w.pid IS NOT NULL AS has_receiver, w.status,
       greatest(w.received_tli, c.timeline_id, r.min_recovery_end_timeline) AS timeline
FROM pg_control_checkpoint() c, pg_control_recovery() r LEFT JOIN pg_stat_wal_receiver w ON true"""


class Position(NamedTuple):
    lsn: int
    at: float
    timeline: int


class PostgreSQL:
    REMEDIES: ClassVar[Remedies] = Remedies(
        rejoin="Stop it, save any rows that only it has, and make it a standby (pg_rewind, pg_basebackup).",
        reconnect="Check its primary_conninfo, the primary's pg_hba.conf, and its log for WAL that is gone.",
        resume="Run SELECT pg_wal_replay_resume() there, or reset recovery_min_apply_delay. If the delay is "
        "on purpose, keep it from being promoted and take it out of the URL.",
        make_synchronous="Set synchronous_standby_names = 'ANY 1 (a, b)' with two standbys, and leave "
        "synchronous_commit on. In Patroni, turn on synchronous_mode.",
        never_give_up="",
        pooler_limits="In PgBouncer's console, SHOW CONFIG gives max_client_conn and default_pool_size.",
    )

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self.unseen: list[Unseen] = []

    def basics(self) -> Basics:
        (row,) = self._read(_BASICS)
        usable = row.max_connections - (0 if row.rolsuper else row.reserved)
        name = "max_connections" if row.rolsuper else "max_connections less the reserved ones"
        limits = [Limit(name, usable, row.total, row.total - row.ours_here)]
        if not row.rolsuper:
            limits += [
                Limit("the role's CONNECTION LIMIT", row.rolconnlimit, row.ours, row.ours - row.ours_here),
                Limit(
                    "the database's CONNECTION LIMIT", row.datconnlimit, row.here, row.here - row.ours_here
                ),
            ]
        return Basics(f"PostgreSQL {row.version}", row.port, row.name, [x for x in limits if x.allowed >= 0])

    def followers(self) -> list[Follower]:
        return [Follower(row.name, row.address) for row in self._read(_SENDERS) if row.is_standby]

    def synchrony(self) -> Synchrony:
        (row,) = self._read(_SYNCHRONY)
        required, names = parse_standby_names(row.names)
        if required and row.level in ("off", "local"):
            return Synchrony(f"synchronous_commit = {row.level}", required=0)
        setting = f"synchronous_standby_names = '{row.names}'"
        senders = self._read(_SENDERS) if required else []
        if all(sender.state for sender in senders):
            ready = sum(s.sync_state != "async" and s.state in ("streaming", "stopping") for s in senders)
            return Synchrony(setting, required, ready)
        self._hidden("whether the standbys confirm commits")
        named = sum("*" in names or sender.name.lower() in names for sender in senders)
        return Synchrony(setting, required, named, is_certain=False)

    def ledger(self) -> Ledger:
        (row,) = self._read(_LEDGER)
        if not row.is_installed:
            if row.publishes_all:
                return Ledger(
                    obstacle="a FOR ALL TABLES publication keeps it from installing itself",
                    remedy="Install it on each subscriber first, and here add --subscribers-ready.",
                )
            return Ledger(obstacle=None if row.may_install else f"{row.account} may not install it")
        if row.missing:
            obstacle = f"it lacks {', '.join(row.missing)}"
            remedy = "Restore that, or run ridethrough install --remove and install it again."
        elif not row.may_call:
            obstacle = f"{row.account} may not call its functions"
            remedy = (
                f"GRANT USAGE ON SCHEMA ridethrough TO {row.account}; "
                f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA ridethrough TO {row.account};"
            )
        elif row.powerless_owner:
            obstacle = f"its functions run as {row.powerless_owner}, who may not change its tables"
            remedy = f"GRANT ALL ON ALL TABLES IN SCHEMA ridethrough TO {row.powerless_owner};"
        elif row.unlogged:
            return Ledger(
                is_installed=True,
                hazard=f"a crash or a failover empties what is UNLOGGED: {', '.join(row.unlogged)}",
                remedy=" ".join(f"ALTER TABLE {table} SET LOGGED;" for table in row.unlogged),
            )
        else:
            return Ledger(self._read("SELECT format FROM ridethrough.hello()")[0].format, is_installed=True)
        return Ledger(is_installed=True, obstacle=obstacle, remedy=remedy)

    def omission(self) -> None:
        return None  # streaming replication has no filters

    def write_barrier(self, position: Position | None) -> Flaw | None:
        (row,) = self._read(_READ_ONLY)
        if not row.is_on:
            return None
        reset = "RESET default_transaction_read_only;"
        remedy = {
            "user": f"ALTER ROLE {row.account} {reset}",
            "database user": f"ALTER ROLE {row.account} IN DATABASE {row.database} {reset}",
            "database": f"ALTER DATABASE {row.database} {reset}",
            "global": f"ALTER ROLE ALL {reset}",
            "client": "Take it out of the URL's options, or out of PGOPTIONS.",
        }.get(row.source, "Turn it off in that server's configuration. A standby is read-only without it.")
        return Flaw("default_transaction_read_only is on", remedy)

    def position(self) -> Position:
        return Position(*self._read(_POSITION)[0])

    def standby(self, position: Position | None) -> Standby:
        (row,) = self._read(_STANDBY)

        def behind(size: int, now: float) -> Lag:
            # Whatever it lacks was written after the last commit that it replayed.
            age = None if row.last_commit_at is None else max(0.0, now - row.last_commit_at)
            return Lag(bytes=size, seconds=age) if size > 0 else Lag(bytes=0, seconds=0.0)

        timeline = row.timeline
        if row.has_receiver and row.status is None:
            self._hidden("the timeline that it is receiving")
            # That leaves the control file's, which trails a promotion by up to a checkpoint.
            timeline = timeline if position and timeline >= position.timeline else None
        delay = f"recovery_min_apply_delay is {row.delay}" if row.delay != "0" else None
        return Standby(
            is_receiving=row.has_receiver and row.status in (None, "streaming"),
            unreceived=behind(position.lsn - row.received, position.at) if position else Lag(),
            unapplied=behind(row.received - row.replayed, position.at if position else row.now),
            held_back="its replay is paused" if row.is_paused else delay,
            timeline=timeline,
            has_diverged=bool(position and row.has_receiver and timeline not in (None, position.timeline)),
        )

    def _hidden(self, what: str) -> None:
        (row,) = self._read("SELECT quote_ident(current_user) AS account")
        self.unseen.append(Unseen(what, f"GRANT pg_read_all_stats TO {row.account};"))

    def _read(self, sql: str) -> list[Any]:
        with self._connection.cursor(row_factory=namedtuple_row) as cursor:
            try:
                cursor.execute(_BEGIN.encode(), prepare=False)
                return cursor.execute(sql.encode(), prepare=False).fetchall()
            finally:
                if not self._connection.broken:
                    cursor.execute("ROLLBACK", prepare=False)


def parse_standby_names(setting: str) -> tuple[int, set[str]]:
    """How many standbys synchronous_standby_names asks for, and of which names, in lower case."""
    counted = re.fullmatch(r"\s*(?:(?:any|first)\s+)?(\d+)\s*\((.*)\)\s*", setting, re.IGNORECASE | re.DOTALL)
    found = re.findall(r'"((?:[^"]|"")*)"|([^\s,]+)', counted[2] if counted else setting)
    names = {(quoted.replace('""', '"') or plain).lower() for quoted, plain in found}
    return int(counted[1]) if counted else min(1, len(names)), names
