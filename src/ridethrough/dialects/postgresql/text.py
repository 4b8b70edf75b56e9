"""What a statement plainly does, read from its text."""

import re
from collections.abc import Iterator
from functools import lru_cache

from ridethrough.dialects.base import Text

_SHORT, _LONG = 8192, 1_000_000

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


def read_text(sql: bytes) -> Text:
    if len(sql) <= _SHORT:
        return _read_short(sql)
    return _read_long(sql) if len(sql) <= _LONG else _read(sql)


def _read(sql: bytes) -> Text:
    # Every keyword is ASCII, so any one-byte decoding will do.
    code = " ".join("".join(_code_in(sql.decode("latin-1"))).lower().split())
    statements = [part.strip() for part in _FUNCTION_BODY.sub("", code).split(";") if part.strip()]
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


_read_short = lru_cache(maxsize=2048)(_read)
_read_long = lru_cache(maxsize=16)(_read)  # an ORM's bulk inserts repeat too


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
