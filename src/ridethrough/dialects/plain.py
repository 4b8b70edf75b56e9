"""A database that speaks standard SQL and has no ledger. Other dialects start from this one."""

import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ridethrough.dialects.base import (
    Activity,
    Ask,
    Command,
    Commands,
    Effect,
    Fault,
    Orphan,
    Role,
    Server,
    Text,
)
from ridethrough.dialects.text import remembering, squeezed, statements_in
from ridethrough.errors import UsageError
from ridethrough.transient import Transient, classify, unwrapped

NOT_CODE = re.compile(r"""--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*+'?|"[^"]*+"?|`[^`]*+`?|\[[^\]]*+\]""", re.DOTALL)

_QUERY = re.compile(r"[( ]*(select|with|values)\b")
_WRITES = re.compile(r"\b(insert|update|delete|merge|into|exec|execute|create|alter|drop|truncate)\b")
_CONTROL = re.compile(r"(begin|start transaction|commit|end)\b|rollback\b(?!( work| transaction)? to\b)")
_SAVEPOINT = re.compile(r"(savepoint|release|rollback)\b")


def code_of(sql: bytes) -> str:
    """In lower case, without comments and quotes. Keywords are ASCII, so any one-byte decoding will do."""
    return squeezed(NOT_CODE.sub(lambda found: " " if found[0][0] in "-/" else " ? ", sql.decode("latin-1")))


def standard_text(statements: Sequence[str]) -> Text:
    is_query = [bool(_QUERY.match(each)) and not _WRITES.search(each) for each in statements]
    return Text(
        writes=any(
            not (reads or _SAVEPOINT.match(each)) for each, reads in zip(statements, is_query, strict=True)
        ),
        is_query=is_query == [True],
        is_script=len(statements) > 1,
        controls_transaction=any(map(_CONTROL.match, statements)),
        undoes=any(each.startswith("rollback") for each in statements),
    )


@remembering
def _read(sql: bytes) -> Text:
    return standard_text(statements_in(code_of(sql)))


class PlainDialect:
    """Reads and confirmed rollbacks rerun, and a lost reply to a write is `CommitUnknown`.

    Override `classify`, or set `RETRIES = False`.
    """

    SYSTEM = "other_sql"
    RETRIES = STREAMS = True
    LEDGER_FORMAT = 0

    COMMIT = Command("commit", b"COMMIT")
    ROLLBACK = Command("rollback", b"ROLLBACK")
    READ_GUARD: Commands = ()
    BAR_COMMIT: Commands = ()
    UNBAR_COMMIT: Commands = ()
    PING = Command("ping", b"SELECT 1")
    PLACEHOLDER = "?"
    MOST_PARAMETERS = 999

    def classify(self, error: BaseException) -> Transient | None:
        """It is asked about every database's errors, so it must answer None for those of others."""
        return None

    def is_disconnect(self, error: BaseException) -> bool:
        return classify(error) is Transient.MAYBE_APPLIED

    def ends_transaction(self, error: BaseException) -> bool:
        """Whether the server may have rolled back more than the statement. Only a savepoint then saves it."""
        return True

    def confirms_rollback(self, error: BaseException) -> bool:
        is_refusal = any(kind.__name__ == "IntegrityError" for kind in type(unwrapped(error)[-1]).mro())
        return is_refusal or classify(error) is Transient.NOT_APPLIED

    def fault(self, error: BaseException) -> Fault | None:
        return Fault.CONFLICT if classify(error) is Transient.NOT_APPLIED else None

    def server_answered(self, error: BaseException) -> bool:
        return False

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def read_text(self, sql: bytes) -> Text:
        return _read(sql)

    async def effects(self, ask: Ask, names: frozenset[str]) -> Mapping[str, Effect]:
        return {}

    def around_read(self, may_write: bool) -> tuple[Commands, Commands]:
        return (), ()

    def begin(self, isolation: str | None, read_only: bool | None, deferrable: bool) -> Command:
        """A DB-API driver begins by itself, so this only sets the modes."""
        modes = [f"ISOLATION LEVEL {isolation.upper()}"] if isolation else []
        modes += ["READ ONLY"] if read_only else []
        return Command("begin", f"SET TRANSACTION {', '.join(modes)}".encode() if modes else b"")

    def label(self, application: str, tag: str) -> Commands:
        return ()

    def savepoint(self, number: int) -> Command:
        return Command("savepoint", b"SAVEPOINT ridethrough_%d" % number)

    def release(self, number: int) -> Command:
        return Command("release", b"RELEASE SAVEPOINT ridethrough_%d" % number)

    def rollback_to(self, number: int) -> Command:
        return Command("rollback_to", b"ROLLBACK TO SAVEPOINT ridethrough_%d" % number)

    # A stream's cursor is the driver's own, so its link answers these two.

    def fetch(self, cursor: int, rows: int) -> Command:
        return Command("fetch", b"", (b"%d" % cursor, b"%d" % rows))

    def close_cursor(self, cursor: int) -> Command:
        return Command("close_cursor", b"", (b"%d" % cursor,))

    async def isolation(self, ask: Ask) -> str | None:
        return None

    async def role(self, ask: Ask) -> Role:
        """Whichever server accepts the login is the primary."""
        return Role(Server("", "", 1, writable=True), 0, None)

    async def is_still_standby(self, ask: Ask) -> bool:
        return False

    async def activity(self, ask: Ask, recent: float) -> Activity:
        await ask(self.PING)
        return Activity(frozenset(), frozenset(), False)

    def evict(self, orphans: Sequence[Orphan]) -> Sequence[Commands]:
        return ()

    def claim(self, place: tuple[str, str], fingerprint: str, seconds: float, wait: bool) -> Command:
        self._refuse_key()

    def complete(self, owner: str, place: tuple[str, str], result: bytes) -> Command:
        self._refuse_key()

    def advance(
        self, place: tuple[str, str], move: tuple[int, str, int, str], seconds: float | None
    ) -> Command:
        self._refuse_key()

    def after_chunk(self, place: tuple[str, str]) -> Commands:
        return ()

    def _refuse_key(self) -> NoReturn:
        raise UsageError(
            "A key is stored in the ledger, and ridethrough has none for this database. Give the table a "
            "unique key column, skip the write if its key is there, and pass idempotent=True."
        )
