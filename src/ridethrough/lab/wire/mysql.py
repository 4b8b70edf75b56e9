"""The packets of MySQL and MariaDB. A message is a packet with its continuations, if it has any."""

import re
from collections import deque
from collections.abc import Generator

from ridethrough.lab.wire import Wire

_HEADER = 4
_FULL_PACKET = 0xFFFFFF
_OK, _SEND_FILE, _EOF, _ERROR = b"\x00", b"\xfb", b"\xfe", b"\xff"

_QUERY, _FIELD_LIST, _CHANGE_USER, _PREPARE, _FETCH = 0x03, 0x04, 0x11, 0x16, 0x1C
_EXECUTES = {0x17, 0xFA}  # the second is MariaDB's bulk form
_UNANSWERED = {0x01, 0x18, 0x19}  # quit, long data, close a statement

_MORE_RESULTS, _CURSOR_EXISTS = 0x08, 0x40
_DEPRECATE_EOF = 1 << 24
_WITHHELD = 1 << 5 | 1 << 11 | 1 << 25 | 1 << 26 | 1 << 27
"""Capabilities that hide or reshape the traffic: zlib, TLS, optional metadata, zstd, query attributes."""
_WITHHELD_OF_MARIADB = 1 << 0 | 1 << 4
"""The same among MariaDB's own: progress reports and cached metadata."""

_BODY = re.compile(
    r"(\bCREATE\s+(?:OR\s+REPLACE\s+)?(?:DEFINER\s*=\s*\S+\s+)?(?:PROCEDURE|FUNCTION|TRIGGER|EVENT)\b[^;]*?)"
    r"\bBEGIN\b.*\bEND\b",
    re.DOTALL | re.IGNORECASE,
)
"""A routine's body, whose statements are not being run."""

_Reader = Generator[None, bytearray, None]
"""Is sent the server's messages, one by one."""


class MySQLWire(Wire):
    def __init__(self) -> None:
        self._capabilities = 0
        self._client_has_spoken = False
        self._logging_in = True
        self._wants_file = False
        self._unanswered: deque[tuple[int, str]] = deque()
        self._prepared: dict[bytes, str] = {}
        self._reader = self._read_connection()
        next(self._reader)

    @property
    def owes_results(self) -> bool:
        return bool(self._unanswered) and not self._wants_file

    def size_of_next(self, buffer: bytearray) -> int:
        size, length = 0, _FULL_PACKET
        while length == _FULL_PACKET:
            length = _number(buffer, size, 3)
            size += _HEADER + length
        return size

    def read_requests(self, messages: list[bytearray]) -> list[str]:
        return [_BODY.sub(r"\1", text) for each in messages if (text := self._runs(each))]

    def read_replies(self, messages: list[bytearray]) -> bool:
        for message in messages:
            self._reader.send(message)
        return not self.owes_results

    def _runs(self, message: bytearray) -> str | None:
        if not self._client_has_spoken:
            self._client_has_spoken = True
            # Some clients ask for capabilities that were not offered, and the server would grant them.
            self._capabilities &= _withhold(message, _HEADER, 4, _WITHHELD)
            _withhold(message, _HEADER + 28, 4, _WITHHELD_OF_MARIADB)
        if self._logging_in or self._wants_file or len(message) == _HEADER:
            self._wants_file &= len(message) > _HEADER  # an empty packet ends the file
            return None
        command = message[_HEADER]
        text = _payload(message)[1:].decode(errors="replace") if command in (_QUERY, _PREPARE) else ""
        if command not in _UNANSWERED:
            self._unanswered.append((command, text))
        if command in _EXECUTES:
            return self._prepared.get(bytes(message[5:9]))
        return text if command == _QUERY else None

    def _read_connection(self) -> _Reader:
        greeting = yield
        if _kind(greeting) != _ERROR:
            # After the version come the connection's id, 8 bytes of the challenge and a filler.
            low = greeting.find(0, _HEADER + 1) + 14
            self._capabilities = _withhold(greeting, low, 2, _WITHHELD)
            self._capabilities |= _withhold(greeting, low + 5, 2, _WITHHELD >> 16) << 16
            _withhold(greeting, low + 14, 4, _WITHHELD_OF_MARIADB)
        yield from self._read_login(greeting)
        while True:
            first = yield
            if self._unanswered:  # otherwise it is the server's reason for closing the connection
                yield from self._read_reply(first, *self._unanswered[0])
                self._unanswered.popleft()

    def _read_reply(self, first: bytearray, command: int, text: str) -> _Reader:
        if command == _QUERY or command in _EXECUTES:
            while (yield from self._read_result(first)) & _MORE_RESULTS:
                first = yield
        elif command == _PREPARE and _kind(first) == _OK:
            self._prepared[bytes(first[5:9])] = text
            for definitions in (_number(first, 9, 2), _number(first, 11, 2)):
                for _ in range(definitions + (definitions > 0 and self._sends_eof)):
                    yield
        elif command in (_FETCH, _FIELD_LIST):
            yield from self._read_rows(first)
        elif command == _CHANGE_USER:
            yield from self._read_login(first)

    def _read_login(self, message: bytearray) -> _Reader:
        self._logging_in = True
        while _kind(message) not in (_OK, _ERROR):
            message = yield
        self._logging_in = False

    def _read_result(self, first: bytearray) -> Generator[None, bytearray, int]:
        """Returns the server's status flags."""
        if _kind(first) == _SEND_FILE:
            self._wants_file = True
            first = yield
        if _kind(first) in (_OK, _ERROR):
            return self._status(first)
        for _ in range(_encoded_number(first, _HEADER)[0]):
            yield
        if self._sends_eof:
            end_of_columns = yield
            if _kind(end_of_columns) == _ERROR or self._status(end_of_columns) & _CURSOR_EXISTS:
                return 0
        return (yield from self._read_rows((yield)))

    def _read_rows(self, message: bytearray) -> Generator[None, bytearray, int]:
        # A row starts like EOF if its first value has 16 MB or more.
        while _kind(message) not in (_EOF, _ERROR) or _number(message, 0, 3) == _FULL_PACKET:
            message = yield
        return self._status(message)

    @property
    def _sends_eof(self) -> bool:
        return not self._capabilities & _DEPRECATE_EOF

    def _status(self, last: bytearray) -> int:
        if _kind(last) == _ERROR:
            return 0
        if _kind(last) == _EOF and self._sends_eof:
            return _number(last, _HEADER + 3, 2)
        _, after_row_count = _encoded_number(last, _HEADER + 1)
        _, after_insert_id = _encoded_number(last, after_row_count)
        return _number(last, after_insert_id, 2)


def _kind(message: bytearray) -> bytearray:
    return message[_HEADER : _HEADER + 1]


def _payload(message: bytearray) -> bytes:
    starts = range(_HEADER, len(message), _HEADER + _FULL_PACKET)
    return b"".join(message[start : start + _FULL_PACKET] for start in starts)


def _number(data: bytearray, start: int, size: int) -> int:
    return int.from_bytes(data[start : start + size], "little")


def _encoded_number(data: bytearray, start: int) -> tuple[int, int]:
    """A length-encoded integer, and where it ends."""
    size = {0xFC: 2, 0xFD: 3, 0xFE: 8}.get(data[start], 0)
    return _number(data, start + 1, size) if size else data[start], start + 1 + size


def _withhold(message: bytearray, start: int, size: int, capabilities: int) -> int:
    """Clear these flags in a field, and return the ones that are left."""
    left = _number(message, start, size) & ~capabilities
    if start + size <= len(message):
        message[start : start + size] = left.to_bytes(size, "little")
    return left
