"""How one transaction is to run."""

from typing import NamedTuple

from ridethrough.errors import InvalidValue

_LEVELS = ("read uncommitted", "read committed", "repeatable read", "serializable")


class Options(NamedTuple):
    isolation: str | None = None
    read_only: bool = False
    idempotent: bool = False


def options_from(isolation: object, read_only: bool, idempotent: bool) -> Options:
    level = None
    if isolation is not None:
        # A driver's enum gives its name.
        level = " ".join(str(getattr(isolation, "name", isolation)).lower().replace("_", " ").split())
        if level not in _LEVELS:
            raise InvalidValue(
                f"isolation must be one of {', '.join(map(repr, _LEVELS))}, not {isolation!r}."
            )
    return Options(level, bool(read_only), bool(idempotent))
