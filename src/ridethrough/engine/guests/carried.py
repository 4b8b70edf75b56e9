"""Objects that outlive an attempt. A rolled-back id or change must not reach the rerun unnoticed."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from ridethrough.engine.arguments import closed_over, rewinder, values_in
from ridethrough.errors import UsageError

_MUTABLE = (dict, list, set)


class Mapper(Protocol):
    """What an ORM's objects look like."""

    def is_entity(self, value: object) -> bool: ...
    def columns(self, entity: Any) -> dict[str, Any]:
        """The values that are loaded, by which a second change would show."""

    def snapshot(self, entity: Any) -> Callable[[], None]:
        """A function that puts the object back as it is now."""

    def related(self, entity: Any) -> Iterable[object]:
        """The objects that it has loaded."""


def plain_copy(value: Any) -> Any:
    """JSON and array values are changed in place. An ORM's tracking subclass becomes its plain type."""
    if not isinstance(value, _MUTABLE):
        return value
    return copy.deepcopy(next(kind for kind in _MUTABLE if isinstance(value, kind))(value))


def keep_values(values: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """A function that gives these values back: the same objects, with the contents that they have now."""
    values = dict(values)
    contents = [(value, plain_copy(value)) for value in values.values() if isinstance(value, _MUTABLE)]

    def give_back() -> dict[str, Any]:
        for value, content in contents:
            refill(value, copy.deepcopy(content))
        return values

    return give_back


def refill(collection: Any, content: Any) -> None:
    """Through the built-in type, so that a tracking subclass does not record it as a change."""
    kind: Any = type(content)
    kind.clear(collection)
    (kind.extend if kind is list else kind.update)(collection, content)


class Carried:
    """Arguments, attributes of `self` and what the function closes over are put back as they were.

    Any other object is first seen when it is saved, and can only be put back as it was then. If the
    rerun saves it with other values, the function has changed it twice, and that is refused.
    """

    def __init__(
        self,
        mapper: Mapper,
        arguments: Iterable[object],
        function: object = None,
        instance: object = None,
        restores_on_failure: bool = False,
    ) -> None:
        self.mapper = mapper
        self._rewind = rewinder(arguments, function, instance)
        others = [*closed_over(function), getattr(instance, "__dict__", None)]
        self._restorers: dict[int, Callable[[], None]] = {}
        self._first_saved: dict[int, dict[str, Any]] = {}
        self._unchecked: dict[int, dict[str, Any]] = {}
        self.restores_on_failure = restores_on_failure
        """For a batch, which tries the same objects again in smaller chunks."""
        self.before_rerun: list[Callable[[], None]] = []
        found = values_in([*arguments, *others])
        for value in found:
            if mapper.is_entity(value) and id(value) not in self._restorers:
                self._restorers[id(value)] = mapper.snapshot(value)
                found += mapper.related(value)

    def touch(self, entity: object) -> None:
        """The function is about to save this object."""
        key = id(entity)  # its restorer keeps it alive
        if key not in self._restorers:
            self._restorers[key] = self.mapper.snapshot(entity)
            self._first_saved[key] = {
                name: plain_copy(value) for name, value in self.mapper.columns(entity).items()
            }
        elif (first := self._unchecked.pop(key, None)) is not None:
            now = self.mapper.columns(entity)
            if changed := [name for name in now if name in first and _differ(first[name], now[name])]:
                raise UsageError(
                    f"A {type(entity).__name__} made outside the transactional function has another "
                    f"{', '.join(changed)} on the rerun, so a change that was rolled back may be applied "
                    "twice. Nothing was committed. Make it inside the function, or pass it as an argument."
                )

    def reset(self) -> None:
        for step in (*filter(None, [self._rewind]), *self.before_rerun):
            step()
        self.restore()
        self._unchecked = dict(self._first_saved)

    def restore(self) -> None:
        for restore in self._restorers.values():
            restore()


def _differ(first: object, second: object) -> bool:
    # An SQL expression or an array compares to something that is not a bool.
    return first is not second and (first == second) is False
