"""What lets a statement that was written for a server run on SQLite too."""

import datetime
import decimal
import re
import sqlite3
import uuid
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from ridethrough.dialects.plain import NOT_CODE
from ridethrough.dialects.sqlite import SQLITE
from ridethrough.drivers.dbapi.statement import DbapiStatement

_PLACEHOLDER = re.compile(rf"({NOT_CODE.pattern})|%s\b|%\((\w+)\)s", re.DOTALL)
_AS_TEXT = {decimal.Decimal, uuid.UUID, datetime.date, datetime.time, datetime.datetime}


class SQLiteStatement(DbapiStatement):
    def run_on(self, cursor: Any) -> Any:
        sql = self.sql.decode() if isinstance(self.sql, bytes) else self.sql
        if self.is_many:
            return cursor.executemany(_in_qmarks(sql), map(_bindable, self.params))
        if self.params is not None:
            return cursor.execute(_in_qmarks(sql), _bindable(self.params))
        return cursor.execute(sql)

    def parts(self) -> list["SQLiteStatement"]:
        """A script's statements, since executescript would commit."""
        if not self.text.is_script or self.params is not None:
            return [self]
        return [SQLiteStatement(SQLITE, each, None) for each in _split(self.template.decode())]


@lru_cache(maxsize=512)
def _in_qmarks(sql: str) -> str:
    """`%s` and `%(name)s` as SQLite spells them. In a statement that has one, `%%` is `%`."""
    changed = _PLACEHOLDER.sub(lambda found: found[1] or (f":{found[2]}" if found[2] else "?"), sql)
    return sql if changed == sql else changed.replace("%%", "%")


def _bindable(params: Any) -> Any:
    if isinstance(params, Mapping):
        return dict(zip(params, _bindable(list(params.values())), strict=True))
    if _AS_TEXT.isdisjoint(map(type, params)):
        return params
    return [
        str(value) if type(value) in _AS_TEXT and not _has_adapter(type(value)) else value for value in params
    ]


def _has_adapter(kind: type) -> bool:
    """Of the program's own. Those that come with sqlite3 are deprecated."""
    adapter = sqlite3.adapters.get((kind, sqlite3.PrepareProtocol))
    return adapter is not None and getattr(adapter, "__module__", "") != "sqlite3.dbapi2"


def _split(script: str) -> Iterator[str]:
    start = 0
    for found in re.finditer(rf"{NOT_CODE.pattern}|(;)", script, re.DOTALL):
        if found[1] and sqlite3.complete_statement(statement := script[start : found.end()]):
            yield statement
            start = found.end()
    if script[start:].strip():
        yield script[start:]
