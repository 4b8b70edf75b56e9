"""A runtime whose time jumps to the next thing that happens."""

import contextvars
import heapq
import itertools
import math


class Cancelled(BaseException):
    pass


class Signal:
    def __init__(self, clock):
        self._clock = clock
        self._is_set = False
        self._wake = None

    def set(self):
        self._is_set = True
        if self._wake:
            self._clock.after(0, self._wake)

    async def wait(self, seconds):
        if not self._is_set:
            await _Pause(self, seconds)
        self._is_set, self._wake = False, None


class _Pause:
    def __init__(self, signal, seconds):
        self.signal, self.seconds = signal, seconds

    def __await__(self):
        yield self


class Task:
    def __init__(self, clock, coroutine):
        self.done = False
        self._clock = clock
        self._coroutine = coroutine
        self._context = contextvars.Context()
        self._turn = 0
        clock.after(0, lambda: self._resume(0))

    def cancel(self):
        self._clock.after(0, lambda: self._resume(self._turn, Cancelled()))

    def close(self):
        self._context.run(self._coroutine.close)

    def _resume(self, turn, error=None):
        if turn != self._turn or self.done:
            return
        self._turn = turn = turn + 1
        self._clock.running = self
        try:
            pause = self._context.run(self._coroutine.throw if error else self._coroutine.send, error)
        except StopIteration:
            self.done = True
            return
        pause.signal._wake = wake = lambda: self._resume(turn)
        if pause.seconds != math.inf:
            self._clock.after(max(pause.seconds, 1e-6), wake)


class Clock:
    def __init__(self):
        self.time = 1000.0
        self.tasks = []
        self.running = None
        self._queue = []
        self._order = itertools.count()

    def now(self):
        return self.time

    def signal(self):
        return Signal(self)

    async def sleep(self, seconds):
        await Signal(self).wait(seconds)

    def spawn(self, coroutine):
        self.tasks.append(task := Task(self, coroutine))
        return task

    def after(self, seconds, callback):
        heapq.heappush(self._queue, (self.time + seconds, next(self._order), callback))

    def run(self, until):
        while self._queue and self._queue[0][0] < until:
            self.time, _, callback = heapq.heappop(self._queue)
            callback()
