"""How often and how long to try again."""

import asyncio
import copy
import inspect
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar, cast

from ridethrough.coroutines import drive
from ridethrough.deadlines import current_deadline, deadline_exceeded, to_seconds
from ridethrough.errors import CommitUnknown, Error, InvalidValue, RetryExhausted
from ridethrough.events import Retrying
from ridethrough.transient import Transient, classify, unwrapped

P = ParamSpec("P")
T = TypeVar("T")
OnRetry = Callable[[BaseException, int, float], object]
ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]
Predicate = Callable[[Any], object]

log = logging.getLogger("ridethrough")


@dataclass(frozen=True, init=False)
class RetryPolicy:
    """Retry n waits `min(base_delay * 2**(n-1), max_delay)` times a random factor in `jitter`.

    `timeout` runs from the start of the call. It ends waiting and retrying, and never interrupts a
    statement that a healthy server is working on. `on_retry(error, retry, delay)` precedes each retry.
    """

    max_retries: int
    base_delay: float
    max_delay: float
    timeout: float
    jitter: tuple[float, float] | None
    on_retry: OnRetry | None
    _handled: tuple[tuple[Predicate, Transient], ...] = field(default=(), init=False, repr=False)

    def __init__(
        self,
        max_retries: int = 5,
        base_delay: float | timedelta = 0.1,
        max_delay: float | timedelta = 1.6,
        timeout: float | timedelta = 30.0,
        jitter: tuple[float, float] | None = (1.0, 1.5),
        on_retry: OnRetry | None = None,
    ) -> None:
        vars(self).update(
            max_retries=max_retries,
            base_delay=to_seconds("base_delay", base_delay),
            max_delay=to_seconds("max_delay", max_delay),
            timeout=to_seconds("timeout", timeout),
            jitter=_checked_jitter(jitter),
            on_retry=on_retry,
        )
        if isinstance(max_retries, bool) or not isinstance(max_retries, int) or max_retries < 0:
            raise InvalidValue(f"max_retries must be a whole number, 0 or more, not {max_retries!r}.")
        if not 0 <= self.base_delay <= self.max_delay < float("inf"):
            raise InvalidValue(
                f"base_delay ({self.base_delay:g} s) must lie between 0 and max_delay "
                f"({self.max_delay:g} s), which must be finite."
            )
        if self.timeout <= 0:
            raise InvalidValue(f"timeout must be more than 0 s, not {self.timeout:g}.")
        if on_retry is not None and (not callable(on_retry) or inspect.iscoroutinefunction(on_retry)):
            raise InvalidValue("on_retry must be a plain function of (error, retry, delay).")

    def handle(
        self, predicate_or_type: ErrorTypes | Predicate, kind: Transient = Transient.MAYBE_APPLIED
    ) -> "RetryPolicy":
        """A new policy that also retries errors of this type, or those for which the predicate is true."""
        if not isinstance(kind, Transient):
            raise InvalidValue(
                f"kind must be Transient.NOT_APPLIED or Transient.MAYBE_APPLIED, not {kind!r}."
            )
        extended = copy.copy(self)
        vars(extended)["_handled"] = (*self._handled, (_as_predicate(predicate_or_type), kind))
        return extended

    def classify(self, error: BaseException) -> Transient | None:
        """Like `ridethrough.classify`, with the errors that `handle` added."""
        if isinstance(error, Error) or not isinstance(error, Exception) or involves_doubt(error):
            return None
        return classify(error) or next((kind for matches, kind in self._handled if matches(error)), None)

    def delay(self, retry: int) -> float:
        """The seconds to wait before retry number `retry`, counted from 1."""
        doubled = self.base_delay * 2.0 ** min(retry - 1, 64)
        return min(doubled, self.max_delay) * (random.uniform(*self.jitter) if self.jitter else 1.0)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Retry a function that is safe to run twice. For an async function, await the result."""
        started = time.monotonic()
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            return drive(self._repeat_blocking(error, started, lambda: function(*args, **kwargs)))
        if hasattr(result, "__await__"):
            return cast(T, self._repeat_awaited(cast(Any, result), lambda: function(*args, **kwargs)))
        return result

    async def _repeat_blocking(self, error: Exception, started: float, function: Callable[[], T]) -> T:
        async def again(delay: float) -> T:
            time.sleep(delay)
            return function()

        return await self._repeat(error, started, again)

    async def _repeat_awaited(self, first: Awaitable[Any], function: Callable[[], Any]) -> Any:
        async def again(delay: float) -> Any:
            await asyncio.sleep(delay)
            return await function()

        started = time.monotonic()
        try:
            return await first
        except Exception as error:
            return await self._repeat(error, started, again)

    async def _repeat(self, error: Exception, started: float, again: Callable[[float], Awaitable[T]]) -> T:
        budget = Budget(self, started)
        while self.classify(error):
            now = time.monotonic()
            retrying = budget.retry(error, budget.spend(error, now), now)
            log.debug("%s", retrying)
            try:
                return await again(retrying.delay)
            except Exception as next_error:
                error = next_error
        raise error


class Budget:
    """What one call has left of its policy."""

    _free_reruns = 3

    def __init__(self, policy: RetryPolicy, started: float) -> None:
        self.policy = policy
        self.ends = started + policy.timeout
        self.failures = 0
        self.last_error: BaseException | None = None

    def spend(self, error: BaseException, now: float) -> float:
        """Count a failed attempt and return the backoff, or raise if it was the last."""
        self.failures += 1
        self.last_error = error
        if self.failures > self.policy.max_retries:
            raise self.exhausted(f"max_retries is {self.policy.max_retries}")
        self._require_time(now)
        return self.policy.delay(self.failures)

    def forgive(self) -> bool:
        """Whether a failure of our own making can go uncounted, as the first few do."""
        self._free_reruns -= 1
        return self._free_reruns >= 0

    def retry(self, error: BaseException, delay: float, now: float) -> Retrying:
        """Announce a retry, or raise at once if its wait would end too late."""
        self._require_time(now + delay)
        if self.policy.on_retry:
            self.policy.on_retry(error, self.failures, delay)
        return Retrying(error, self.failures, delay)

    def exhausted(self, why: str, cause: BaseException | None = None) -> RetryExhausted:
        last = self.last_error or cause
        detail = f" The last error was {type(last).__name__}: {last}" if self.last_error else ""
        attempts = f"{self.failures} attempt{'' if self.failures == 1 else 's'}"
        error = RetryExhausted(f"Gave up after {attempts}: {why}.{detail}", self.failures, last)
        error.__cause__ = last
        return error

    def _require_time(self, at: float) -> None:
        if at >= (deadline := current_deadline()) and deadline <= self.ends:
            raise deadline_exceeded("before another attempt could start", self.last_error)
        if at >= self.ends:
            raise self.exhausted(f"the timeout of {self.policy.timeout:g} s leaves no time for another")


def involves_doubt(error: BaseException | None) -> bool:
    """Whether this is a CommitUnknown, or wraps one. Running its work again might write twice."""
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is None or id(error) in seen:
            continue
        if isinstance(error, CommitUnknown):
            return True
        seen.add(id(error))
        pending += [error.__cause__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]
    return False


def _checked_jitter(jitter: object) -> tuple[float, float] | None:
    match jitter:
        case None:
            return None
        case (int() | float() as low, int() | float() as high) if 0 <= low <= high < float("inf"):
            return (float(low), float(high))
    raise InvalidValue(f"jitter must be None or (low, high) with 0 <= low <= high, not {jitter!r}.")


def _as_predicate(wanted: Any) -> Predicate:
    types = wanted if isinstance(wanted, tuple) else (wanted,)
    if all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
        return lambda error: any(isinstance(layer, types) for layer in unwrapped(error))
    if isinstance(wanted, type) or not callable(wanted):
        raise InvalidValue(f"handle takes an exception type or a function of the error, not {wanted!r}.")
    return cast(Predicate, wanted)


NO_RETRY = RetryPolicy(max_retries=0)
"""One attempt. It still waits for a primary and settles a lost commit."""

_default = RetryPolicy()


def default_policy() -> RetryPolicy:
    return _default


def set_default_policy(policy: RetryPolicy) -> None:
    """Set the policy of every call and database that has none of its own."""
    global _default
    _default = checked_policy(policy) or RetryPolicy()


def checked_policy(policy: object) -> RetryPolicy | None:
    if policy is None or isinstance(policy, RetryPolicy):
        return policy
    raise InvalidValue(f"policy must be a RetryPolicy, not {policy!r}.")
