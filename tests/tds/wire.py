"""TDS 7.4 on the wire: the requests that a driver sends, and the tokens that answer them."""

import datetime
import io
import struct
import uuid
from dataclasses import dataclass
from decimal import Decimal

BATCH, RPC, REPLY, ATTENTION, TRANSACTION, LOGIN, PRELOGIN = 1, 3, 4, 6, 14, 16, 18
DONE, DONE_PROC, DONE_IN_PROC = 0xFD, 0xFE, 0xFF
MORE, FAILED, COUNTED, CANCELLED = 0x01, 0x02, 0x10, 0x20
BEGAN, COMMITTED, ROLLED_BACK = 8, 9, 10

_EXECUTESQL, _PREPARE, _EXECUTE, _PREPEXEC, _UNPREPARE = 10, 11, 12, 13, 15
_COLLATION = bytes.fromhex("0904d00034")
_PACKET_DATA = 4096 - 8


@dataclass(frozen=True)
class Login:
    user: str
    password: str
    database: str
    application: str
    read_only_intent: bool


@dataclass(frozen=True)
class Request:
    """A batch, a procedure call or a transaction manager's request, as the SQL that it comes to."""

    sql: str = ""
    params: tuple = ()
    is_call: bool = False
    prepares: str | None = None
    handle: int | None = None
    """Of the prepared statement to run."""


def read_message(stream):
    """The kind, the payload and the packets as they came. A TLS record is a message of its own."""
    payload = raw = b""
    while True:
        header = _exactly(stream, 5)
        if 0x14 <= header[0] <= 0x17:  # a real server encrypts the login, whatever else it leaves plain
            return header[0], b"", header + _exactly(stream, int.from_bytes(header[3:5]))
        rest = _exactly(stream, int.from_bytes(header[2:4]) - 5)
        payload, raw = payload + rest[3:], raw + header + rest
        if header[1] & 1:
            return header[0], payload, raw


def _exactly(stream, size):
    if len(data := stream.read(size)) < size:
        raise ConnectionResetError
    return data


def packets(tokens, session):
    starts = range(0, len(tokens), _PACKET_DATA)
    return b"".join(
        struct.pack(">BBHHBB", REPLY, start == starts[-1], len(part) + 8, session, (number + 1) % 256, 0)
        + part
        for number, start in enumerate(starts)
        for part in [tokens[start : start + _PACKET_DATA]]
    )


# Requests


def read_login(payload):
    def field(at):
        start, length = struct.unpack_from("<HH", payload, at)
        return payload[start : start + 2 * length]

    password = bytes((byte << 4 | byte >> 4) & 0xFF for byte in (each ^ 0xA5 for each in field(44)))
    texts = (each.decode("utf-16-le") for each in (field(40), password, field(68), field(48)))
    return Login(*texts, read_only_intent=bool(payload[26] & 0x20))


def read_request(kind, payload):
    body = _Reader(payload[int.from_bytes(payload[:4], "little") :])
    if kind == BATCH:
        return Request(body.read().decode("utf-16-le"))
    if kind == TRANSACTION:
        sql = {5: "BEGIN TRANSACTION", 7: "COMMIT", 8: "ROLLBACK"}[body.number(2)]
        body.text(1)
        return Request(sql + "; BEGIN TRANSACTION" * (sql != "BEGIN TRANSACTION" and body.number(1)))
    length = body.number(2)
    procedure = body.number(2) if length == 0xFFFF else body.read(2 * length).decode("utf-16-le")
    body.number(2)
    values = []
    while body.tell() < len(body.getbuffer()):
        body.text(1), body.number(1)
        values.append(body.value())
    if procedure in (_EXECUTESQL, "sp_executesql"):
        return Request(values[0], tuple(values[2:]), is_call=True)
    if procedure in (_PREPEXEC, _PREPARE):
        return Request(values[2] * (procedure == _PREPEXEC), tuple(values[3:]), True, prepares=values[2])
    if procedure in (_EXECUTE, "sp_execute"):
        return Request(params=tuple(values[1:]), is_call=True, handle=values[0])
    call = f"{procedure} {values[0] if values else ''}".removeprefix("[sys].")
    return Request("" if procedure == _UNPREPARE else call, is_call=True)


