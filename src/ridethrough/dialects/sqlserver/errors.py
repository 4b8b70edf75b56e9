"""What SQL Server and its ODBC drivers mean by their errors. A set holds numbers and SQLSTATEs."""

import re

from ridethrough.dialects.base import Fault
from ridethrough.transient import Transient, classifiers, unwrapped

_CONFLICTS = {
    1204,  # out of locks
    1205,  # deadlock victim
    3960,  # update conflict under snapshot isolation
    *(41301, 41302, 41305, 41325, 41839),  # conflicts on memory-optimized tables
}
_CROWDED = {10928, 10929, 10936, 40501, 49918, 49919, 49920}
CANNOT_OPEN_DATABASE = 4060
READ_ONLY_DATABASE = 3906

NOT_APPLIED: set[int | str] = {
    *_CONFLICTS,
    *_CROWDED,
    922,  # the database is being recovered
    CANNOT_OPEN_DATABASE,
    4221,  # a secondary is not ready for reads
    18401,  # the server is running its upgrade scripts
    40613,  # the database is moving, or resuming from a pause
    *(42108, 42109),  # a SQL pool is paused or warming up
    "08001",  # no connection could be made
}

# The network's 64, 121, 233, 10053, 10054 and 10060 come with 08S01 or 08001. They are not listed, because
# the server uses some of the same numbers for mistakes in SQL.
MAYBE_APPLIED: set[int | str] = {
    596,  # the session was killed
    6005,  # the server is shutting down
    *(40143, 40197, 40540),  # Azure is failing over
    *(20003, 20004, 20006, 20017, 20047),  # FreeTDS: timed out, read or write failed, closed, dead
    *("08S01", "08007", "40003"),
}

WRONG_REPLICA: set[int | str] = {
    976,  # a secondary that cannot be read
    978,  # a secondary, without ApplicationIntent=ReadOnly
    983,  # neither primary nor secondary just now
    988,  # no quorum
    READ_ONLY_DATABASE,
}

_NO_TRANSACTION, _UNCOMMITTABLE = 3902, 3930

# pyodbc ends its message with the number and the ODBC function. Whatever the server quoted comes before.
_ENDING = re.compile(r"\((-?\d+)\) \((SQL\w+)\)\Z")
_HOPELESS = re.compile(r"certificate|encryption not supported|connection string attribute", re.IGNORECASE)


def _read(error: BaseException) -> tuple[str | None, int | None, str | None]:
    """The SQLSTATE, the number and the ODBC function."""
    error = unwrapped(error)[-1]
    if type(error).__module__ != "pyodbc" or len(error.args) != 2:
        return None, None, None
    ending = _ENDING.search(str(error.args[1]))
    return (error.args[0], int(ending[1]), ending[2]) if ending else (error.args[0], None, None)


def error_number(error: BaseException) -> int | None:
    """SQL Server's number for an error of pyodbc's, or for SQLAlchemy's wrapper of one."""
    return _read(error)[1] or None


def is_among(error: BaseException, codes: set[int | str]) -> bool:
    return not codes.isdisjoint(_read(error)[:2])


def classify(error: BaseException) -> Transient | None:
    state, number, function = _read(error)
    if state == "08001" and _HOPELESS.search(str(error)):
        return None
    if number == READ_ONLY_DATABASE:  # transient only if the engine finds that the server's role has changed
        return None
    if is_among(error, MAYBE_APPLIED):
        return Transient.MAYBE_APPLIED
    login_timed_out = (state, function) == ("HYT00", "SQLDriverConnect")
    is_refusal = login_timed_out or is_among(error, NOT_APPLIED) or is_among(error, WRONG_REPLICA)
    return Transient.NOT_APPLIED if is_refusal else None


def fault(error: BaseException) -> Fault | None:
    number = error_number(error)
    if number == READ_ONLY_DATABASE:
        return Fault.READ_ONLY if number in WRONG_REPLICA else None
    return Fault.CONFLICT if number in _CONFLICTS else Fault.CROWDED if number in _CROWDED else None


def is_disconnect(error: BaseException) -> bool:
    """A connection to a replica that answers no queries is of no more use than a lost one."""
    is_shut_out = is_among(error, WRONG_REPLICA) and error_number(error) != READ_ONLY_DATABASE
    return is_shut_out or is_among(error, MAYBE_APPLIED)


def confirms_rollback(error: BaseException) -> bool:
    return error_number(error) in (*_CONFLICTS, _NO_TRANSACTION, _UNCOMMITTABLE)


classifiers.append(classify)
