"""A rerun must get the same arguments as the first attempt."""

import dataclasses
import functools
import inspect
import types
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from ridethrough.errors import UsageError

_PLAIN = {int, str, float, bool, bytes, type(None)}
_CONTAINERS = (list, tuple, set, frozenset, dict)
_MOST_CONTAINERS = 1000


def values_in(arguments: Iterable[Any]) -> list[Any]:
    """The arguments that are not plain values, with those inside lists, dicts and dataclasses."""
    found, containers = [], [arguments]
    for container in containers:
        for value in container.values() if isinstance(container, dict) else container:
            if (kind := type(value)) in _PLAIN:
                continue
            if _is_dataclass(kind) and len(containers) < _MOST_CONTAINERS:
                containers.append(getattr(value, "__dict__", ()))
            if not issubclass(kind, _CONTAINERS):
                found.append(value)
            elif len(containers) < _MOST_CONTAINERS:
                containers.append(value)
    return found


_is_dataclass: Callable[[Any], bool] = functools.lru_cache(maxsize=512)(dataclasses.is_dataclass)


def closed_over(function: object) -> list[object]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        try:  # noqa: SIM105 (this is on every transaction's path)
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            pass
    return values


def rewinder(
    arguments: Iterable[Any], function: object = None, instance: object = None
) -> Callable[[], None] | None:
    """What to do before a rerun, if any argument is used up by reading it."""
    # An async upload wraps a plain file.
    found = [
        vars(each).get("file", each) if hasattr(each, "__dict__") else each
        for each in values_in(arguments)
        if _is_stream(each)
    ]
    streams = [(each, _position(each)) for each in found]
    # Other iterators from outside, such as counters, are often meant to go on.
    outside = [*closed_over(function), *getattr(instance, "__dict__", {}).values()]
    unread: list[Any] = [each for each in outside if type(each) is types.GeneratorType and each.gi_frame]
    if not streams and not unread:
        return None

    def rewind() -> None:
        for stream, position in [*streams, *((each, None) for each in unread if not each.gi_frame)]:
            if position is None or getattr(stream, "closed", False):
                raise UsageError(
                    f"The transaction must run again, but its {type(stream).__name__} can be read "
                    "only once. Nothing was committed. Pass a list, or an open file that can seek."
                )
            stream.seek(position)

    return rewind


def _is_stream(argument: object) -> bool:
    kind: Any = type(argument)
    verdict = _is_stream_type(kind)  # by type: asking a lazy object for an attribute may load it
    return hasattr(argument, "read") if verdict is None else verdict


@functools.lru_cache(maxsize=512)
def _is_stream_type(kind: Any) -> bool | None:
    if issubclass(kind, Iterator | AsyncIterator):
        return True
    if hasattr(kind, "__enter__"):  # tempfile's wrappers pass attributes on to their file
        return None
    return hasattr(kind, "read") and hasattr(kind, "close")


def _position(stream: Any) -> int | None:
    try:
        can_seek = not inspect.iscoroutinefunction(stream.seek) and stream.seekable()
        return int(stream.tell()) if can_seek else None
    except (AttributeError, OSError, ValueError):
        return None
