"""Results and arguments as bytes: MessagePack, by the function's return annotation. Never pickle."""

import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import inspect
import types
import typing
import uuid
from collections.abc import Callable, Iterable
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
_encode_in_order = msgspec.msgpack.Encoder(order="deterministic").encode
_PLAIN = {
    type(None),
    bool,
    int,
    float,
    str,
    bytes,
    decimal.Decimal,
    uuid.UUID,
    datetime.date,
    datetime.datetime,
}


def _spelled_out(value: Any) -> Any:
    """With all that makes it differ: its class, and fields that it would leave out or mask when stored."""
    kind = type(value)
    if kind in _PLAIN or (kind in (tuple, list) and _PLAIN.issuperset(map(type, value))):
        return value
    if isinstance(value, enum.Enum):
        return [kind.__qualname__, value.name]
    if isinstance(value, dict):
        return (
            {key: _spelled_out(each) for key, each in value.items()}
            if _has_text_keys(value)
            else _in_order(value.items())
        )
    if isinstance(value, set | frozenset):
        return _in_order(value)
    if isinstance(value, list | tuple):
        return [kind.__qualname__] * hasattr(kind, "_fields") + [_spelled_out(each) for each in value]
    if hasattr(value, "get_secret_value"):  # only its hash is stored
        return _spelled_out(value.get_secret_value())
    if hasattr(value, "model_fields_set"):
        return [kind.__qualname__, _spelled_out(dict(value)), sorted(value.model_fields_set)]
    if dataclasses.is_dataclass(value):
        return [
            kind.__qualname__,
            {f.name: _spelled_out(getattr(value, f.name)) for f in dataclasses.fields(value)},
        ]
    return value


def _has_text_keys(mapping: dict[Any, Any]) -> bool:
    return all(type(key) is str for key in mapping)


def _in_order(values: Iterable[Any]) -> list[bytes]:
    return sorted(_encode_in_order(_spelled_out(each)) for each in values)


def canonical(value: object) -> bytes:
    """The same bytes for equal values, in any process."""
    try:
        return _encode_in_order(_spelled_out(value))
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
