"""SQLite. It has no connection to lose and waits for its own locks, so nothing is ever run again."""

import re

from ridethrough.dialects.base import Command, Fault, Text
from ridethrough.dialects.key_tables import KeyTables
from ridethrough.dialects.plain import code_of, standard_text
from ridethrough.dialects.text import remembering, statements_in

_TRIGGER_BODY = re.compile(r"(\bcreate (?:temp\w* )?trigger\b).*?; ?end\b")
_PRAGMA = r"pragma (?:\w+ ?\. ?)?"
_OUTSIDE = re.compile(
    rf"(vacuum|attach|detach)\b|{_PRAGMA}(wal_checkpoint|(?!user_version|application_id|defer_)\w+ ?=)"
)
_SESSION_STATE = re.compile(
    rf"attach\b|create temp(orary)?\b|{_PRAGMA}"
    r"(?!user_version|application_id|defer_|journal_mode ?= ?(wal|\?)|page_size|auto_vacuum)\w+(?= ?=)"
)


@remembering
def _read(sql: bytes) -> Text:
    statements = statements_in(_TRIGGER_BODY.sub(r"\1", code_of(sql)))
    state = next(filter(None, map(_SESSION_STATE.match, statements)), None)
    return standard_text(statements)._replace(
        commits=any(map(_OUTSIDE.match, statements)),
        session_state=state.group().upper() if state else None,
    )


class SQLite(KeyTables):
    SYSTEM = "sqlite"
    RETRIES = STREAMS = False
    MOST_PARAMETERS = 30_000

    NOW = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
    OWNER = "x''"
    KEEP_EXISTING = "ON CONFLICT DO NOTHING"
    LATEST = ""

    def read_text(self, sql: bytes) -> Text:
        return _read(sql)

    def begin(self, isolation: str | None, read_only: bool | None, deferrable: bool) -> Command:
        # A transaction that takes the write lock only when it first writes cannot wait for it.
        return Command("begin", b"BEGIN;\nPRAGMA query_only = ON" if read_only else b"BEGIN IMMEDIATE")

    def is_disconnect(self, error: BaseException) -> bool:
        return False

    def confirms_rollback(self, error: BaseException) -> bool:
        name = getattr(error, "sqlite_errorname", "")
        return name.startswith(("SQLITE_BUSY", "SQLITE_CONSTRAINT", "SQLITE_FULL", "SQLITE_ERROR"))

    def fault(self, error: BaseException) -> Fault | None:
        return None

    def before_key(self) -> list[str]:
        place, rest = (
            "owner BLOB, scope BLOB, name BLOB",
            "expires INTEGER, turn BLOB, PRIMARY KEY (owner, scope, name)",
        )
        statements = []
        for name, columns in (
            ("request", "fingerprint BLOB, result BLOB"),
            ("batch", "done INTEGER, digest BLOB"),
        ):
            table = self.table(name)
            statements += [
                f"CREATE TABLE IF NOT EXISTS {table} ({place}, {columns}, {rest})",
                f"CREATE INDEX IF NOT EXISTS {table}_expires ON {table} (expires)",
                f"DELETE FROM {table} WHERE rowid IN "
                f"(SELECT rowid FROM {table} WHERE expires <= {self.NOW} LIMIT 10)",
            ]
        return statements

    def require(self, condition: str, otherwise: str) -> str:
        # Only a trigger can RAISE. A bad JSON path is an error that quotes itself.
        return f"SELECT json_extract('{{}}', 'ridethrough: {otherwise}') WHERE NOT {condition}"


SQLITE = SQLite()
