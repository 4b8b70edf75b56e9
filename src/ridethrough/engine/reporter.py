"""Telling the user what happened: counters, spans, the log and `on_event`."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from ridethrough.dialects.base import Dialect, Fault
from ridethrough.errors import DeadlineExceeded, RetryExhausted
from ridethrough.events import (
    CommitResolved,
    CommitsLost,
    Event,
    PrimaryChanged,
    PrimaryLost,
    Retrying,
    StalePrimaryRefused,
)
from ridethrough.transient import Transient, classify

if TYPE_CHECKING:
    from ridethrough.engine.telemetry.operations import Operations

log = logging.getLogger("ridethrough")

OnEvent = Callable[[Event], object]

_COUNTERS: dict[type[Event], str] = {
    Retrying: "retries",
    CommitResolved: "commits_resolved",
    CommitsLost: "commits_lost",
    PrimaryLost: "primaries_lost",
    PrimaryChanged: "primaries_found",
    StalePrimaryRefused: "stale_primaries_refused",
}
_FAILURES: dict[type[BaseException], str] = {RetryExhausted: "exhausted", DeadlineExceeded: "past_deadline"}

_REASONS: dict[Fault | Transient | None, str] = {
    Fault.CONFLICT: "conflict",
    Fault.READ_ONLY: "demoted",
    Fault.STALE_SERVER: "demoted",
    Transient.MAYBE_APPLIED: "connection_lost",
    Transient.NOT_APPLIED: "refused",
    None: "handled",
}
RETRY_REASONS = list(dict.fromkeys(_REASONS.values()))
OUTCOMES = {True: "committed", False: "rolled_back"}

_KEYS = [
    "transactions",
    "commits_unknown",
    "connection_timeouts",
    *_FAILURES.values(),
    *_COUNTERS.values(),
    *(f"retries_{reason}" for reason in RETRY_REASONS),
    *(f"commits_resolved_{outcome}" for outcome in OUTCOMES.values()),
]


class Reporter:
    def __init__(self, on_event: OnEvent | None, dialect: Dialect, operations: "Operations") -> None:
        self._on_event = on_event
        self._dialect = dialect
        self._note = operations.note
        self.measure = operations.measure
        self.counts = dict.fromkeys(_KEYS, 0)
        """Make no call on the right of a `+=`: another thread could run there, and its count be undone."""

    def count_failure(self, error: BaseException) -> None:
        """Once, however many layers the error passes through."""
        if (key := _FAILURES.get(type(error))) and not hasattr(error, "_counted"):
            vars(error)["_counted"] = True
            self.counts[key] += 1

    def emit(self, event: Event) -> None:
        log.log(event.level, "%s", event)
        if isinstance(event, Retrying):
            reason = self._reason(event.error)
            self.counts[f"retries_{reason}"] += 1
            details = {"reason": reason, "number": event.retry, "delay": event.delay}
            self._note(
                "ridethrough.retry", {f"ridethrough.retry.{k}": v for k, v in details.items()}, event.error
            )
        elif isinstance(event, CommitResolved):
            outcome = OUTCOMES[event.committed]
            self.counts[f"commits_resolved_{outcome}"] += 1
            self._note("ridethrough.commit_resolved", {"ridethrough.commit.outcome": outcome})
        self.notify(event)

    def notify(self, event: Event) -> None:
        """Pass on an event that has been logged already."""
        amount = event.count if isinstance(event, CommitsLost) else 1
        self.counts[_COUNTERS[type(event)]] += amount
        if self._on_event:
            try:
                self._on_event(event)
            except Exception:
                log.exception("on_event raised.")

    def _reason(self, error: BaseException) -> str:
        fault = self._dialect.fault(error)
        return _REASONS[fault if fault and fault in _REASONS else classify(error)]
