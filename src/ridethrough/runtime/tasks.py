"""Ports that suspend the calling asyncio task. Nothing is tied to a loop between waits."""

import asyncio
import contextlib
import math
import time

from ridethrough.runtime.base import READ, WRITE


def _finish(future: asyncio.Future[int], result: int) -> None:
    if not future.done():
        future.set_result(result)


async def _wait(future: asyncio.Future[int], seconds: float | None) -> int:
    if seconds is None or seconds == math.inf:
        return await future
    timer = future.get_loop().call_later(seconds, _finish, future, 0)
    try:
        return await future
    finally:
        timer.cancel()


class _Signal:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[int] = self._loop.create_future()

    def set(self) -> None:
        if asyncio._get_running_loop() is self._loop:
            self._set()
        else:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._set)

    def _set(self) -> None:
        _finish(self._future, 1)

    async def wait(self, seconds: float) -> None:
        try:
            await _wait(self._future, seconds)
        finally:
            self._future = self._loop.create_future()


class Tasks:
    is_async = True
    now = staticmethod(time.monotonic)

    def signal(self) -> _Signal:
        return _Signal()

    async def ready(self, fd: int, events: int, seconds: float | None = None) -> int:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[int] = loop.create_future()
        if events & READ:
            loop.add_reader(fd, _finish, future, READ)
        if events & WRITE:
            loop.add_writer(fd, _finish, future, WRITE)
        try:
            return await _wait(future, seconds)
        finally:
            if events & READ:
                loop.remove_reader(fd)
            if events & WRITE:
                loop.remove_writer(fd)


TASKS = Tasks()
