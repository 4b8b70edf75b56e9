"""The questions. Settings and counters are open to any account; the rest needs a right to monitor."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from ridethrough.dialects.mysql import errors
from ridethrough.dialects.mysql.ledger import LedgerTables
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
from ridethrough.doctor.mysql import filters, grants, gtids

Row = dict[str, Any]

_DENIED = {1044, 1142, 1143, 1227}
_NO_DATABASE = 1046
_SYNTAX = 1064
_NO_TABLE = 1146
_NO_BINARY_LOG = 1381

_A_COLUMN = {"ledger": "one", "slot": "n", "request": "turn", "batch": "turn"}
_USES = {
    "SELECT": "SELECT * FROM {table}",
    "INSERT": "INSERT INTO {table} ({column}) VALUES (0)",
    "UPDATE": "UPDATE {table} SET {column} = 0",
    "DELETE": "DELETE FROM {table}",
}
_NOT_INNODB = f"""SELECT table_name AS name FROM information_schema.tables
WHERE table_schema = DATABASE() AND engine <> 'InnoDB'
  AND table_name IN {tuple(f"ridethrough_{name}" for name in _A_COLUMN)} ORDER BY 1"""
_REBUILD = "Then rebuild the replicas that have missed writes."


class Position(NamedTuple):
    server_id: int
    transactions: str
    logs: dict[str, int] | None
    """Each binary log's size, in order."""
    at_ms: int
    logs_all: bool
    """Its binary log also has what it applied as a replica."""
    rights: grants.Rights
    witness: str | None
    """A query that finds the ledger and its latest commit, both written before `transactions` was read."""
    still_finds: Callable[[str], bool]
    """Asks the primary again."""


