"""Ports for an AsyncEngine. SQLAlchemy calls its hooks in a greenlet, where asyncio can be waited on
as if it blocked, so the hooks are the same for both kinds of engine.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sqlalchemy.util import await_only, greenlet_spawn

from ridethrough.coroutines import drive
from ridethrough.drivers import logins
from ridethrough.engine.ports import Signal
from ridethrough.runtime.base import CHECK_EVERY
from ridethrough.runtime.tasks import TASKS

T = TypeVar("T")


class _Signal:
    def __init__(self) -> None:
        self._signal = TASKS.signal()
        self.set = self._signal.set

    async def wait(self, seconds: float) -> None:
        await_only(self._signal.wait(seconds))


class Greenlets:
    is_async = False
    now = staticmethod(TASKS.now)

    def signal(self) -> Signal:
        return _Signal()

    async def ready(self, fd: int, events: int, seconds: float | None = None) -> int:
        return await_only(TASKS.ready(fd, events, seconds))


GREENLETS = Greenlets()


def connect_in_task(connect: Callable[[], T], give_up: Callable[[], bool], timed_out: Exception) -> T:
    return await_only(logins.connect_in_task(greenlet_spawn(connect), give_up, timed_out, 0, _close_soon))


def _close_soon(connection: Any) -> asyncio.Future[None]:
    """SQLAlchemy's adapters can close only in a greenlet."""

    def close() -> None:
        with contextlib.suppress(Exception):
            connection.close()

    return asyncio.ensure_future(greenlet_spawn(close))


class LinkOnLoop:
    """An asyncio driver's link, for the prober's threads."""

    def __init__(self, link: Any, loop: asyncio.AbstractEventLoop, own_loop: bool) -> None:
        self._link, self._loop, self._own_loop = link, loop, own_loop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    async def exchange(self, steps: Any) -> Any:
        return run_on(self._loop, self._own_loop, self._link.exchange(steps))

    def close(self, cancel: bool = False) -> None:
        if self._own_loop:
            self._link.close()
            end_loop(self._loop)
        else:
            self._link.cut()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._link.close)


def run_on(loop: asyncio.AbstractEventLoop, own_loop: bool, work: Coroutine[Any, Any, Any]) -> Any:
    """From a prober's thread, on a loop of its own or on the application's."""
    if own_loop:
        return loop.run_until_complete(greenlet_spawn(drive, work))
    with contextlib.closing(work):
        if loop.is_closed():
            raise ConnectionAbortedError("the application's event loop has closed")
        done = threading.Event()
        future = asyncio.run_coroutine_threadsafe(greenlet_spawn(drive, work), loop)
        future.add_done_callback(lambda _: done.set())
        while not done.wait(CHECK_EVERY):
            if loop.is_closed():
                raise ConnectionAbortedError("the application's event loop has closed")
        return future.result()


def end_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_until_complete(asyncio.sleep(0))  # a transport closes its socket in a callback
    loop.close()
