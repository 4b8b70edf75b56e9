"""The rules for a transactional function, in every front end."""

import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from ridethrough.errors import UsageError

T = TypeVar("T")

_UNFINISHED = (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)


def without_handle(function: Callable[..., Any]) -> tuple[bool, inspect.Signature]:
    """Whether the transaction's handle comes after `self`, and the signature that callers see."""
    if isinstance(function, staticmethod | classmethod):
        raise UsageError(f"Put @{type(function).__name__} above @transactional, not below it.")
    if not callable(function):
        raise UsageError("transactional takes its options by name, as in isolation='serializable'.")
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    is_method = bool(parameters) and parameters[0].name in ("self", "cls")
    kind = parameters[is_method].kind if len(parameters) > is_method else inspect.Parameter.KEYWORD_ONLY
    if kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
        name = getattr(function, "__qualname__", "The function")
        raise UsageError(f"{name} needs a parameter for the transaction: first, or right after self.")
    if kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[is_method]
    return is_method, signature.replace(parameters=parameters)


def require_finished(result: T) -> T:
    if isinstance(result, _UNFINISHED):
        if inspect.iscoroutine(result):
            result.close()
        raise UsageError(
            f"The function returned a {type(result).__name__}, which would run after its transaction. "
            "Nothing was committed. Await it or return a list; `async def` needs the asyncio interface."
        )
    return result


def require_same_isolation(wanted: str, actual: str | None) -> None:
    if actual != wanted:
        raise UsageError(
            f"This function asks for {wanted} isolation, inside a transaction that is {actual}. "
            "Ask for it on the outermost function."
        )
