"""A hard limit on every wait inside a block."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from ridethrough.errors import DeadlineExceeded, InvalidValue

current_deadline: ContextVar[float] = ContextVar("ridethrough_deadline", default=math.inf)
"""A time on the monotonic clock."""


def to_seconds(name: str, duration: object) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise InvalidValue(f"{name} must be a number of seconds or a timedelta, not {duration!r}.")
    return float(seconds)


@contextmanager
def deadline(seconds: float | timedelta) -> Iterator[None]:
    """End every wait of ridethrough's inside the block after `seconds`. Nested deadlines only shorten."""
    ends = time.monotonic() + to_seconds("deadline", seconds)
    reset = current_deadline.set(min(ends, current_deadline.get()))
    try:
        yield
    finally:
        current_deadline.reset(reset)


def deadline_exceeded(doing: str, cause: BaseException | None = None) -> DeadlineExceeded:
    error = DeadlineExceeded(f"The deadline passed {doing}. Nothing was committed.")
    error.__cause__ = cause
    return error
