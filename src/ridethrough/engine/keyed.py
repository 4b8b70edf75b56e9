"""What `@transactional` returns, in every front end: the function, with `with_key`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload
from uuid import UUID

from ridethrough.engine.errands import Errand
from ridethrough.engine.keys import Key, as_key, claim_for

P = ParamSpec("P")
S = TypeVar("S")
T_co = TypeVar("T_co", covariant=True)

Invoke = Callable[[tuple[Any, ...], dict[str, Any], Errand | None], Any]
"""Run the function with these arguments. For an async one, it returns something to await."""


class Transactional(Protocol[P, T_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...

    def with_key(
        self,
        key: Key | str | int | UUID,
        scope: str | int | UUID = ...,
        *,
        wait: bool = ...,
        keep: float | timedelta = ...,
        name: str | None = ...,
        fingerprint: object = ...,
    ) -> Callable[P, T_co]:
        """The function, run at most once for this key. A repeat gets the first result."""

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self: "Transactional[Concatenate[S, Q], R]", instance: S, owner: type
    ) -> "Transactional[Q, R]": ...


Q = ParamSpec("Q")
R = TypeVar("R")


def keyed(function: Callable[..., Any], signature: inspect.Signature, invoke: Invoke, is_async: bool) -> Any:
    """`signature` is what callers see."""
    parameters = list(signature.parameters.values())
    is_method = bool(parameters) and parameters[0].name in ("self", "cls")
    without_self = signature.replace(parameters=parameters[is_method:])

    def bound_to(*instance: object) -> Any:
        def present(errand_for: Callable[[tuple[Any, ...], dict[str, Any]], Errand | None]) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                args = (*instance, *args)
                return invoke(args, kwargs, errand_for(args[is_method:], kwargs))

            async def call_async(*args: Any, **kwargs: Any) -> Any:
                return await call(*args, **kwargs)

            wrapper: Any = functools.wraps(function)(call_async if is_async else call)
            wrapper.__signature__ = without_self if instance else signature
            return wrapper

        def with_key(key: Any, scope: Any = "", **options: Any) -> Any:
            return present(
                functools.partial(claim_for, function, as_key(key, scope, **options), without_self)
            )

        wrapper = present(lambda args, kwargs: None)
        wrapper.with_key, wrapper.itself = with_key, weakref.ref(wrapper)
        wrapper.with_errand = lambda errand: present(lambda args, kwargs: errand)
        return wrapper

    return _Method(bound_to) if is_method else bound_to()


def is_transactional(function: object) -> bool:
    """Not for one with another decorator on top: that copies `with_errand`, which would pass it by."""
    return hasattr(function, "itself") and function.itself() is function


class _Method:
    """A plain function's `with_key` would not know its instance."""

    def __init__(self, bound_to: Callable[..., Any]) -> None:
        self._bound_to, self._unbound = bound_to, bound_to()
        functools.update_wrapper(self, self._unbound)
        self.itself = weakref.ref(self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._unbound if instance is None else self._bound_to(instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._unbound(*args, **kwargs)
