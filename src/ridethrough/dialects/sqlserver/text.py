"""What a batch of T-SQL plainly does. Its statements need no semicolons, so every word of it counts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ridethrough.dialects.base import Text
from ridethrough.dialects.text import remembering, squeezed, statements_in

ISOLATION = "TRANSACTION ISOLATION LEVEL"
DEFAULT_SETTINGS = {ISOLATION: "READ COMMITTED", "NOCOUNT": "OFF", "XACT_ABORT": "OFF"}
"""The options that batches commonly set for themselves."""


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z_@#$.])(?:{pattern})(?![\w@#$])")


_NOT_CODE = re.compile(r"""--[^\r\n]*|/\*|'[^']*+'?|"[^"]*+"?|\[(?:[^\]]|\]\])*+\]?""")
_COMMENT_MARK = re.compile(r"/\*|\*/")

_DEFINITION = re.compile(r"(create|alter|create or alter) (proc|procedure|function|trigger|view)\b")
_BEFORE_SAVEPOINT = "if @@trancount = 0 begin transaction"
_SAVEPOINT = re.compile(r"(save|rollback) tran(?:saction)? [\w?]+")
_CONTROL = _words(r"begin (?:distributed )?tran(?:saction)?|commit|rollback")
_OUTSIDE = re.compile(r"((create|alter|drop) (database|fulltext)|backup|restore|reconfigure|kill)\b")
_QUERY = re.compile(r"[( ]*(select|with)\b")
_CHANGE = _words("insert|update|delete|merge")
_OTHER_WRITE = _words(
    "into|exec|execute|create|alter|drop|truncate|grant|deny|revoke|dbcc|kill|backup|restore|writetext"
    "|updatetext|openquery|openrowset|opendatasource|next value for|send on|receive|conversation|begin dialog"
    "|(?:enable|disable) trigger"
)
_FURTHER_WORK = _words(
    "select|exec|execute|create|alter|drop|truncate|if|while|waitfor|declare|raiserror|throw"
)
_STARTS_HARMLESS = re.compile(r"[( ]*(select|with|set|declare|use|print|waitfor|if)\b")
_IDENTITY_SUFFIX = "; select scope_identity()"
_SETTING = _words(
    r"set (?:(transaction isolation level) (read \w+|repeatable read|\w+)|(nocount|xact_abort) (on|off))"
)
_SESSION_STATE = _words(
    r"set (?!null |default )\w+(?: ?, ?\w+)* (?:on|off)|set (?:identity_insert|lock_timeout|deadlock_priority"
    r"|language|datefirst|dateformat|context_info|rowcount|textsize)(?! ?[-+]?=)"
    r"|use(?! (?:hint|plan)\b)|exec(?:ute)? as|open symmetric key"
    r"|(?:sys\.)?sp_set_session_context|(?:sys\.)?sp_setapprole"
)
_TEMPORARY = re.compile(r"\b(?:create table|(?<!insert )(?<!merge )into) (#\w+)")
_SESSION_LOCK = re.compile(rb"sp_getapplock\b.*'session'", re.IGNORECASE | re.DOTALL)
_CALL = re.compile(r"\b(exec|execute|call)\b")


class Batch(NamedTuple):
    text: Text
    settings: dict[str, str]
    """What it makes of `DEFAULT_SETTINGS`."""
    only_sets: bool = False
    begins: bool = False
    """SQLAlchemy's way to make sure of a transaction before a savepoint."""
    calls: bool = False
    """It may run a procedure."""


def _code(sql: str) -> Iterator[str]:
    at = 0
    while found := _NOT_CODE.search(sql, at):
        yield sql[at : found.start()] + (" " if found[0][0] in "-/" else " ? ")
        at, depth = found.end(), int(found[0] == "/*")
        while depth:  # comments nest
            if not (mark := _COMMENT_MARK.search(sql, at)):
                return
            at, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
    yield sql[at:]


@remembering
def read_batch(sql: bytes) -> Batch:
    code = squeezed("".join(_code(sql.decode("latin-1")))).removesuffix(_IDENTITY_SUFFIX).strip("; ")
    if code == _BEFORE_SAVEPOINT:
        return Batch(Text(), {}, begins=True)
    if savepoint := _SAVEPOINT.fullmatch(code):
        return Batch(Text(undoes=savepoint[1] == "rollback"), {})
    if _DEFINITION.match(code):  # its body is not being run
        return Batch(Text(writes=True), {})
    if _OUTSIDE.match(code):
        return Batch(Text(writes=True, is_script=True, commits=True), {})
    settings = {(a or c).upper(): (b or d).upper() for a, b, c, d in _SETTING.findall(code)}
    rest = _SETTING.sub(" ", code).strip("; ")
    if settings and not rest:
        return Batch(Text(session_state=f"SET {next(iter(settings))}"), settings, only_sets=True)
    changes = len(_CHANGE.findall(rest))
    # A batch may start with a procedure's bare name.
    writes = bool(changes or _OTHER_WRITE.search(rest) or not _STARTS_HARMLESS.match(rest))
    is_one = len(statements_in(rest)) == 1
    is_one_change = is_one and changes == 1 and bool(_CHANGE.match(rest)) and not _FURTHER_WORK.search(rest)
    controls = bool(_CONTROL.search(rest))
    text = Text(
        writes=writes,
        is_query=is_one and not (writes or controls) and bool(_QUERY.match(rest)),
        # Whatever might fail with some of its work done.
        is_script=not is_one or (writes and not is_one_change),
        controls_transaction=controls,
        session_state=_session_state(sql, rest),
    )
    calls = bool(_CALL.search(rest)) or not (_STARTS_HARMLESS.match(rest) or _CHANGE.match(rest))
    return Batch(text, settings, calls=calls and not controls)


def _session_state(sql: bytes, code: str) -> str | None:
    if found := _SESSION_STATE.search(code):
        return found[0].upper()
    for table in _TEMPORARY.finditer(code):
        if not re.search(rf"drop table (if exists )?{table[1]}\b", code[table.end() :]):
            return "A #temporary table"
    return "sp_getapplock" if "sp_getapplock" in code and _SESSION_LOCK.search(sql) else None