class _Reader(io.BytesIO):
    def number(self, size):
        return int.from_bytes(self.read(size), "little")

    def text(self, size):
        return self.read(2 * self.number(size)).decode("utf-16-le")

    def value(self):
        kind = self.number(1)
        if kind in (0xE7, 0xEF, 0x63, 0xA7, 0xAF, 0x23, 0xA5, 0xAD, 0x22):
            return self._string(kind)
        details = self.read({0x6A: 3, 0x6C: 3, 0x28: 0}.get(kind, 1))
        if not (data := self.read(self.number(1))):
            return None
        if kind in (0x26, 0x68):
            return int.from_bytes(data, "little", signed=len(data) > 1)
        if kind == 0x6D:
            return struct.unpack("<d" if len(data) == 8 else "<f", data)[0]
        if kind in (0x6A, 0x6C):
            return str(Decimal(int.from_bytes(data[1:], "little") * (data[0] * 2 - 1)).scaleb(-details[2]))
        if kind == 0x24:
            return str(uuid.UUID(bytes_le=data))
        if kind in (0x28, 0x2A):
            seconds = int.from_bytes(data[:-3], "little") / 10 ** sum(details)
            return str(
                datetime.datetime.min + datetime.timedelta(int.from_bytes(data[-3:], "little"), seconds)
            )
        raise NotImplementedError(f"TDS type {kind:#x}")

    def _string(self, kind):
        size = 4 if kind in (0x63, 0x23, 0x22) else 2
        limit = self.number(size)
        encoding = (
            "utf-16-le" if kind in (0xE7, 0xEF, 0x63) else "cp1252" if kind in (0xA7, 0xAF, 0x23) else None
        )
        self.read(5 if encoding else 0)
        in_parts = size == 2 and limit == 0xFFFF
        length = self.number(size := 8 if in_parts else size)
        if length == 256**size - 1:
            return None
        data = b"".join(iter(lambda: self.read(self.number(4)), b"")) if in_parts else self.read(length)
        return data.decode(encoding) if encoding else data


# Tokens


def prelogin():
    """Version 16, no encryption, no MARS."""
    options = {0: bytes([16, 0, 3, 232, 0, 0]), 1: b"\2", 2: b"\0", 3: b"", 4: b"\0"}
    table, data = b"", b""
    for option, value in options.items():
        table += struct.pack(">BHH", option, 5 * len(options) + 1 + len(data), len(value))
        data += value
    return table + b"\xff" + data


def logged_in(database):
    return (
        _token(0xE3, b"\1" + _text(database) + _text("master"))
        + _token(0xE3, b"\7\5" + _COLLATION + b"\0")
        + _token(0xAD, b"\1\x74\0\0\4" + _text("Microsoft SQL Server") + bytes([16, 0, 3, 232]))
        + done()
    )


def transaction_change(change):
    descriptor = b"\x08" + (1).to_bytes(8)
    return _token(0xE3, bytes([change]) + (descriptor + b"\0" if change == BEGAN else b"\0" + descriptor))


def error(number, severity, message):
    head = struct.pack("<iBB", number, 1, severity)
    return _token(0xAA, head + _text(message, 2) + _text("scripted") + _text("") + struct.pack("<i", 1))


def done(status=0, count=0, token=DONE):
    return struct.pack("<BHHQ", token, status, 0, count)


def returned(handle=None):
    """The end of a procedure call, with the handle of the statement that it prepared."""
    value = b"" if handle is None else struct.pack("<BHBBIHBBBi", 0xAC, 0, 0, 1, 0, 0, 0x26, 4, 4, handle)
    return struct.pack("<Bi", 0x79, 0) + value


def result(names, rows):
    """The token that describes the columns, and those of the rows. Types follow the values."""
    kinds = [next((type(row[n]) for row in rows if row[n] is not None), str) for n in range(len(names))]
    types = {int: b"\x26\x08", float: b"\x6d\x08", bytes: b"\xa5\xff\xff", str: b"\xe7\xff\xff" + _COLLATION}
    columns = (
        struct.pack("<IH", 0, 1) + types[kind] + _text(name[:128])
        for name, kind in zip(names, kinds, strict=True)
    )
    body = b"".join(b"\xd1" + b"".join(map(_cell, kinds, row)) for row in rows)
    return struct.pack("<BH", 0x81, len(names)) + b"".join(columns) + body


def _cell(kind, value):
    if kind in (int, float):
        return b"\0" if value is None else struct.pack("<Bq" if kind is int else "<Bd", 8, value)
    if value is None:
        return b"\xff" * 8
    data = value if kind is bytes else str(value).encode("utf-16-le")
    return struct.pack("<Q", len(data)) + (struct.pack("<I", len(data)) + data if data else b"") + bytes(4)


def _token(kind, body):
    return struct.pack("<BH", kind, len(body)) + body


def _text(text, size=1):
    data = text.encode("utf-16-le")
    return (len(data) // 2).to_bytes(size, "little") + data
