"""PostgreSQL's messages."""

import re
from collections.abc import Callable

from ridethrough.lab.wire import Wire

_BODY = re.compile(r"(\$[a-z]*\$).*?\1", re.DOTALL)
"""A function's body, whose statements are not being run."""
_ENCRYPTION_REQUESTS = {(8).to_bytes(4) + code.to_bytes(4) for code in (80877103, 80877104)}


class PostgreSQLWire(Wire):
    def __init__(self) -> None:
        self._prepared: dict[bytes, str] = {}
        self._ends: tuple[bytes, ...] = ()

    def opening(self, receive: Callable[[], bytes], answer: Callable[[bytes], None]) -> bytes:
        while (greeting := receive()) in _ENCRYPTION_REQUESTS:
            answer(b"N")
        return greeting

    def size_of_next(self, buffer: bytearray) -> int:
        return 5 if len(buffer) < 5 else 1 + int.from_bytes(buffer[1:5])

    def read_requests(self, messages: list[bytearray]) -> list[str]:
        # asyncpg waits for a statement's description, which no Sync follows.
        only_describes = [each[:1] for each in messages[-3:]] == [b"P", b"D", b"H"]
        self._ends = (b"T", b"n", b"E") if only_describes else ()
        return [_BODY.sub("", text) for each in messages if (text := self._runs(bytes(each)))]

    def read_replies(self, messages: list[bytearray]) -> bool:
        ends = (b"Z", b"G", *self._ends)  # ready, or wants COPY's data
        return any(message.startswith(ends) for message in messages)

    def _runs(self, message: bytes) -> str | None:
        """The text of the statement that this message runs, if it runs one."""
        kind, fields = message[:1], message[5:].split(b"\0", 2)
        if kind == b"Q":
            return fields[0].decode(errors="replace")
        if kind == b"P":
            self._prepared[fields[0]] = fields[1].decode(errors="replace")
        return self._prepared.get(fields[1]) if kind == b"B" else None
