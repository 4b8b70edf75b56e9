"""What PostgreSQL means by its errors."""

import re

from ridethrough.dialects.base import Fault
from ridethrough.transient import Transient, classifiers, unwrapped

__all__ = ["MAYBE_APPLIED", "NOT_APPLIED", "confirms_rollback", "fault", "server_answered"]

NOT_APPLIED = {
    "40001",  # serialization failure, or a conflict with recovery on a standby
    "40P01",  # deadlock
    "55P03",  # lock timeout
    "53300",  # too many connections
    "53400",  # configuration limit exceeded
    "57P03",  # starting up or shutting down
    "08001",
    "08004",
}

MAYBE_APPLIED = {
    "08000",
    "08003",
    "08006",
    "08007",
    "40003",  # statement completion unknown
    "57P01",  # terminated by an administrator or a shutdown
    "57P02",  # terminated by another backend's crash
    "57P05",  # idle session timeout
    "25P03",  # idle in transaction timeout
}

WROTE = "ridethrough: this query wrote, and is handled as a write"

_FAULTS = {
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "26000": Fault.STALE_PLAN,
    "42P05": Fault.STALE_PLAN,
    "25006": Fault.READ_ONLY,
    "53300": Fault.CROWDED,
    "25001": Fault.NEEDS_AUTOCOMMIT,
    "2D000": Fault.NEEDS_AUTOCOMMIT,
    "57014": Fault.TOO_BIG,
    "25P04": Fault.TOO_BIG,
    "53200": Fault.TOO_BIG,
    "54000": Fault.TOO_BIG,
    "54001": Fault.TOO_BIG,
    "21000": Fault.SAME_ROW_TWICE,
    "RT001": Fault.SLOT_REFUSED,
    "RT003": Fault.STALE_SERVER,
    "3F000": Fault.NO_LEDGER,
    "42883": Fault.NO_LEDGER,
    "42P01": Fault.NO_LEDGER,
}

# Failures to connect that have no code: libpq's own, and PgBouncer's, which gives 08P01 for everything.
# The server's English is here too, for connections that were made without asking for the code.
_HOPELESS = re.compile(
    r"authentication (method|failed)|no password supplied|no such (database|user)|no pg_hba\.conf entry"
    r'|(database|role) ".*" does not exist|certificate|private key|does not support SSL|SSL required'
    r"|channel binding|invalid \w+ value|invalid integer value|unsupported startup parameter|weak sslmode"
    r"|number of parameters must"
)

_TOO_MANY_PARAMETERS = re.compile(r"number of (parameters must be between|query arguments cannot exceed)")

_CONNECTION_ERRORS = {
    ("psycopg", "OperationalError"),
    ("psycopg2", "OperationalError"),
    ("asyncpg.exceptions", "PostgresConnectionError"),
}

# NOWAIT shares its code with lock_timeout, but there the user asked not to wait.
_LOCK_TIMEOUT_SOURCES = {None, "ProcessInterrupts"}


def _code(error: BaseException) -> str | None:
    error = unwrapped(error)[-1]
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _source(error: BaseException) -> str | None:
    error = unwrapped(error)[-1]
    in_asyncpg: str | None = getattr(error, "server_source_function", None)
    return in_asyncpg or getattr(getattr(error, "diag", None), "source_function", None)


def _is_connection_error(error: BaseException) -> bool:
    return any((cls.__module__, cls.__name__) in _CONNECTION_ERRORS for cls in type(error).mro())


def fault(error: BaseException) -> Fault | None:
    code = _code(error)
    if code == "0A000" and _source(error) == "RevalidateCachedQuery":
        return Fault.STALE_PLAN
    if code == "42704" and WROTE in str(error):
        return Fault.WROTE
    if code is None and _TOO_MANY_PARAMETERS.search(str(unwrapped(error)[-1])):
        return Fault.TOO_BIG
    return _FAULTS.get(code or "")


def server_answered(error: BaseException) -> bool:
    """Whether PostgreSQL itself refused, as opposed to the network or a pooler."""
    return _code(error) not in (None, "08P01")


def confirms_rollback(error: BaseException) -> bool:
    # Left out: trouble with the connection, the machine or the server itself, and cancellation.
    code = _code(error)
    return code is not None and code not in MAYBE_APPLIED and code[:2] not in ("08", "53", "57", "58", "XX")


def _classify(error: BaseException) -> Transient | None:
    code = _code(error)
    if code == "55P03" and _source(error) not in _LOCK_TIMEOUT_SOURCES:
        return None
    if code in NOT_APPLIED or fault(error) is Fault.STALE_PLAN:
        return Transient.NOT_APPLIED
    if code in MAYBE_APPLIED:
        return Transient.MAYBE_APPLIED
    # A real protocol mistake names the server function that found it. A pooler's 08P01 does not.
    if code in (None, "08P01") and not _source(error) and _is_connection_error(error):
        return None if _HOPELESS.search(str(error)) else Transient.MAYBE_APPLIED
    return None


classifiers.append(_classify)
