"""What MySQL and MariaDB mean by their errors."""

import re

from ridethrough.dialects.base import Fault
from ridethrough.transient import Transient, classifiers, unwrapped

NOT_APPLIED = {
    1020,  # the row has changed since the snapshot
    1040,  # too many connections
    1042,  # the client's name could not be looked up
    1047,  # a Galera node that is not ready
    1203,  # too many connections for this user
    1205,  # lock wait timeout
    1213,  # deadlock
    1412,  # the table was altered since the snapshot
    2002,  # no connection to the socket
    2003,  # no connection to the host
    2005,  # unknown host
    3032,  # offline mode
    3101,  # a conflict in group replication
}

MAYBE_APPLIED = {
    1053,  # shutting down
    1158,
    1159,
    1160,
    1161,  # four ways to fail at reading or writing a packet
    1927,  # killed
    2006,  # gone away
    2013,  # lost
    2026,  # TLS broke off
    2055,
    3169,  # killed
    4031,  # idle for too long
}

ROLLS_BACK = {1020, 1180, 1181, 1206, 1213, 1598, 1614, 3100, 3101}
"""After these the server has undone the whole transaction, and not just the statement."""

LOCK_TIMEOUT, TOO_LARGE, HOST_BLOCKED, NO_SUCH_TABLE = 1205, 1153, 1129, 1146

# What our own checks say when they fail.
REFUSED = "ridethrough: the slot is sealed or purged"
READ_ONLY = "ridethrough: this server is read-only"
FORMER = "ridethrough: this server is a former primary"
UNDONE = "ridethrough: a procedure rolled back"
_OWN = {
    REFUSED: Fault.SLOT_REFUSED,
    READ_ONLY: Fault.READ_ONLY,
    FORMER: Fault.STALE_SERVER,
    UNDONE: Fault.UNDONE,
}

_FAULTS = {
    1020: Fault.CONFLICT,
    1213: Fault.CONFLICT,
    3101: Fault.CONFLICT,
    LOCK_TIMEOUT: Fault.LOCK_TIMEOUT,
    1836: Fault.READ_ONLY,
    1874: Fault.READ_ONLY,
    1040: Fault.CROWDED,
    1203: Fault.CROWDED,
    HOST_BLOCKED: Fault.CROWDED,  # permanent, and not to be asked again at once
    NO_SUCH_TABLE: Fault.UNKNOWN_NAME,
    1305: Fault.UNKNOWN_NAME,
    1370: Fault.UNKNOWN_NAME,  # or one that this account may not see yet
    1792: Fault.WROTE,
    TOO_LARGE: Fault.TOO_BIG,
    1197: Fault.TOO_BIG,
    1206: Fault.TOO_BIG,
    1969: Fault.TOO_BIG,
    3024: Fault.TOO_BIG,
}
_HOPELESS = re.compile(r"certificate|SSL is required|not support (SSL|TLS)", re.IGNORECASE)


def number(error: BaseException) -> int | None:
    """None for an error that is not a MySQL driver's. 0 is a driver's own, as for a closed connection."""
    error = unwrapped(error)[-1]
    if type(error).__module__.partition(".")[0] not in ("pymysql", "MySQLdb") or not error.args:
        return None
    return first if isinstance(first := error.args[0], int) else None


def fault(error: BaseException) -> Fault | None:
    code = number(error)
    if code == 1231:
        return next((kind for words, kind in _OWN.items() if words in str(error)), None)
    if code == 1290:  # it names the option that forbids the statement, which may be another
        return Fault.READ_ONLY if re.search(r"read[-_]only", str(error)) else None
    if code == NO_SUCH_TABLE and re.search(r"\.ridethrough_(ledger|slot|request|batch)\b", str(error)):
        return Fault.NO_LEDGER
    return _FAULTS.get(code or 0)


def server_answered(error: BaseException) -> bool:
    return bool(code := number(error)) and not 2000 <= (code or 0) < 3000


def confirms_rollback(error: BaseException) -> bool:
    # A COMMIT that is interrupted, or that fails in the binary log, may have taken effect.
    return number(error) in (1213, 3101, 1205, 1020, 1142) or fault(error) in (
        Fault.READ_ONLY,
        Fault.SLOT_REFUSED,
    )


def classify(error: BaseException) -> Transient | None:
    code = number(error)
    if code in (2002, 2003, 2026) and _HOPELESS.search(str(error)):
        return None
    if code in NOT_APPLIED:
        return Transient.NOT_APPLIED
    is_closed = code == 0 and type(error).__name__ == "InterfaceError"
    return Transient.MAYBE_APPLIED if code in MAYBE_APPLIED or is_closed else None


classifiers.append(classify)
