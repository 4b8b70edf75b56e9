"""Logins that a caller can walk away from, for drivers whose own cannot be interrupted."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from functools import partial
from typing import Any, TypeVar

from ridethrough.runtime.base import CHECK_EVERY
from ridethrough.runtime.threads import run_aside

T = TypeVar("T")


def _close(connection: Any) -> None:
    connection.close()


def connect_aside(connect: Callable[[], T], give_up: Callable[[], bool], timed_out: Exception) -> T:
    """A driver's connect cannot be interrupted, so it gets a thread, which a caller can walk away from."""
    made = run_aside(connect)
    try:
        while not wait([made], CHECK_EVERY).done:
            if give_up():
                raise timed_out
    except BaseException:
        made.add_done_callback(_close_late)
        raise
    return made.result()


async def connect_in_task(
    connect: Awaitable[T],
    give_up: Callable[[], bool],
    timed_out: Exception,
    longest: float,
    close: Callable[[T], object] = _close,
) -> T:
    """The same on asyncio. One that the caller has left runs on for `longest` seconds at most."""
    task: asyncio.Future[Any] = asyncio.ensure_future(connect)
    try:
        while not (await asyncio.wait([task], timeout=CHECK_EVERY))[0]:
            if give_up():
                raise timed_out
    except BaseException:
        if longest:
            task.get_loop().call_later(longest, task.cancel)
        else:
            task.cancel()  # it may finish all the same: on Python 3.11, wait_for can swallow this
        task.add_done_callback(partial(_close_late, close=close))
        raise
    result: T = task.result()
    return result


def _close_late(login: Any, close: Callable[[Any], object] = _close) -> None:
    if not (login.cancelled() or login.exception()):
        close(login.result())
