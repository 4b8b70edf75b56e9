"""What a statement plainly does, read from its text."""

import re
from typing import NamedTuple

from ridethrough.dialects.base import Text
from ridethrough.dialects.text import remembering, squeezed, statements_in

_NOT_CODE = re.compile(
    r"""(?P<comment>(?:--(?=\s|\Z)|\#)[^\n]* | /\*M?!\d* | /\*.*?(?:\*/|\Z) | \*/)
    | '(?:[^'\\]|\\.)*+'?
    | "(?P<maybe_name>(?:[^"\\]|\\.)*+)"?
    | `(?P<name>(?:[^`]|``)*+)`?""",
    re.VERBOSE | re.DOTALL,
)
_WORD = re.compile(
    r"(?<![\w$@])(?!\d+(?:e\d*)?\b|0x[0-9a-f]+\b)([\w$]{1,64})(?![\w$])\s*(\(?)", re.IGNORECASE
)
_LONGEST_NAME = 64
_BRACKET = re.compile(r"\s*\(")
CALLED = "\0"
"""Ends a name that a bracket follows, as one does a function's."""
# Looking its names up would be the statement that it asks about.
_LOOKS_BACK = re.compile(r"\b(found_rows|row_count) ?\(|@@(session\.)?(warning|error)_count")
# Its body has semicolons, and runs later.
_PROGRAM = re.compile(
    r"(^|;) ?(create|alter) (or replace )?(definer ?=[^;]*? )?(aggregate )?"
    r"(procedure|function|trigger|event)\b.*"
)
_FOR_ONE_STATEMENT = re.compile(r"\bset statement .*? for ")

_QUERY = re.compile(r"[( ]*(select|with|values|table)\b")
_QUERY_WRITES = re.compile(r"\b(update|delete|share|into)\b")
_WRITES_NOTHING = re.compile(
    r"(show|set|savepoint|release|rollback|use|describe|desc|help|checksum|kill)\b|explain (?!analyze)"
)
_NAMES_MATTER = re.compile(
    r"[( ]*(select|with|values|table|insert|update|delete|replace|load|call|do)\b|set .*\("
)
_OPENS = re.compile(
    r"begin( work)?$|start transaction\b|xa (start|begin)\b|(commit|rollback)\b.*\band chain\b"
)
_ENDS = re.compile(
    r"commit\b|rollback\b(?!( work)? to\b)|xa (commit|rollback)\b"
    r"|set\b.*\bautocommit ?:?= ?(1|on|true)"
)
_CONTROLS = re.compile(r"xa (end|prepare)\b|(un)?lock tables?\b|set\b.*\bautocommit\b")
_COMMITS = re.compile(
    r"(create|drop)\b(?!( or replace)? temporary\b| prepare\b)"
    r"|(alter|rename|truncate|grant|revoke|flush|reset)\b"
    r"|(install|uninstall|optimize|repair|check|cache|load index|set password|set default role|change)\b"
    r"|analyze (\w+ )?table\b|(start|stop) (slave|replica)\b"
)
_MAY_COMMIT = re.compile(r"(call|execute|begin not atomic)\b")
_SESSION_STATE = re.compile(
    r"^set\b(?! (transaction|global|persist\w*|password|default role)\b| ?@(?!@)| ?@@(global|persist))"
    r"|^(use|prepare|handler)\b|^create( or replace)? temporary\b|\bget_lock(?= ?\()"
)
_SETS_VARIABLE = re.compile(r"^set ?@(?!@)|@[\w ?]*:=|\binto ?@|^call\b.*@")


class Course(NamedTuple):
    """What a link must know to follow the server's transaction, which not every driver reports."""

    text: Text
    leaves_open: bool | None = None
    """Whether a transaction is open afterwards, where the text decides that."""
    locks_tables: bool | None = None
    only_sets: bool = False
    """It needs no transaction, and may have to come before the one that it is meant for."""
    shapes_next: bool = False
    """It is SET TRANSACTION, which holds for the next one only."""
    uses_no_table: bool = False
    """So the server may not count its transaction as begun."""
    declines_to_wait: bool = False
    is_one: bool = False
    """It is not empty, leaves no quote or comment open, and has no semicolon but at its end, even in one."""


def names_in(sql: str) -> frozenset[str]:
    code, quoted = _code_and_quoted_names(sql)
    return _names(code, quoted)


def _names(code: str, quoted: list[str]) -> frozenset[str]:
    return frozenset(quoted + [word + CALLED * bool(bracket) for word, bracket in _WORD.findall(code)])


def _code_and_quoted_names(sql: str) -> tuple[str, list[str]]:
    names = []

    def stand_in(found: re.Match[str]) -> str:
        name = found["name"] or found["maybe_name"]
        if name and len(name) <= _LONGEST_NAME and (found["name"] or name.isidentifier()):
            names.append(
                name.replace("``", "`").replace("%%", "%") + CALLED * bool(_BRACKET.match(sql, found.end()))
            )
        return " " if found["comment"] else " ? "

    return _NOT_CODE.sub(stand_in, sql), names


def _read(sql: bytes) -> Course:
    # What is left open takes this semicolon in, as it would a statement that was sent behind it.
    spelled, quoted = _code_and_quoted_names(sql.decode(errors="replace") + "\n;")
    code = _FOR_ONE_STATEMENT.sub("", _PROGRAM.sub(r"\1create", squeezed(spelled)))
    statements = ["call"] if code.startswith("begin not atomic") else statements_in(code)
    writes = any(map(_writes, statements))
    leaves_open = locks_tables = None
    for each in statements:
        if each.startswith(("lock table", "unlock table")):
            locks_tables = each.startswith("lock")
        elif _OPENS.match(each):
            leaves_open, locks_tables = True, False
        elif _ENDS.match(each) or _COMMITS.match(each):
            leaves_open = False
        elif leaves_open is False:
            leaves_open = None
    state = next(
        filter(None, (_SESSION_STATE.search(each) for each in statements if not _COMMITS.match(each))), None
    )
    has_names = any(map(_NAMES_MATTER.match, statements))
    text = Text(
        writes=writes,
        is_query=len(statements) == 1 and not writes and bool(_QUERY.match(statements[0])),
        is_script=len(statements) > 1,
        controls_transaction=any(
            kind.match(each) for each in statements for kind in (_OPENS, _ENDS, _CONTROLS)
        ),
        session_state=state.group().strip().upper() if state else None,
        may_set_state=any(map(_SETS_VARIABLE.search, statements)),
        undoes=any(each.startswith("rollback") for each in statements),
        commits=any(map(_COMMITS.match, statements)),
        may_commit=any(map(_MAY_COMMIT.match, statements)),
        names=_names(spelled, quoted) if has_names and not _LOOKS_BACK.search(code) else frozenset(),
    )
    return Course(
        text,
        leaves_open,
        locks_tables,
        only_sets=not has_names and all(each.startswith(("set", "show", "use")) for each in statements),
        shapes_next=len(statements) == 1 and code.startswith("set transaction"),
        uses_no_table=all(_QUERY.match(each) and " from " not in each for each in statements),
        declines_to_wait=bool(re.search(r"\bnowait\b", code)),
        is_one=bool(statements) and spelled.endswith(";") and b";" not in sql.rstrip(b"; \t\r\n"),
    )


def _writes(statement: str) -> bool:
    if _QUERY.match(statement):
        return bool(_QUERY_WRITES.search(statement))
    return not _WRITES_NOTHING.match(statement)


read_course = remembering(_read)
