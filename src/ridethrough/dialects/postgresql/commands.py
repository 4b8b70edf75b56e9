"""The commands that shape a transaction."""

import re
from functools import cache, lru_cache

from ridethrough.dialects.base import Ask, Command, Commands
from ridethrough.dialects.postgresql.errors import WROTE

__all__ = [
    "BAR_COMMIT",
    "COMMIT",
    "READ_GUARD",
    "ROLLBACK",
    "UNBAR_COMMIT",
    "around_read",
    "begin",
    "close_cursor",
    "declare_prefix",
    "fetch",
    "isolation",
    "label",
    "release",
    "rollback_to",
    "savepoint",
]

COMMIT = Command("commit", b"COMMIT")
ROLLBACK = Command("rollback", b"ROLLBACK")

# Plain SQL has no RAISE, and these two must work with no ledger installed. Asking for a setting
# that does not exist raises, only when it is evaluated, and puts our sentence in the server's log.
READ_GUARD: Commands = (
    Command(
        "read_guard",
        b"SELECT pg_catalog.current_setting('%s') "
        b"WHERE pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL" % WROTE.encode(),
        recurs=True,
    ),
)
# COMMIT runs a held cursor to its end, and so fails for as long as this one is open.
BAR_COMMIT: Commands = (
    Command(
        "bar_commit",
        b"DECLARE ridethrough_bar NO SCROLL CURSOR WITH HOLD FOR "
        b"SELECT pg_catalog.current_setting('ridethrough: the body must not commit')",
    ),
)
UNBAR_COMMIT: Commands = (Command("unbar_commit", b"CLOSE ALL"),)


def around_read(may_write: bool) -> tuple[Commands, Commands]:
    return (), READ_GUARD


async def isolation(ask: Ask) -> str | None:
    return (await ask(Command("show_isolation", b"SHOW transaction_isolation")))[0]


@cache
def begin(isolation: str | None, read_only: bool | None, deferrable: bool) -> Command:
    level = f" ISOLATION LEVEL {isolation.upper()}" if isolation else ""
    access = {None: "", True: " READ ONLY", False: " READ WRITE"}[read_only]
    return Command("begin", f"BEGIN{level}{access}{' DEFERRABLE' * deferrable}".encode())


@lru_cache(maxsize=512)
def label(application: str, tag: str) -> Commands:
    # The server cuts the name at 63 bytes. SET, unlike set_config(), takes no snapshot.
    name = re.sub(r"[^ -~]|['\\]", "?", application)[: 62 - len(tag)]
    return (Command("label", f"SET LOCAL application_name = '{f'{name} {tag}'.lstrip()}'".encode()),)


def savepoint(number: int) -> Command:
    return Command("savepoint", b"SAVEPOINT ridethrough_%d" % number)


def release(number: int) -> Command:
    return Command("release", b"RELEASE ridethrough_%d" % number)


def rollback_to(number: int) -> Command:
    return Command("rollback_to", b"ROLLBACK TO ridethrough_%d" % number)


def declare_prefix(cursor: int) -> bytes:
    return b"DECLARE ridethrough_%d NO SCROLL CURSOR FOR " % cursor


def fetch(cursor: int, rows: int) -> Command:
    return Command("fetch", b"FETCH %d FROM ridethrough_%d" % (rows, cursor))


def close_cursor(cursor: int) -> Command:
    return Command("close_cursor", b"CLOSE ridethrough_%d" % cursor)
