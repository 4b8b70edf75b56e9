"""Results and arguments as bytes: MessagePack, by the function's return annotation. Never pickle."""

import functools
import hashlib
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from ridethrough.errors import UsageError

_ERRORS = (TypeError, ValueError, OverflowError, RecursionError, NotImplementedError, msgspec.MsgspecError)


def _from_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # Pydantic
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"{type(value).__name__} cannot be encoded")


def _to_model(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    raise TypeError(f"{kind.__name__} cannot be decoded")


_encode = msgspec.msgpack.Encoder(enc_hook=_from_model).encode
_encode_in_order = msgspec.msgpack.Encoder(enc_hook=_from_model, order="deterministic").encode


def canonical(value: object) -> bytes:
    """The same bytes for equal values, in any process."""
    try:
        return _encode_in_order(value)
    except _ERRORS as error:
        raise UsageError(
            f"A repeat of this key could not be told from another request: {error}. "
            "Give the key a fingerprint= that stands for the input."
        ) from None


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


class ResultCodec:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._type = _return_type(function)

    def encode(self, result: Any) -> bytes:
        """Raises unless a repeat would get an equal result of the same type."""
        try:
            back = self.decode(stored := _encode(result))
            if back == result and (type(back) is type(result) or type(back) is float):
                return stored
            problem = f"it would come back as another value, of type {type(back).__name__}"
        except _ERRORS as error:
            problem = str(error)
        raise UsageError(
            f"The function's {type(result).__name__} result cannot be stored for its key: {problem}. "
            "Nothing was committed. Annotate the return type, and return plain values or dataclasses."
        )

    def decode(self, stored: bytes) -> Any:
        return msgspec.msgpack.decode(stored, type=self._type, dec_hook=_to_model)


def _return_type(function: Callable[..., Any]) -> Any:
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    annotation = getattr(function, "__annotations__", {}).get("return", Any)
    # By itself: the other annotations may name what is imported only for type checkers.
    holder = types.SimpleNamespace(__annotations__={"return": annotation})
    try:
        return typing.get_type_hints(holder, getattr(function, "__globals__", {}))["return"]
    except NameError:
        return Any
