"""A TCP relay that knows the database's messages, so that a fault can be placed at one statement."""

import contextlib
import ipaddress
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Self

from ridethrough.errors import UsageError
from ridethrough.lab.processes import free_port, release_port, wait_until
from ridethrough.lab.wire import Wire
from ridethrough.lab.wire.mysql import MySQLWire
from ridethrough.lab.wire.postgresql import PostgreSQLWire

Match = str | re.Pattern[str]
"""The words that a statement starts with, in any case, or a pattern to search its text for."""


Protocol = Literal["postgresql", "mysql"]
_WIRES: dict[Protocol, Callable[[], Wire]] = {"postgresql": PostgreSQLWire, "mysql": MySQLWire}


@dataclass
class Fault:
    """An armed fault. Assert on `times_fired`, so that a test proves its fault happened."""

    pattern: re.Pattern[str]
    side: Literal["request", "reply"]
    action: Literal["drop", "hold", "strand"]
    times: float
    times_fired: int = 0
    _taken: int = 0
    _released: threading.Event = field(default_factory=threading.Event)

    def wait(self, times: int = 1) -> None:
        wait_until(lambda: self.times_fired >= times, "the fault to fire")

    def release(self) -> None:
        """Let held messages go on, and hold no more."""
        self.times = 0
        self._released.set()


