"""What all readers of a statement's text share."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")

_SHORT, _LONG = 8192, 1_000_000


def remembering(read: Callable[[bytes], T]) -> Callable[[bytes], T]:
    read_short = lru_cache(maxsize=2048)(read)
    read_long = lru_cache(maxsize=16)(read)  # an ORM's bulk inserts repeat too

    def read_text(sql: bytes) -> T:
        if len(sql) <= _SHORT:
            return read_short(sql)
        return read_long(sql) if len(sql) <= _LONG else read(sql)

    return read_text


def squeezed(code: str) -> str:
    return " ".join(code.lower().split())


def statements_in(code: str) -> list[str]:
    return [part.strip() for part in code.split(";") if part.strip()]
