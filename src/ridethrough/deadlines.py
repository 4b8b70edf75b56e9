"""A hard limit on every wait inside a block."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from ridethrough.errors import DeadlineExceeded, InvalidValue


class Deadline:
    """Changed when its block ends, so that a task which outlives the block is free of it."""

    def __init__(self, ends: float, outer: "Deadline | None" = None) -> None:
        self.ends = ends
        self.outer = outer


innermost: ContextVar[Deadline | None] = ContextVar("ridethrough_deadline", default=None)


def current_deadline() -> float:
    """A time on the monotonic clock."""
    ends, each = math.inf, innermost.get()
    while each:
        ends, each = min(ends, each.ends), each.outer
    return ends


def to_seconds(name: str, duration: object) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise InvalidValue(f"{name} must be a number of seconds or a timedelta, not {duration!r}.")
    return float(seconds)


@contextmanager
def deadline(seconds: float | timedelta) -> Iterator[None]:
    """End every wait of ridethrough's inside the block after `seconds`. Nested deadlines only shorten."""
    own = Deadline(time.monotonic() + to_seconds("deadline", seconds), innermost.get())
    innermost.set(own)
    try:
        yield
    finally:
        own.ends = math.inf
        innermost.set(own.outer)


def deadline_exceeded(doing: str, cause: BaseException | None = None) -> DeadlineExceeded:
    error = DeadlineExceeded(f"The deadline passed {doing}. Nothing was committed.")
    error.__cause__ = cause
    return error