class MySQL:
    REMEDIES: ClassVar[Remedies] = Remedies(
        rejoin="Make it read-only, save any rows that only it has, and rebuild it as a replica.",
        reconnect="See Last_IO_Error and the source in SHOW REPLICA STATUS there, and run START REPLICA.",
        resume="See Last_SQL_Error in SHOW REPLICA STATUS there, and run START REPLICA SQL_THREAD. If it is "
        "delayed on purpose, keep it from being promoted and take it out of the URL.",
        make_synchronous="Turn on semi-synchronous replication, with two replicas and AFTER_SYNC.",
        never_give_up="Set the semi-synchronous timeout to 4294967295, and wait_no_replica (or _slave) on.",
        pooler_limits="Compare that with the proxy's own limits, such as ProxySQL's mysql-max_connections.",
    )

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._asked_again = threading.Lock()  # by each replica's thread
        self.unseen: list[Unseen] = []

    def basics(self) -> Basics:
        settings = self._settings
        (mine,) = self._read(
            "SELECT @@max_user_connections AS allowed, COUNT(*) - 1 AS taken, "
            "COALESCE(SUM(NOT db <=> DATABASE()), 0) AS elsewhere FROM information_schema.processlist "
            "WHERE user = (SELECT user FROM information_schema.processlist WHERE id = CONNECTION_ID())"
        )
        taken, elsewhere = int(mine["taken"]), int(mine["elsewhere"])
        everyone = int(self._status()["threads_connected"]) - 1
        others = max(0, everyone - taken + elsewhere)
        limits = [Limit("max_connections", int(settings["max_connections"]), everyone, others)]
        if mine["allowed"] > 0:
            limits.append(Limit("max_user_connections", mine["allowed"], taken, elsewhere))
        version = f"{'MariaDB' if self._is_mariadb else 'MySQL'} {settings['version'].partition('-')[0]}"
        return Basics(version, int(settings["port"]), settings["hostname"], limits)

    def followers(self) -> list[Follower] | None:
        # Without PROCESS, the list of threads is silently cut short, and this table is refused.
        if self._if_allowed("SELECT 1 FROM information_schema.innodb_trx LIMIT 1") is not None:
            dumps = "SELECT user, host FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"
            return [Follower(row["user"], row["host"].rpartition(":")[0]) for row in self._read(dumps)]
        if self._is_mariadb:
            return [Follower("a replica")] * int(self._status()["replicas_connected"])
        self._hidden("the replicas that it feeds")
        return None

    def synchrony(self) -> Synchrony:
        settings, status = self._settings, self._status()

        def semi(name: str, otherwise: str = "") -> str:
            return settings.get(f"rpl_semi_sync_source_{name}", otherwise)

        if semi("enabled") != "ON":
            return Synchrony("semi-synchronous replication is off", required=0)
        waits_alone = semi("wait_no_replica") == "ON"
        return Synchrony(
            f"semi-synchronous, {semi('wait_point')}, timeout {semi('timeout')} ms"
            + ("" if waits_alone else ", no wait without a replica"),
            required=int(semi("wait_for_replica_count", "1")),
            ready=int(status["rpl_semi_sync_source_clients"]),
            gives_up_after=int(semi("timeout")) / 1000 if waits_alone else 0,
            has_given_up=status["rpl_semi_sync_source_status"] != "ON",
        )

    def ledger(self) -> Ledger:
        if not (database := self._database):
            return Ledger(is_installed=True, obstacle="the URL names no database", remedy="Add one to it.")
        needed, missing = [], []
        for name, column in _A_COLUMN.items():
            table = f"ridethrough_{name}"
            rights = [right for right in _USES if name != "ledger" or right in ("SELECT", "UPDATE")]
            outcomes = {
                right: self._refusal(_USES[right].format(table=table, column=column)) for right in rights
            }
            missing += [table] * (_NO_TABLE in outcomes.values())
            if denied := [right for right, number in outcomes.items() if number in _DENIED]:
                needed.append(f"GRANT {', '.join(denied)} ON {_quoted(database)}.{table} TO {self._account};")
        rows = self._if_allowed("SELECT format FROM ridethrough_ledger", _NO_TABLE)
        if "ridethrough_ledger" in missing or rows == []:
            may_install = not needed and not self._refusal("CREATE TABLE ridethrough_ledger (one INT)")
            return Ledger(obstacle=None if may_install else f"{self._account} may not install and use it")
        if missing:
            obstacle, remedy = f"it lacks {', '.join(missing)}", "Run ridethrough install as the owner."
        elif needed or rows is None:
            obstacle = f"{self._account} lacks rights on its tables" + ("" if rows else ", if they exist")
            remedy = ("" if rows else "Run ridethrough install as the owner, and: ") + " ".join(needed)
        elif unsafe := [row["name"] for row in self._read(_NOT_INNODB)]:
            return Ledger(
                is_installed=True,
                hazard=f"what is not InnoDB does not commit with the transaction: {', '.join(unsafe)}",
                remedy=" ".join(f"ALTER TABLE {_quoted(database)}.{t} ENGINE = InnoDB;" for t in unsafe),
            )
        else:
            return Ledger(rows[0]["format"], is_installed=True)
        return Ledger(is_installed=True, obstacle=obstacle, remedy=remedy)

    def omission(self) -> Flaw | None:
        if self._settings["log_bin"] != "ON":
            return None  # nothing can follow it, which is another finding
        if self._session["sql_log_bin"] != "ON":
            return Flaw("sql_log_bin is off in the session", f"Take it out of init_command. {_REBUILD}")
        # MySQL 8.2 renamed the statement, and 8.4 dropped the former name.
        rows = self._if_allowed("SHOW BINARY LOG STATUS", _SYNTAX)
        if (rows := rows or self._if_allowed("SHOW MASTER STATUS", _SYNTAX)) is None:
            self._hidden("whether its binary log leaves this database out")
        return self._filter(rows[0], "binlog") if rows else None

    def write_barrier(self, position: Position | None) -> Flaw | None:
        for name in ("transaction_read_only", "tx_read_only", "innodb_read_only"):
            if self._session.get(name) == "ON":
                return Flaw(f"{name} is on", "Turn it off there. read_only is enough for a replica.")
        if not position or not (lacking := grants.lacking(position.rights, self._rights())):
            return None
        scopes = [f"{', '.join(rights)} ON {_quoted(self._database)}.{t}" for t, rights in lacking.items()]
        return Flaw(
            f"{self._account} lacks rights that it has on the primary: {'; '.join(scopes)}",
            "Run there, with sql_log_bin = 0: " + " ".join(f"GRANT {s} TO {self._account};" for s in scopes),
        )

    def position(self) -> Position:
        witness = self._witness()
        rows = self._if_allowed("SHOW BINARY LOGS", _NO_BINARY_LOG)
        if rows is None and self._settings["log_bin"] == "ON":
            self._hidden("the size of its binary log, and so the lag in bytes")
        logs = None if rows is None else {row["log_name"]: row["file_size"] for row in rows}
        (row,) = self._read(f"SELECT {self._executed} AS transactions, {LedgerTables.NOW} AS now")
        logs_all = self._settings.get("log_replica_updates") == "ON"
        return Position(
            int(self._settings["server_id"]),
            row["transactions"],
            logs,
            int(row["now"]),
            logs_all,
            self._rights(),
            witness,
            self._still_finds,
        )

    def standby(self, position: Position | None) -> Standby:
        channels = self._if_allowed("SHOW ALL REPLICAS STATUS" if self._is_mariadb else "SHOW REPLICA STATUS")
        if channels is None:
            self._hidden(
                "whether it is replicating, and its relay log (nor can ridethrough, once it is promoted)"
            )
        from_primary = [
            row for row in channels or () if position and row["source_server_id"] == position.server_id
        ]
        channel = next(iter(from_primary or channels or ()), {})
        (row,) = self._read(f"SELECT {self._executed} AS applied")
        applied = row["applied"]
        received = f"{applied},{channel.get('gtid_io_pos') or channel.get('retrieved_gtid_set') or ''}"
        unreceived = unapplied = Lag()
        if position and position.transactions:  # which are empty without GTIDs
            unreceived = Lag(transactions=gtids.missing(position.transactions, received))
        if channel:
            unapplied = Lag(
                transactions=gtids.missing(received, applied), seconds=channel["seconds_behind_source"]
            )
        if position and position.logs and from_primary:
            unread = _bytes_after(position.logs, channel["source_log_file"], channel["read_source_log_pos"])
            # Filtered or skipped events move the position without being missed.
            unreceived = unreceived._replace(bytes=0 if unreceived.transactions == 0 else unread)
        if position and unreceived.is_known:
            unreceived = unreceived._replace(seconds=self._age(position) if unreceived.is_behind else 0.0)
        recorded = self._from_ledger("SELECT timeline FROM ridethrough_ledger")
        own = gtids.written_by(self._settings["server_id" if self._is_mariadb else "server_uuid"], applied)
        has_diverged = bool(position and self._is_errant(own, position))
        # MariaDB also shows its filters as settings, which need no right.
        omission = self._filter(channel or self._settings, "replicate")
        if position and not has_diverged:
            omission = omission or self._gap_in_ledger(position, applied)
        return Standby(
            is_receiving=None if channels is None else channel.get("replica_io_running") == "Yes",
            unreceived=unreceived,
            unapplied=unapplied,
            timeline=recorded["timeline"] if recorded else None,
            held_back=_held_back(channel) if channel else None,
            has_diverged=has_diverged,
            omission=omission,
        )

    def _filter(self, rules: Row, prefix: str) -> Flaw | None:
        folds_case = self._settings["lower_case_table_names"] != "0"
        if not self._database or not (rule := filters.excluding(self._database, rules, prefix, folds_case)):
            return None
        return Flaw(
            f"{rule} leaves out all or part of {self._database}",
            f"Remove that filter. {_REBUILD} If those tables can be spared, pass --ignore filtered.",
        )

    def _witness(self) -> str | None:
        if not (ledger := self._from_ledger("SELECT HEX(ledger) AS id FROM ridethrough_ledger")):
            return None
        sql = f"SELECT 1 FROM ridethrough_ledger WHERE ledger = x'{ledger['id']}'"
        latest = "SELECT HEX(id) AS id, n FROM ridethrough_slot ORDER BY touched DESC LIMIT 1"
        if slot := self._from_ledger(latest):
            sql += f" AND (SELECT n FROM ridethrough_slot WHERE id = x'{slot['id']}') >= {slot['n']}"
        return sql

    def _still_finds(self, witness: str) -> bool:
        with self._asked_again:
            return self._from_ledger(witness) is not None

    def _gap_in_ledger(self, position: Position, applied: str) -> Flaw | None:
        """Evidence that needs no right to monitor."""
        if not position.witness or not position.transactions or gtids.missing(position.transactions, applied):
            return None
        if self._refusal("SELECT * FROM ridethrough_ledger, ridethrough_slot") in _DENIED:
            return None  # which write_barrier reports
        # A program deletes its slots as it ends, and the replica may have applied that too by now.
        if self._from_ledger(position.witness) or not position.still_finds(position.witness):
            return None
        return Flaw(
            "it has applied the primary's whole log, and still lacks rows of the primary's ledger",
            f"Look for replicate_* and binlog_* filters, and for sql_log_bin = 0. {_REBUILD}",
        )

    def _rights(self) -> grants.Rights:
        lines = (str(line) for row in self._read("SHOW GRANTS") for line in row.values())
        return grants.rights_in(self._database, lines)

    def _from_ledger(self, sql: str) -> Row | None:
        rows = self._if_allowed(sql, _NO_TABLE, _NO_DATABASE)
        return rows[0] if rows else None

    def _is_errant(self, own: str, position: Position) -> bool:
        """Whether the replica took writes of its own that the primary never had."""
        if self._is_mariadb:  # every server counts in the same domain, so only the same server's numbers tell
            theirs = gtids.written_by(self._settings["server_id"], position.transactions)
            return position.logs_all and gtids.missing(own, theirs) > 0
        return gtids.missing(own, position.transactions) > 0

    def _age(self, position: Position) -> float | None:
        """A replica does not say when its last commit was made, but the ledger's rows do."""
        row = self._from_ledger("SELECT MAX(touched) AS at FROM ridethrough_slot")
        return max(0, position.at_ms - row["at"]) / 1000 if row and row["at"] else None

    @property
    def _executed(self) -> str:
        return (
            "CONCAT(@@gtid_binlog_state, ',', @@gtid_slave_pos)"
            if self._is_mariadb
            else "@@global.gtid_executed"
        )

    @property
    def _is_mariadb(self) -> bool:
        return "MariaDB" in self._settings["version"]

    @cached_property
    def _settings(self) -> dict[str, str]:
        self._read("SET SESSION lock_wait_timeout = 1")
        return self._show("GLOBAL VARIABLES")

    @cached_property
    def _session(self) -> dict[str, str]:
        return self._show("SESSION VARIABLES")

    @cached_property
    def _database(self) -> str:
        return self._read("SELECT DATABASE() AS name")[0]["name"] or ""

    @cached_property
    def _account(self) -> str:
        user, _, host = self._read("SELECT CURRENT_USER() AS account")[0]["account"].rpartition("@")
        return f"{_quoted(user)}@{_quoted(host)}"

    def _status(self) -> dict[str, str]:
        return self._show("GLOBAL STATUS")

    def _show(self, what: str) -> dict[str, str]:
        return {_modern(row["variable_name"]): row["value"] for row in self._read(f"SHOW {what}")}

    def _hidden(self, what: str) -> None:
        rights = "SLAVE MONITOR, BINLOG MONITOR" if self._is_mariadb else "REPLICATION CLIENT, PROCESS"
        self.unseen.append(Unseen(what, f"GRANT {rights} ON *.* TO {self._account};"))

    def _refusal(self, sql: str) -> int | None:
        """Preparing a statement checks the rights to it, roles included, and runs nothing."""
        try:
            self._read(f"PREPARE ridethrough FROM '{sql}'")
        except Exception as error:
            if errors.number(error) not in (*_DENIED, _NO_TABLE):
                raise
            return errors.number(error)
        return None

    def _if_allowed(self, sql: str, *also: int) -> list[Row] | None:
        try:
            return self._read(sql)
        except Exception as error:
            if errors.number(error) not in (*_DENIED, *also):
                raise
            return None

    def _read(self, sql: str) -> list[Row]:
        with self._connection.cursor() as cursor:
            cursor.execute(sql)
            names = [_modern(column[0]) for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def _modern(name: str) -> str:
    """In MySQL's present words, where MariaDB and older plugins keep the former ones."""
    return name.lower().replace("master", "source").replace("slave", "replica")


def _quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def _bytes_after(logs: dict[str, int], file: str, offset: int) -> int | None:
    if file not in logs:
        return None
    return max(0, sum(list(logs.values())[list(logs).index(file) :]) - offset)


def _held_back(channel: Row) -> str | None:
    if channel["replica_sql_running"] != "Yes":
        # The error's text quotes the statement, and so the user's data.
        return "the applier is stopped" + (
            f" by error {number}" if (number := channel["last_sql_errno"]) else ""
        )
    return f"the applier is delayed by {channel['sql_delay']} s" if channel["sql_delay"] else None
