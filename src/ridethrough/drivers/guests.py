"""What the links to a framework's connections share, whichever database and driver they are for."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ridethrough.dialects.base import Dialect
from ridethrough.drivers.base import Address
from ridethrough.engine.client import Client
from ridethrough.engine.gate import Gate
from ridethrough.engine.guests.ports import Work
from ridethrough.engine.pool import FRAMEWORKS_POOL
from ridethrough.engine.ports import Dial, Runtime
from ridethrough.runtime.process import reset_after_fork, timelines_of
from ridethrough.runtime.threads import THREADS

T = TypeVar("T")

_CHECK_EVERY = 0.02


def guest_client(
    address: Address, dialect: Dialect, dial: Dial, probe: Dial, runtime: Runtime, **options: Any
) -> Client:
    gate = Gate(address.hosts, address.wanted, dialect, probe, THREADS, timelines_of(address.hosts))
    client = Client(
        gate, dialect, dial, runtime, pool_size=FRAMEWORKS_POOL, public_url=address.url(), **options
    )
    reset_after_fork(gate)
    reset_after_fork(client)
    return client


def connect_aside(connect: Callable[[], T], give_up: Callable[[], bool], timed_out: Exception) -> T:
    """A driver's connect cannot be interrupted, so it gets a thread, which a caller can walk away from."""
    made: Future[Any] = Future()

    def work() -> None:
        try:
            made.set_result(connect())
        except BaseException as error:
            made.set_exception(error)

    threading.Thread(
        target=contextvars.copy_context().run, args=(work,), name="ridethrough", daemon=True
    ).start()
    try:
        while not wait([made], _CHECK_EVERY).done:
            if give_up():
                raise timed_out
    except BaseException:
        made.add_done_callback(_close_late)
        raise
    result: T = made.result()
    return result


async def connect_in_task(
    connect: Awaitable[T], give_up: Callable[[], bool], timed_out: Exception, longest: float
) -> T:
    """The same on asyncio. One that the caller has left runs on for `longest` seconds at most."""
    task: asyncio.Future[Any] = asyncio.ensure_future(connect)
    try:
        while not (await asyncio.wait([task], timeout=_CHECK_EVERY))[0]:
            if give_up():
                raise timed_out
    except BaseException:
        if longest:
            task.get_loop().call_later(longest, task.cancel)
            task.add_done_callback(_close_late)
        else:
            task.cancel()
        raise
    result: T = task.result()
    return result


def _close_late(login: Any) -> None:
    if not (login.cancelled() or login.exception()):
        login.result().close()


class DriverCall:
    """A statement that the driver runs in its own way, between our commands."""

    def __init__(self, work: Work) -> None:
        self.template, self.text = work.template, work.text
        self.run = work.run

    def deliver(self, result: object) -> None:
        """The driver has filled its cursor already."""
