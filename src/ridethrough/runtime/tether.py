"""A hold on a driver's socket that any thread can use to end a wait on it."""

import contextlib
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable

from ridethrough.engine.sentry import UNANSWERED
from ridethrough.runtime.base import READ, WRITE
from ridethrough.runtime.process import reset_after_fork
from ridethrough.runtime.threads import poll

_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 30_000}
_TCP_INFO = struct.Struct("44xI4xI")
"""Linux's tcpi_last_data_sent and tcpi_last_data_recv, in milliseconds."""


class Tether:
    """It has its own descriptor: a driver closes its one when it likes, and the number is then reused."""

    def __init__(self, driver_fd: Callable[[], int | None]) -> None:
        self._driver_fd = driver_fd
        self._lock = threading.RLock()
        self._socket = socket.socket(fileno=os.dup(driver_fd() or -1))
        self.fd = self._socket.fileno()
        self.is_cut = False
        reset_after_fork(self)

    def keep_alive(self) -> None:
        """Find a dead peer within about 30 s, where the operating system would take up to two hours."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name) and self._socket.family != socket.AF_UNIX:
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def has_input(self) -> bool:
        with self._lock:
            return self.is_cut or bool(poll(self.fd, READ, 0))

    def cut(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.is_cut = True
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self.cut()
            self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()  # not shut down: a framework may still be using the connection

    def is_receiving(self) -> bool:
        """On a slow network, a reply still trickles in long after the server has sent its end."""
        return self.has_input() or (bool(ages := self._ages()) and ages[1] < UNANSWERED)

    def is_starved(self) -> bool:
        """Nothing is coming in, and no request is still on its way out."""
        with self._lock:
            return not self.is_receiving() and bool(poll(self.fd, WRITE, 0))

    def is_surely_quiet(self) -> bool:
        return min(self._ages(), default=0) >= UNANSWERED

    def _ages(self) -> list[float]:
        """The seconds since data last went out and came in, where the system says."""
        with self._lock, contextlib.suppress(OSError):
            if sys.platform == "linux":
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                return [each / 1000 for each in _TCP_INFO.unpack(info)]
        return []

    def start_afresh(self) -> None:
        """In a forked child, let go of the parent's socket, so that nothing the driver does can reach it."""
        self._lock = threading.RLock()
        self.is_cut = True
        self._socket.close()
        if (fd := self._driver_fd()) is not None:
            with socket.socket() as unconnected:
                os.dup2(unconnected.fileno(), fd, inheritable=False)
