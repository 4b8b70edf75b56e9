"""Idempotency keys. The key and the result commit with the work, so a key is never stuck in progress."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from typing import Any, Protocol
from uuid import UUID

from ridethrough.deadlines import to_seconds
from ridethrough.dialects.base import Command, Fault
from ridethrough.engine import encoding
from ridethrough.engine.errands import Ask, Body
from ridethrough.engine.transaction import Transaction
from ridethrough.errors import InvalidValue, KeyInFlight, KeyReused, UsageError

LONGEST_KEY = 255
LARGEST_RESULT = 1024 * 1024
_LONGEST_KEEP = 100 * 365 * 86400


class Codec(Protocol):
    def encode(self, result: Any) -> bytes: ...
    def decode(self, stored: bytes) -> Any: ...


@dataclass(frozen=True, repr=False)
class Key:
    """A key with its options. `name` and `fingerprint` stand in for the function's name and arguments."""

    value: str | int | UUID
    scope: str | int | UUID = ""
    _: KW_ONLY
    wait: bool = True
    keep: float | timedelta = timedelta(hours=24)
    name: str | None = None
    fingerprint: object = None

    def __post_init__(self) -> None:
        for label, text, shortest in (("key", self.value, 1), ("scope", self.scope, 0)):
            if not isinstance(text, str | int | UUID) or isinstance(text, bool):
                raise InvalidValue(f"A {label} must be text, a number or a UUID, not {type(text).__name__}.")
            if not shortest <= len(str(text)) <= LONGEST_KEY:
                raise InvalidValue(
                    f"A {label} must have {shortest} to {LONGEST_KEY} characters. Hash a longer one."
                )
        if not 0 < self.seconds <= _LONGEST_KEEP:
            raise InvalidValue("keep must be more than 0 s, and at most a hundred years.")

    @property
    def seconds(self) -> float:
        return to_seconds("keep", self.keep)

    @property
    def place(self) -> tuple[str, str]:
        """Scope and key in hex, so that no user's text is ever part of our SQL."""
        scope, value = (str(text).encode(errors="surrogatepass").hex() for text in (self.scope, self.value))
        return scope, value


def as_key(key: "Key | str | int | UUID", scope: str | int | UUID = "", **options: Any) -> Key:
    if isinstance(key, Key):
        return replace(key, scope=key.scope if scope == "" else scope, **options)
    return Key(key, scope, **options)


def name_of(function: object, key: Key) -> str:
    return (
        key.name or f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '<lambda>')}"
    )


class Claim:
    """One call with one key."""

    def __init__(
        self, key: Key, fingerprint: str, codec: Codec, rewind: Callable[[], None] | None = None
    ) -> None:
        self._key, self._fingerprint, self._codec, self._rewind = key, fingerprint, codec, rewind
        self._asked = self._waits = False

    async def around(self, ask: Ask, body: Body) -> Any:
        if self._rewind:
            self._rewind()
        transaction, (state, stored) = await self._claim(ask)
        if state == "replay":  # the caller gets this only after our COMMIT, which waits for the standby
            return self._codec.decode(bytes.fromhex(stored or ""))
        if state == "mismatch":
            raise KeyReused("This key was used for another function or other arguments. Use a new key.")
        if state != "new" and self._waits:
            raise KeyInFlight(
                "This key belongs to a call with no result: one that this call is inside of, or one whose "
                "procedure committed part of its work. If that failed, see what it saved and use a new key."
            )
        if state != "new":
            raise KeyInFlight("A call with this key is still running. Try again shortly.")
        transaction.open_claims += 1
        try:
            result = await body()
        finally:
            transaction.open_claims -= 1
        if not transaction.doom:
            transaction.require_open()
            if len(encoded := self._codec.encode(result)) > LARGEST_RESULT:
                raise UsageError(
                    f"The result takes {len(encoded):,} bytes, and a key stores at most 1 MB. "
                    "Nothing was committed. Return an id instead."
                )
            transaction.pending.append(transaction.dialect.complete(stored, self._key.place, encoded))
        return result

    async def _claim(self, ask: Ask) -> Any:
        used: list[Transaction] = []

        def command(transaction: Transaction) -> Command:
            # On a rerun, whoever holds the key may be our own last attempt, on its way out.
            self._waits, self._asked = self._key.wait or self._asked, True
            used.append(transaction)
            key = self._key
            return transaction.dialect.claim(key.place, self._fingerprint, key.seconds, self._waits)

        try:
            return await ask(command)
        except Exception as error:
            fault = used[-1].dialect.fault(error) if used else None
            if fault is Fault.LOCK_TIMEOUT and not self._waits:
                return used[-1], ("busy", None)
            # Above READ COMMITTED, this is how a caller that waited learns that the other has committed.
            if fault is Fault.CONFLICT:
                used[-1].reruns_free = True
            raise


def claim_for(
    function: Callable[..., Any],
    key: Key,
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Claim:
    """`signature` is the caller's, without `self` or the transaction."""
    name, identity = name_of(function, key), key.fingerprint
    if identity is None:
        if name.endswith("<lambda>") or getattr(function, "__name__", "<lambda>") == "<lambda>":
            raise UsageError(
                "A lambda or a partial hides its input from the key. Give the key a fingerprint=."
            )
        identity = dict(signature.bind(*args, **kwargs).arguments)
    return Claim(key, encoding.digest([name, identity]), encoding.ResultCodec(function))