class Relay:
    """Listens on `port` and forwards to `target`, both on loopback. It declines TLS, to read the traffic."""

    def __init__(
        self, target: int, listen: tuple[str, int] | None = None, *, protocol: Protocol = "postgresql"
    ) -> None:
        if protocol not in _WIRES:
            raise UsageError(f"A relay's protocol is {' or '.join(_WIRES)}, not {protocol!r}.")
        self._new_wire = _WIRES[protocol]
        self.target = target
        """The port that new connections go to. Change it to move a virtual address."""
        self.latency = 0.0
        """Seconds added to each round trip."""
        host, self.port = listen or ("127.0.0.1", free_port())
        if not ipaddress.ip_address(host).is_loopback:
            raise UsageError(f"A relay listens on loopback only, not on {host}.")
        self._own_port = None if listen else self.port
        self.connections = 0
        self.round_trips = 0
        self._faults: list[Fault] = []
        self._sessions: set[_Session] = set()
        self._lock = threading.Lock()
        self._silent = False
        self._listener = socket.create_server(
            (host, self.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=512
        )
        _start(self._accept)

    def drop_reply_to(self, statement: Match, times: float = 1) -> Fault:
        """The server runs the statement; the connection closes before the client hears of it."""
        return self._arm(statement, "reply", "drop", times)

    def drop_request(self, statement: Match, times: float = 1) -> Fault:
        """The connection closes before the statement reaches the server."""
        return self._arm(statement, "request", "drop", times)

    def hold_reply_to(self, statement: Match, times: float = 1) -> Fault:
        """The server runs the statement, and its reply waits for `release()`."""
        return self._arm(statement, "reply", "hold", times)

    def hold_request(self, statement: Match, times: float = 1, disconnect: bool = False) -> Fault:
        """The statement waits for `release()`. With `disconnect`, only the client's side closes meanwhile."""
        return self._arm(statement, "request", "strand" if disconnect else "hold", times)

    def let_through(self, statement: Match, times: float = 1) -> Fault:
        """Spare these from faults that are armed later, so that one can be placed at a later occurrence."""
        fault = self.hold_reply_to(statement, times)
        fault._released.set()
        return fault

    def silence(self, new_connections: bool = True) -> None:
        """Stop forwarding, and close nothing. With `new_connections=False`, later connections work."""
        self._silent = new_connections
        for session in list(self._sessions):
            session.flowing.clear()

    def resume(self) -> None:
        self._silent = False
        for session in list(self._sessions):
            session.flowing.set()

    def disconnect(self) -> int:
        """Close every connection, and return how many there were."""
        sessions = list(self._sessions)
        for session in sessions:
            session.close()
        return len(sessions)

    def close(self) -> None:
        _close(self._listener)
        self.disconnect()
        for fault in self._faults:
            fault.release()
        if self._own_port:
            release_port(self._own_port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _arm(
        self,
        statement: Match,
        side: Literal["request", "reply"],
        action: Literal["drop", "hold", "strand"],
        times: float,
    ) -> Fault:
        if isinstance(statement, str):
            statement = re.compile(rf"(^|;)\s*{re.escape(statement)}", re.IGNORECASE)
        fault = Fault(statement, side, action, times)
        with self._lock:
            self._faults = [*(f for f in self._faults if f._taken < f.times or f.action != "drop"), fault]
        return fault

    def _take_fault(self, statements: list[str]) -> Fault | None:
        with self._lock:
            for fault in self._faults:
                if fault._taken < fault.times and any(map(fault.pattern.search, statements)):
                    fault._taken += 1
                    return fault
        return None

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                session = _Session(self, self._listener.accept()[0])
                self.connections += 1
                self._sessions.add(session)
                if not self._silent:
                    session.flowing.set()
                _start(session.forward_requests)


class _Session:
    def __init__(self, relay: Relay, client: socket.socket) -> None:
        self.flowing = threading.Event()
        self._relay = relay
        self._target = relay.target
        self._client = client
        self._server = socket.socket()
        self._wire = relay._new_wire()
        self._stranded = False
        self._reply_fault: Fault | None = None
        self._answered = True
        for end in (client, self._server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        _close(self._client)
        _close(self._server)
        self.flowing.set()
        self._relay._sessions.discard(self)

    def forward_requests(self) -> None:
        with contextlib.suppress(OSError):
            self.flowing.wait()
            opening = self._wire.opening(lambda: self._receive(self._client), self._client.sendall)
            self._server.connect(("127.0.0.1", self._target))
            self._server.sendall(opening)
            _start(self._forward_replies)
            for messages in self._messages(self._client):
                fault = self._relay._take_fault(self._wire.read_requests(messages))
                if fault and fault.side == "request":
                    self._fire(fault)
                self._reply_fault = fault if fault and fault.side == "reply" else self._reply_fault
                if self._answered:
                    self._answered = False
                    if self._relay.latency:
                        time.sleep(self._relay.latency)
                self._server.sendall(b"".join(messages))
                if fault and fault.action == "strand":
                    wait_until(
                        lambda: self._answered or self._server.fileno() < 0, "the late request's reply"
                    )
        self.close()

    def _forward_replies(self) -> None:
        kept: list[bytearray] = []
        with contextlib.suppress(OSError):
            for messages in self._messages(self._server):
                finished = self._wire.read_replies(messages)
                kept += messages
                if self._stranded and self._wire.owes_results:
                    continue  # to close now would stop the late request part of the way through
                if fault := self._reply_fault:
                    if not finished:
                        continue
                    self._reply_fault = None
                    self._fire(fault)
                if not self._answered:  # counted here, since nobody waits for an answer to a goodbye
                    self._answered = True
                    self._relay.round_trips += 1
                self._client.sendall(b"".join(kept))
                kept = []
        self.close()

    def _fire(self, fault: Fault) -> None:
        with self._relay._lock:
            fault.times_fired += 1
        if fault.action == "drop":
            raise ConnectionAbortedError
        if fault.action == "strand":
            self._stranded = True
            _close(self._client)
        fault._released.wait()

    def _receive(self, source: socket.socket) -> bytes:
        try:
            data = source.recv(1 << 16)
        finally:
            self.flowing.wait()  # a silent network does not pass on a close, either
        if not data:
            raise ConnectionResetError
        return data

    def _messages(self, source: socket.socket) -> Iterator[list[bytearray]]:
        """The whole messages in each arrival."""
        buffer = bytearray()
        while True:
            buffer += self._receive(source)
            messages = []
            while len(buffer) >= (size := self._wire.size_of_next(buffer)):
                messages.append(buffer[:size])
                del buffer[:size]
            if messages:
                yield messages


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="relay", daemon=True).start()


def _close(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading it
    end.close()
