"""Running the same `async def` code for blocking callers."""

from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose awaits all block instead of suspending."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    except RuntimeError as error:
        # Python wraps a StopIteration that leaves a coroutine; a blocking caller expects its own error.
        if isinstance(error.__cause__, StopIteration) and str(error) == "coroutine raised StopIteration":
            raise error.__cause__ from None
        raise
    coroutine.close()
    raise AssertionError("a blocking call suspended")
