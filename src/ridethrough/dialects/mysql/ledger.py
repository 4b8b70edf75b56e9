"""The commands that use the ledger. It is tables alone, so an account needs no right to routines.

A server stops at the first statement that fails in a string of several, which is how a check bars the
COMMIT behind it. What differs between servers is read only in checks, which are not replicated.
"""

import re
from collections.abc import Sequence
from importlib.resources import files

from ridethrough.dialects.base import Command, Commands, Orphan, Receipt, Server
from ridethrough.dialects.key_tables import KeyTables, command
from ridethrough.dialects.mysql import errors
from ridethrough.dialects.mysql.roles import IS_WRITABLE, server_id

_KEEP_SLOTS = 7 * 86400
_AT_ONCE = 5000

# Spelled unlike a caller's, so that a server log or a fault relay can tell them apart.
_BEGIN = Command("begin", b"/* ridethrough */ START TRANSACTION READ WRITE")
END = Command("commit", b"/* ridethrough */ COMMIT AND NO CHAIN NO RELEASE")


class LedgerTables(KeyTables):
    LEDGER_FORMAT = 1

    NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000"
    OWNER = "@ridethrough_owner"
    KEEP_EXISTING = "ON DUPLICATE KEY UPDATE turn = turn"
    LATEST = "FOR UPDATE"

    def __init__(self, database: str) -> None:
        # Named in full where we can, so that a session's USE does not lose it.
        self._prefix = f"{self.quote(database)}." if database else ""
        self._schema = f"_utf8mb4 x'{database.encode().hex()}'" if database else "DATABASE()"
        self._slot, self._ledger = self.table("slot"), self.table("ledger")
        self.FIND_LEDGER = command(
            "find_ledger",
            "SET @ridethrough = (SELECT COUNT(*) FROM information_schema.tables "
            f"WHERE table_schema = {self._schema} AND table_name = 'ridethrough_ledger')",
            "SET @ridethrough = IF(@ridethrough, CONVERT(x'{}' USING utf8mb4), 'SELECT ''f''')".format(
                f"SELECT IF(COUNT(*), 't', 'f') FROM {self._ledger}".encode().hex()
            ),
            "PREPARE ridethrough FROM @ridethrough",
            "EXECUTE ridethrough",
        )

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def table(self, name: str) -> str:
        return f"{self._prefix}ridethrough_{name}"

    def require(self, condition: str, otherwise: str) -> str:
        return _check((condition, f"ridethrough: {otherwise}"))

    def before_key(self) -> list[str]:
        login = "LEFT(USER(), CHAR_LENGTH(USER()) - LOCATE('@', REVERSE(USER())))"
        return [f"SET {self.OWNER} = CAST({login} AS BINARY)"]

    def without_waiting(self) -> tuple[str, str]:
        # Not NOWAIT, which on a new key would lock the gap, and so other keys. MySQL's least is a second.
        setting = "innodb_lock_wait_timeout"
        least = "IF(VERSION() LIKE '%MariaDB%', 0, 1)"
        return (
            f"SET @ridethrough_wait = @@session.{setting}, SESSION {setting} = {least}",
            f"SET SESSION {setting} = @ridethrough_wait",
        )

    def install(self, subscribers_ready: bool = False) -> list[Command]:
        script = files(__package__).joinpath("ledger.sql").read_text().strip().removesuffix(";")
        script = re.sub(r"(?<=EXISTS |T INTO )(?=ridethrough_)", lambda _: self._prefix, script)
        return [*(command("install", each.strip()) for each in script.split(";\n")), END]

    def hello(self, server: Server) -> Command:
        # Where there is nothing to record, the UPDATE still shows whether this account may write.
        record = (
            f"UPDATE {self._ledger} SET timeline = {server.timeline}, primary_id = {server_id(server)} "
            f"WHERE one = 1 AND timeline < {server.timeline} AND {server.is_unrecorded}"
        )
        return command(
            "hello",
            record,
            f"SELECT ledger, format, GREATEST({self.NOW}, horizon) FROM {self._ledger} WHERE one = 1",
        )

    def mark(self, receipt: Receipt) -> Command:
        if receipt.count > 1:
            # SYSDATE makes binlog_format=MIXED log the row, which a seal needs to be able to stop an applier.
            sql = (
                f"UPDATE {self._slot} SET n = {receipt.count}, touched = UNIX_TIMESTAMP(SYSDATE()) * 1000 "
                f"WHERE id = x'{receipt.slot}' AND is_open = 1 AND n = {receipt.count - 1}"
            )
            return Command("mark", sql.encode() + _ONE_ROW_CHANGED)
        # A locking read, to see past an old snapshot. A purge moves the horizon first, and deletes second.
        is_new_here = (
            f"(SELECT ledger = '{receipt.ledger}' AND horizon <= {_born(receipt.slot)} "
            f"FROM {self._ledger} WHERE one = 1 LOCK IN SHARE MODE)"
        )
        is_ours = f"{self._is_marked(receipt)} AND {is_new_here}"
        return command("mark", self._raise(receipt, "n + 1"), _check(_WRITABLE, (is_ours, errors.REFUSED)))

    def canary(self, receipt: Receipt) -> Command:
        return command("canary", "SET autocommit = 0", self._raise(receipt, str(receipt.count)))

    def require_canary(self, receipt: Receipt) -> Command:
        return command("require_canary", _check((self._is_marked(receipt), errors.UNDONE)))

    def seal(self, receipt: Receipt) -> list[Command]:
        ours = f"ledger = '{receipt.ledger}'"
        is_current = (
            f"(SELECT NOT {ours} OR timeline >= {receipt.timeline} FROM {self._ledger} WHERE one = 1)"
        )
        seal = command(
            "seal",
            _check(_WRITABLE, (is_current, errors.FORMER)),
            # It always changes the row, so that its COMMIT waits for the standby as any other does.
            f"INSERT INTO {self._slot} VALUES (x'{receipt.slot}', 0, 0, {self.NOW}) "
            f"ON DUPLICATE KEY UPDATE is_open = 0, touched = GREATEST(touched + 1, {self.NOW})",
            f"SELECT IF({ours} AND (n > 0 OR horizon <= {_born(receipt.slot)}), n, NULL) "
            f"FROM {self._slot}, {self._ledger} WHERE id = x'{receipt.slot}' AND is_open = 0 AND one = 1 "
            "LOCK IN SHARE MODE",
            answers=True,
        )
        return [_BEGIN, seal, END]

    def evict(self, orphans: Sequence[Orphan]) -> Sequence[Commands]:
        # One that waits for the standby is spared: ending it would show others a commit that only this has.
        find = (
            "SET @ridethrough = (SELECT id FROM information_schema.processlist "
            "WHERE id = {} AND IFNULL(state, '') NOT LIKE '%semi-sync%')"
        )
        return [
            [command("evict", find.format(each.backend), "KILL @ridethrough")]
            for each in orphans
            if each.backend
        ]

    def counts(self, slots: Sequence[str]) -> Command:
        each = (
            f"COALESCE((SELECT n FROM {self._slot} WHERE id = x'{slot}'), "
            f"IF(horizon <= {_born(slot)}, 0, ''))"
            for slot in slots
        )
        return command(
            "counts", f"SELECT CONCAT_WS(',', {', '.join(each)}) FROM {self._ledger} WHERE one = 1"
        )

    def tidy(self, retired: Sequence[str]) -> list[Command]:
        # A sealed slot stays, to bar a late commit. For a list the server may scan, and meet slots in use.
        each = [f"DELETE FROM {self._slot} WHERE id = x'{slot}' AND is_open = 1" for slot in retired]
        in_one_commit = [_BEGIN.sql.decode(), *each, END.sql.decode()] if each else []
        return [self.purge(_KEEP_SLOTS, *in_one_commit), END]

    def purge(self, keep: float, *also: str) -> Command:
        """Some idle slots and expired keys. It can turn a verdict into unknown, never into a wrong one."""
        hurry, relax = self.without_waiting()
        undo = f"ROLLBACK AND NO CHAIN NO RELEASE;\n{relax}"
        return command("tidy", hurry, *also, *self._purging(keep, _AT_ONCE), relax, tidy_up=undo)

    def prune(self, keep_seconds: float, limit: int) -> list[Command]:
        *first, requests, batches = self._purging(keep_seconds, limit)
        counted = command(
            "prune",
            *first,
            "SET @ridethrough_slots = ROW_COUNT()",
            requests,
            "SET @ridethrough_keys = ROW_COUNT()",
            batches,
            "SELECT @ridethrough_slots, @ridethrough_keys + ROW_COUNT()",
            answers=True,
        )
        return [counted, END]

    def remove(self) -> list[Command]:
        # The table that shows that all is there goes first.
        tables = ", ".join(map(self.table, ("ledger", "slot", "request", "batch")))
        return [command("remove", "SET SESSION lock_wait_timeout = 10", f"DROP TABLE IF EXISTS {tables}")]

    def _purging(self, keep: float, limit: int) -> list[str]:
        """The last three delete slots, keys and batches."""
        is_old = "id < UNHEX(LPAD(HEX(@ridethrough), 12, '0')) AND touched < @ridethrough"
        return [
            f"SET @ridethrough = CAST({self.NOW} - {round(keep * 1000)} AS SIGNED)",
            # Not SET, which would lock what it reads.
            f"SELECT IF(EXISTS(SELECT 1 FROM {self._slot} WHERE {is_old}), @ridethrough, NULL) "
            "INTO @ridethrough",
            f"UPDATE {self._ledger} SET horizon = GREATEST(horizon, @ridethrough) "
            "WHERE one = 1 AND @ridethrough IS NOT NULL",
            f"DELETE FROM {self._slot} WHERE {is_old} ORDER BY id LIMIT {limit}",
            *(
                f"DELETE FROM {self.table(name)} WHERE expires <= {self.NOW} ORDER BY expires LIMIT {limit}"
                for name in ("request", "batch")
            ),
        ]

    def _raise(self, receipt: Receipt, count: str) -> str:
        return (
            f"INSERT INTO {self._slot} VALUES (x'{receipt.slot}', 1, 1, {self.NOW}) "
            f"ON DUPLICATE KEY UPDATE n = IF(is_open, {count}, n), touched = {self.NOW}"
        )

    def _is_marked(self, receipt: Receipt) -> str:
        return f"(SELECT n = {receipt.count} FROM {self._slot} WHERE id = x'{receipt.slot}' AND is_open = 1)"


def _born(slot: str) -> int:
    return int(slot[:12], 16)


def _check(*checks: tuple[str, str]) -> str:
    """Plain SQL has no SIGNAL with a condition. A mode that does not exist is an error that quotes it."""
    failures = " ".join(f"WHEN ({condition}) IS NOT TRUE THEN '{message}'" for condition, message in checks)
    return f"SET SESSION sql_mode = CASE {failures} ELSE @@session.sql_mode END"


_WRITABLE = (IS_WRITABLE, errors.READ_ONLY)  # an administrator's rights override read_only
_ONE_ROW_CHANGED = b";\n" + _check(_WRITABLE, ("ROW_COUNT() = 1", errors.REFUSED)).encode()
