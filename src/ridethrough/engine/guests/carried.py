"""Objects that outlive an attempt. A rolled-back id or change must not reach the rerun unnoticed."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from ridethrough.engine.arguments import rewinder, values_in
from ridethrough.errors import UsageError


class Mapper(Protocol):
    """What an ORM's objects look like."""

    def is_entity(self, value: object) -> bool: ...
    def columns(self, entity: Any) -> dict[str, Any]:
        """The values that are loaded."""

    def snapshot(self, entity: Any) -> Callable[[], None]:
        """A function that puts the object back as it is now."""


def detached_copy(values: dict[str, Any]) -> dict[str, Any]:
    """JSON and array values are changed in place, so they are copied too."""
    return {
        key: copy.deepcopy(value) if type(value) in (dict, list) else value for key, value in values.items()
    }


def closed_over(function: object) -> list[object]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


class Carried:
    """Arguments, and objects that the function closes over, are put back as they were before the call.

    Any other object is first seen when it is saved, and can only be put back as it was then. If the
    rerun saves it with other values, the function has changed it twice, and that is refused.
    """

    def __init__(self, mapper: Mapper, arguments: Iterable[object], others: Iterable[object] = ()) -> None:
        self.mapper = mapper
        self._rewind = rewinder(arguments)
        self._restorers: dict[int, Callable[[], None]] = {}
        self._first_saved: dict[int, dict[str, Any]] = {}
        self._unchecked: dict[int, dict[str, Any]] = {}
        self.before_rerun: list[Callable[[], None]] = []
        for value in values_in([*arguments, *others]):
            if mapper.is_entity(value):
                self._restorers[id(value)] = mapper.snapshot(value)

    def touch(self, entity: object) -> None:
        """The function is about to save this object."""
        key = id(entity)  # its restorer keeps it alive
        if key not in self._restorers:
            self._restorers[key] = self.mapper.snapshot(entity)
            self._first_saved[key] = detached_copy(self.mapper.columns(entity))
        elif (first := self._unchecked.pop(key, None)) is not None:
            now = self.mapper.columns(entity)
            if changed := [name for name in now if name in first and _differ(first[name], now[name])]:
                raise UsageError(
                    f"A {type(entity).__name__} made outside the transactional function has another "
                    f"{', '.join(changed)} on the rerun, so a change that was rolled back may be applied "
                    "twice. Nothing was committed. Make it inside the function, or pass it as an argument."
                )

    def reset(self) -> None:
        for step in (*filter(None, [self._rewind]), *self.before_rerun, *self._restorers.values()):
            step()
        self._unchecked = dict(self._first_saved)


def _differ(first: object, second: object) -> bool:
    # An SQL expression or an array compares to something that is not a bool.
    return first is not second and (first == second) is False
