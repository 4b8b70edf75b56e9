"""The rules of the IETF's Idempotency-Key draft, for every framework."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from http import HTTPStatus
from typing import IO, Any, NamedTuple
from uuid import UUID

import msgspec

from ridethrough.engine import encoding
from ridethrough.engine.keyed import is_transactional
from ridethrough.engine.keys import LONGEST_KEY, Claim, Key
from ridethrough.errors import (
    CommitUnknown,
    DeadlineExceeded,
    KeyInFlight,
    KeyReused,
    RetryExhausted,
    UsageError,
)

HEADER = "Idempotency-Key"
DAY = timedelta(hours=24)

_QUOTED = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*)"')
_BARE = re.compile(r"[!#-+\--~]+")  # no quote, and no comma, which joins two headers
_SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "TRACE"}
_NOT_REPLAYED = {"set-cookie", "content-length", "date"}


class Answer(NamedTuple):
    """A response, as it is stored. `data` is for one that the framework has yet to serialise."""

    status: int | None
    headers: list[tuple[str, str]]
    body: bytes | None = None
    data: Any = None


class BadKey(Exception):
    pass


REFUSALS = (BadKey, KeyReused, KeyInFlight, CommitUnknown, RetryExhausted, DeadlineExceeded)


@dataclass(frozen=True)
class Rules:
    required: bool
    keep: float | timedelta

    def key_in(self, method: str, header: str | None) -> str | None:
        """None if the request runs without a key."""
        if method in _SAFE_METHODS or (header is None and not self.required):
            return None
        if header is None:
            raise BadKey(f"This request needs an {HEADER} header.")
        header = header.strip(" \t")
        if quoted := _QUOTED.fullmatch(header):
            key = re.sub(r"\\(.)", r"\1", quoted[1])
        else:
            key = header if _BARE.fullmatch(header) else ""
        if not 0 < len(key) <= LONGEST_KEY:
            raise BadKey(f"{HEADER} must be one value of 1 to {LONGEST_KEY} printable ASCII characters.")
        return key

    def claim(
        self,
        key: str,
        caller: object,
        request: object,
        to_answer: Callable[[Any], Answer],
        rewind: Callable[[], None] | None = None,
    ) -> Claim:
        """`request` is all that a repeat must have in common with the first: method, address and content."""
        if caller is None or caller == "" or isinstance(caller, bool):
            raise UsageError(
                "An Idempotency-Key needs to know its caller, or one could get another's response. "
                "Have scope= return the caller's id, and reject anonymous requests before this."
            )
        if not isinstance(caller, str | int | UUID):  # two objects may well print alike
            raise UsageError(f"scope= must return the caller's id, not a {type(caller).__name__}.")
        scope = "http:" + hashlib.sha256(str(caller).encode()).hexdigest()
        return Claim(
            Key(key, scope, wait=False, keep=self.keep), encoding.digest(request), _Codec(to_answer), rewind
        )


class _Codec:
    def __init__(self, to_answer: Callable[[Any], Answer]) -> None:
        self._to_answer = to_answer

    def encode(self, result: Any) -> bytes:
        answer = self._to_answer(result)
        headers = [(name, value) for name, value in answer.headers if name.lower() not in _NOT_REPLAYED]
        return msgspec.msgpack.encode(answer._replace(headers=headers))

    def decode(self, stored: bytes) -> Answer:
        answer = msgspec.msgpack.decode(stored, type=Answer)
        return answer._replace(headers=[*answer.headers, ("Idempotent-Replayed", "true")])


def problem(error: Exception) -> Answer:
    headers = [("Content-Type", "application/problem+json")]
    if isinstance(error, BadKey):
        status, detail = 400, str(error)
    elif isinstance(error, KeyReused):
        status, detail = 422, f"This {HEADER} was used for another request."
    elif isinstance(error, KeyInFlight):
        status, detail = 409, f"A request with this {HEADER} is still being processed."
    else:  # the error's own text names our servers
        status, detail = (
            503,
            f"The database did not answer in time. Send the request again with the same {HEADER}.",
        )
        headers.append(("Retry-After", "1"))
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return Answer(status, headers, json.dumps(body).encode())


def form_content(
    fields: Iterable[tuple[str, Any]], files: Iterable[tuple[str, str | None, IO[bytes]]]
) -> list[Any]:
    """A form as it was parsed. Its bytes would differ on a resend, by the multipart boundary."""
    uploads = []
    for name, filename, file in files:
        file.seek(0)
        content = hashlib.sha256()
        for block in iter(lambda file=file: file.read(1 << 16), b""):  # type: ignore[misc]
            content.update(block)
        file.seek(0)
        uploads.append((name, filename, content.digest()))
    return [list(fields), uploads]


def is_multipart(content_type: str | None) -> bool:
    return (content_type or "").lower().startswith("multipart/form-data")


def require_transactional(view: Any) -> None:
    if not is_transactional(view):
        raise UsageError(
            "Put @idempotent directly above @transactional, so that the key commits with the work."
        )


def streamed() -> UsageError:
    return UsageError("A streamed response cannot be stored for its key. Nothing was committed.")
