"""How one transaction is to run."""

import inspect
from typing import NamedTuple

from ridethrough.errors import InvalidValue

_LEVELS = ("read uncommitted", "read committed", "repeatable read", "serializable")


class Options(NamedTuple):
    isolation: str | None = None
    read_only: bool | None = None
    """None leaves it to the server's default."""
    idempotent: bool = False
    deferrable: bool = False


def options_from(isolation: object, read_only: bool, idempotent: bool) -> Options:
    level = None
    if isolation is not None:
        # A driver's enum gives its name.
        level = " ".join(str(getattr(isolation, "name", isolation)).lower().replace("_", " ").split())
        if level not in _LEVELS:
            raise InvalidValue(
                f"isolation must be one of {', '.join(map(repr, _LEVELS))}, not {isolation!r}."
            )
    return Options(level, bool(read_only) or None, bool(idempotent))


def check_callback(name: str, callback: object, may_be_async: bool) -> None:
    if callback is not None and not callable(callback):
        raise InvalidValue(f"{name} takes a function, not {type(callback).__name__}.")
    if not may_be_async and inspect.iscoroutinefunction(callback):
        raise InvalidValue(f"{name} takes a plain function here, not an `async def`.")
