"""Where a blocking driver's calls run."""

import contextlib
import contextvars
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ridethrough.engine.ports import Runtime, Signal
from ridethrough.runtime.base import CHECK_EVERY

T = TypeVar("T")


class Abandoned(Exception):
    """The call may still be running."""


class InPlace:
    """On the caller's thread, for a driver that never waits for a network."""

    async def run(self, call: Callable[[], T], give_up: Callable[[], bool] | None = None) -> T:
        return call()

    def abandon(self) -> None:
        pass

    def finish(self, last: Callable[[], object]) -> None:
        with contextlib.suppress(Exception):
            last()


class Aside(InPlace):
    """On a thread of the connection's own, which a caller can walk away from and asyncio can wait for."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._signal: Signal | None = None
        self._abandoned = False
        threading.Thread(target=_serve, args=(self._calls,), name="ridethrough", daemon=True).start()
        self._stop = weakref.finalize(self, self._calls.put, None)

    async def run(self, call: Callable[[], T], give_up: Callable[[], bool] | None = None) -> T:
        signal = self._signal = self._runtime.signal()
        outcome: Future[Any] = Future()
        context = contextvars.copy_context()

        def work() -> None:
            try:
                outcome.set_result(context.run(call))
            except BaseException as error:
                outcome.set_exception(error)
            signal.set()

        if not self._abandoned:
            self._calls.put(work)
        while not outcome.done():
            if self._abandoned or (give_up and give_up()):
                raise Abandoned
            await signal.wait(CHECK_EVERY if give_up else float("inf"))
        result: T = outcome.result()
        return result

    def abandon(self) -> None:
        self._abandoned = True
        if self._signal:
            self._signal.set()

    def finish(self, last: Callable[[], object]) -> None:
        """`last` runs once the present call has ended, however long that takes."""
        self.abandon()
        self._calls.put(lambda: InPlace().finish(last))
        self._stop()


def _serve(calls: "queue.SimpleQueue[Callable[[], object] | None]") -> None:
    while call := calls.get():
        call()
        del call  # or this thread would keep its connection alive
