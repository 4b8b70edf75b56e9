"""Telling the user what happened: counters, the log and `on_event`."""

import logging
from collections.abc import Callable

from ridethrough.events import (
    CommitResolved,
    CommitsLost,
    Event,
    PrimaryChanged,
    PrimaryLost,
    Retrying,
    StalePrimaryRefused,
)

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


class Reporter:
    def __init__(self, on_event: OnEvent | None) -> None:
        self._on_event = on_event
        self.counts = dict.fromkeys(["transactions", "exhausted", "commits_unknown", *_COUNTERS.values()], 0)

    def emit(self, event: Event) -> None:
        log.log(event.level, "%s", event)
        self.notify(event)

    def notify(self, event: Event) -> None:
        """Pass on an event that has been logged already."""
        self.counts[_COUNTERS[type(event)]] += event.count if isinstance(event, CommitsLost) else 1
        if self._on_event:
            try:
                self._on_event(event)
            except Exception:
                log.exception("on_event raised.")
