"""The T-SQL that the engine sends. There is no ledger."""

from ridethrough.dialects.base import Ask, Command, Fault, Role, Server, Text
from ridethrough.dialects.plain import PlainDialect
from ridethrough.dialects.sqlserver import errors
from ridethrough.dialects.sqlserver.text import read_batch
from ridethrough.transient import Transient

_ROLE = Command(
    "role", b"SELECT @@SERVERNAME, CAST(DATABASEPROPERTYEX(DB_NAME(), 'Updateability') AS nvarchar(128))"
)
_ISOLATION = Command(
    "isolation", b"SELECT transaction_isolation_level FROM sys.dm_exec_sessions WHERE session_id = @@SPID"
)
_LEVELS = (None, "read uncommitted", "read committed", "repeatable read", "serializable", "snapshot")


class SQLServer(PlainDialect):
    SYSTEM = "mssql"
    MOST_PARAMETERS = 2000

    # Only the outermost COMMIT commits, and a procedure that failed in a savepoint may have left a BEGIN.
    COMMIT = Command("commit", b"WHILE @@TRANCOUNT > 1 COMMIT; COMMIT")
    ROLLBACK = Command("rollback", b"IF @@TRANCOUNT > 0 ROLLBACK")

    def classify(self, error: BaseException) -> Transient | None:
        return errors.classify(error)

    def is_disconnect(self, error: BaseException) -> bool:
        return errors.is_disconnect(error)

    def confirms_rollback(self, error: BaseException) -> bool:
        return errors.confirms_rollback(error)

    def fault(self, error: BaseException) -> Fault | None:
        return errors.fault(error)

    def quote(self, name: str) -> str:
        return "[" + name.replace("]", "]]") + "]"

    def read_text(self, sql: bytes) -> Text:
        return read_batch(sql).text

    def begin(self, isolation: str | None, read_only: bool | None, deferrable: bool) -> Command:
        """The link keeps to the modes: here a level belongs to the session, and there is no READ ONLY."""
        return Command("begin", b"", ((isolation or "").upper().encode(), b"read only" * bool(read_only)))

    def savepoint(self, number: int) -> Command:
        return Command("savepoint", b"SAVE TRANSACTION ridethrough_%d" % number)

    def release(self, number: int) -> Command:
        return Command("release", b"")

    def rollback_to(self, number: int) -> Command:
        return Command("rollback_to", b"ROLLBACK TRANSACTION ridethrough_%d" % number)

    async def isolation(self, ask: Ask) -> str | None:
        return _LEVELS[int((await ask(_ISOLATION))[0] or 0)]

    async def role(self, ask: Ask) -> Role:
        name, updateability = await ask(_ROLE)
        writable = updateability != "READ_ONLY"
        return Role(Server("", name or "", 1 if writable else None, writable), 0, None)


SQLSERVER = SQLServer()
