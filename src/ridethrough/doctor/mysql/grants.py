"""What SHOW GRANTS lets an account do to one database's rows."""

import re
from collections.abc import Iterable

from ridethrough.doctor.mysql.filters import like

Rights = frozenset[tuple[str, str]]
"""Each a table as SQL spells it, or *, and a right to it."""

_NEEDED = ("SELECT", "INSERT", "UPDATE", "DELETE", "EXECUTE")
_NAME = r'\*|`(?:[^`]|``)*`|"(?:[^"]|"")*"|\w+'
_LINE = re.compile(rf"(GRANT|REVOKE) (.*?) ON ({_NAME})\.({_NAME}) (?:TO|FROM) ")


def rights_in(database: str, lines: Iterable[str]) -> Rights:
    held: set[tuple[str, str]] = set()
    for verb, rights, where, table in (found.groups() for found in map(_LINE.match, lines) if found):
        name = where[1:-1].replace(where[0] * 2, where[0]) if where[0] in '`"' else where
        if where == "*" or name == database or (table == "*" and like(name, database)):
            named = re.sub(r" \(.*?\)", "", rights).split(", ")  # without the columns
            these = {(table, right) for right in _NEEDED if right in named or "ALL PRIVILEGES" in named}
            held = held | these if verb == "GRANT" else held - these
    return frozenset(held)


def lacking(wanted: Rights, held: Rights) -> dict[str, list[str]]:
    """By table."""
    found: dict[str, list[str]] = {}
    for table, right in sorted(wanted - held):
        if ("*", right) not in held and (table == "*" or right != "EXECUTE"):
            found.setdefault(table, []).append(right)
    return found
