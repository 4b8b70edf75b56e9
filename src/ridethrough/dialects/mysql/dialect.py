"""The dialect for one database on a MySQL or MariaDB server."""

from collections.abc import Mapping
from functools import cache

from ridethrough.dialects.base import Activity, Ask, Command, Commands, Effect, Fault, Role, Text
from ridethrough.dialects.key_tables import command
from ridethrough.dialects.mysql import catalogue, errors, roles
from ridethrough.dialects.mysql.ledger import LedgerTables
from ridethrough.dialects.mysql.text import read_course

# Spelled out, because completion_type can make either one begin a transaction or end the session.
COMMIT = Command("commit", b"COMMIT AND NO CHAIN NO RELEASE")
ROLLBACK = Command("rollback", b"ROLLBACK AND NO CHAIN NO RELEASE")

_SHOW_ISOLATION = Command(
    "show_isolation", b"SELECT /*M! @@tx_isolation */ /*!80000 @@transaction_isolation */"
)


@cache
def begin(isolation: str | None, read_only: bool | None, /) -> Command:
    level = f"SET TRANSACTION ISOLATION LEVEL {isolation.upper()}" if isolation else ""
    return command("begin", level, "START TRANSACTION READ ONLY" if read_only else "START TRANSACTION")


class MySQL(LedgerTables):
    SYSTEM = "mysql"
    COMMIT, ROLLBACK = COMMIT, ROLLBACK
    PLACEHOLDER = "%s"
    MOST_PARAMETERS = 30_000

    def read_text(self, sql: bytes) -> Text:
        return read_course(sql).text

    def fault(self, error: BaseException) -> Fault | None:
        return errors.fault(error)

    def server_answered(self, error: BaseException) -> bool:
        return errors.server_answered(error)

    def confirms_rollback(self, error: BaseException) -> bool:
        return errors.confirms_rollback(error)

    async def effects(self, ask: Ask, names: frozenset[str]) -> Mapping[str, Effect]:
        return await catalogue.effects(ask, names)

    def around_read(self, may_write: bool) -> tuple[Commands, Commands]:
        # The server refuses when it opens the tables, before a function could catch the error.
        return ((begin(None, True),), (COMMIT,)) if may_write else ((), ())

    def begin(self, isolation: str | None, read_only: bool | None, deferrable: bool) -> Command:
        return begin(isolation, read_only)

    async def isolation(self, ask: Ask) -> str | None:
        return str((await ask(_SHOW_ISOLATION))[0]).lower().replace("-", " ")

    async def role(self, ask: Ask) -> Role:
        return await roles.role(ask, self.table("ledger"))

    async def is_still_standby(self, ask: Ask) -> bool:
        return await roles.is_still_standby(ask)

    async def activity(self, ask: Ask, recent: float) -> Activity:
        return await roles.activity(ask, recent)
