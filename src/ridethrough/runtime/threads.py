"""Ports that block the calling thread and never suspend."""

import contextlib
import contextvars
import select
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ridethrough.coroutines import drive
from ridethrough.runtime.base import READ, WRITE

T = TypeVar("T")

_POLL_EVENTS = {READ: select.POLLIN, WRITE: select.POLLOUT, READ | WRITE: select.POLLIN | select.POLLOUT}
_READY = {select.POLLIN: READ, select.POLLOUT: WRITE}


def poll(fd: int, events: int, seconds: float | None) -> int:
    poller = select.poll()
    poller.register(fd, _POLL_EVENTS[events])
    if not (found := poller.poll(None if seconds is None else seconds * 1000)):
        return 0
    # An error or a hang-up counts as ready, so that the driver finds it.
    return _READY.get(found[0][1], events)


def run_aside(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread: an executor's would keep the program waiting for a call that hangs."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name="ridethrough", daemon=True
    ).start()
    return future


class _Signal:
    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # set already
            self._unset.release()

    async def wait(self, seconds: float) -> None:
        self._unset.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))


class Threads:
    is_async = False
    now = staticmethod(time.monotonic)

    def signal(self) -> _Signal:
        return _Signal()

    async def ready(self, fd: int, events: int, seconds: float | None = None) -> int:
        return poll(fd, events, seconds)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        # An empty context, so that the deadline of whichever caller started it does not apply.
        run = contextvars.Context().run
        threading.Thread(target=run, args=(drive, work), name="ridethrough", daemon=True).start()

    async def resolve(self, host: str, port: int) -> list[str]:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(address[0]) for *_, address in found))


THREADS = Threads()
