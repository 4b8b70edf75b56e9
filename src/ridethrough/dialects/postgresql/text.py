"""What a statement plainly does, read from its text."""

import re
from collections.abc import Iterator, Mapping

from ridethrough.dialects.base import Ask, Effect, Text
from ridethrough.dialects.text import remembering, squeezed, statements_in

__all__ = ["effects", "read_text"]

_NOT_CODE = re.compile(
    r"""--[^\n\r]*
    | (?P<comment>/\*)
    | (?<![\w$])e'(?:[^'\\]|\\.|'')*+'?
    | '[^']*+'?
    | "[^"]*+"?
    | (?<![\w$])(?P<dollars>\$(?:[^\W\d]\w*)?\$)""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_FUNCTION_BODY = re.compile(r"\bbegin atomic\b(?: ?end\b|.*?; ?end\b|.*)")

_QUERY = re.compile(r"[( ]*(select|with|values|table)\b")
_QUERY_WRITES = re.compile(r"\b(insert|update|delete|merge|into|share|pg_notify)\b")
_WRITES_NOTHING = re.compile(
    r"(show|set|reset|fetch|move|close|lock|savepoint|release|rollback|listen|unlisten)\b"
)
_MAY_HOLD_QUERY = re.compile(r"(explain|declare)\b")
_CONTROL = re.compile(
    r"(begin|start transaction|commit|end|abort|prepare transaction)\b"
    r"|rollback\b(?!( work| transaction)? to\b)"
)
_COPY = re.compile(r"copy\b.*\b(stdin|stdout)\b")
_SESSION_STATE = re.compile(
    r"""^(set\b(?!\ (local|transaction|constraints)\b) | (reset|listen|prepare|discard|load)\b)
    | ^create(\ or\ replace)?(\ global|\ local)?\ temp(orary)?\b(?!.*\bon\ commit\ drop\b)
    | \binto\ temp(orary)?\ (?!\(|values\b|select\b|default\b|as\b)
    | ^declare\b.*\bwith\ hold\b
    | \bpg_(try_)?advisory_lock(_shared)?(?=\ ?\()
    | \bset_config(?=\ ?\(([^()]|\([^()]*\))*,\ ?false\ ?\))""",
    re.VERBOSE,
)
_MAY_SET_STATE = re.compile(r"\bset_config(?! ?\(([^()]|\([^()]*\))*, ?true ?\))")
_DEFINITION = re.compile(r"(create|alter|grant|revoke|comment)\b(?!.{0,20}\btemp(orary)?\b)")


async def effects(ask: Ask, names: frozenset[str]) -> Mapping[str, Effect]:
    return {}  # no text has names: the server says whether a transaction wrote, and every table rolls back


def _read(sql: bytes) -> Text:
    # Every keyword is ASCII, so any one-byte decoding will do.
    code = squeezed("".join(_code_in(sql.decode("latin-1"))))
    statements = statements_in(_FUNCTION_BODY.sub("", code))
    writes = any(map(_writes, statements))
    state = (_SESSION_STATE.search(each) for each in statements if not _DEFINITION.match(each))
    return Text(
        writes=writes,
        is_query=len(statements) == 1 and not writes and bool(_QUERY.match(statements[0])),
        is_script=len(statements) > 1,
        controls_transaction=any(map(_CONTROL.match, statements)),
        may_set_state=bool(_MAY_SET_STATE.search(code)),
        redefines=any(each.startswith(("create", "alter", "drop")) for each in statements),
        undoes=any(each.startswith("rollback") for each in statements),
        copies=any(map(_COPY.match, statements)),
        session_state=next((found.group().strip().upper() for found in state if found), None),
    )


read_text = remembering(_read)


def _writes(statement: str) -> bool:
    if _QUERY.match(statement) or _MAY_HOLD_QUERY.match(statement):
        return bool(_QUERY_WRITES.search(statement))
    return not _WRITES_NOTHING.match(statement)


def _code_in(sql: str) -> Iterator[str]:
    """The pieces of `sql` outside comments and quotes, with a stand-in for each of those."""
    position = 0
    while found := _NOT_CODE.search(sql, position):
        yield sql[position : found.start()]
        position = found.end()
        if found["comment"]:
            position = _end_of_comment(sql, position)
        elif dollars := found["dollars"]:
            closing = sql.find(dollars, position)
            position = len(sql) if closing < 0 else closing + len(dollars)
        yield " " if found.group().startswith(("--", "/*")) else " ? "
    yield sql[position:]


def _end_of_comment(sql: str, position: int) -> int:
    depth = 1  # comments nest
    for edge in _COMMENT_EDGE.finditer(sql, position):
        depth += 1 if edge.group() == "/*" else -1
        if depth == 0:
            return edge.end()
    return len(sql)
