"""The little T-SQL that the tests and SQLAlchemy need, as SQLite's SQL."""

import re

_LITERAL = r"'(?:[^']|'')*'"
_COMMENT = r"--[^\n]*|/\*.*?\*/"
_STATEMENT = re.compile(rf"(?:{_LITERAL}|\[[^]]*]|{_COMMENT}|[^;])+", re.DOTALL)
_IF = re.compile(
    r"(?:IF|WHILE)\s+(.+?)\s+((?:BEGIN|COMMIT|ROLLBACK|SAVE|THROW|SET)\b.*)", re.IGNORECASE | re.DOTALL
)
_IF_ABSENT = re.compile(r"IF\s+(NOT EXISTS\s*\(.+?\))\s+(INSERT\b.*)", re.IGNORECASE | re.DOTALL)

_REWRITES = {
    r"@@(\w+)": r"at_\1()",
    r"@P(\d+)": r"?\1",
    r"\(max\)": "",
    r"\bdbo\.": "",
    r"\bsys\.(\w+)": r"temp.\1",
    r"\bWITH \([A-Z, ]*LOCK[A-Z, ]*\)": "",
    r"\b(?:big)?int(?:eger)?(?: NOT NULL)? IDENTITY(?:\(1, ?1\))?": "INTEGER",
    r"\b(\d+) ?/ ?0\b": "divide_by_zero()",
    r"^TRUNCATE TABLE": "DELETE FROM",
    r"^SELECT TOP \(?([?\d]+)\)? (.*)": r"SELECT \2 LIMIT \1",
    r"\bOUTPUT ((?:(?:inserted|deleted)\.\w+(?: AS \w+)?(?:, )?)+)(.*)": r"\2 RETURNING \1",
    r"\b(?:inserted|deleted)\.": "",
}


def statements(batch):
    """Each statement between semicolons, with the condition of its IF, or of a WHILE of up to ten turns."""
    for text in _STATEMENT.findall(batch):
        if text := re.sub(rf"({_LITERAL})|{_COMMENT}", r"\1", text, flags=re.DOTALL).strip():
            guarded = _IF.fullmatch(text) or _IF_ABSENT.fullmatch(text)
            yield from [guarded.groups() if guarded else (None, text)] * (
                10 if text[:6].upper() == "WHILE " else 1
            )


def to_sqlite(statement):
    literals = re.findall(_LITERAL, statement)
    statement = re.sub(rf"(?:\bN)?{_LITERAL}", "\0", statement)
    for pattern, replacement in _REWRITES.items():
        statement = re.sub(pattern, replacement, statement, flags=re.IGNORECASE | re.DOTALL)
    return re.sub("\0", lambda _: literals.pop(0), statement)
