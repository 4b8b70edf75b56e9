"""What `on_event` receives. Servers are named as `host:port`."""

import logging
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Event:
    """The base of all events. `str(event)` is the line that is logged at `level`."""

    level: ClassVar[int] = logging.WARNING


@dataclass(frozen=True)
class Retrying(Event):
    """An attempt failed, and retry number `retry` starts in `delay` seconds."""

    level = logging.DEBUG
    error: BaseException
    retry: int
    delay: float

    def __str__(self) -> str:
        # The error's text may quote the user's data, so only its type is logged.
        return f"Retry {self.retry} in {self.delay:.3f} s, after {type(self.error).__name__}."


@dataclass(frozen=True)
class CommitResolved(Event):
    """The outcome of a COMMIT was in doubt, and the ledger settled it in `seconds`."""

    level = logging.INFO
    committed: bool
    seconds: float

    def __str__(self) -> str:
        verdict = "committed" if self.committed else "not committed"
        return f"A commit in doubt was settled in {self.seconds:.3f} s: {verdict}."


@dataclass(frozen=True)
class PrimaryLost(Event):
    """The server in use is gone, silent or no longer fit. Callers wait."""

    host: str
    reason: str

    def __str__(self) -> str:
        return f"Lost the server at {self.host}: {self.reason}."


@dataclass(frozen=True)
class PrimaryChanged(Event):
    """A server was found after `seconds` without one. After a restart, `host` equals `previous`."""

    host: str
    previous: str
    timeline: int | None
    seconds: float

    def __str__(self) -> str:
        role = "a standby" if self.timeline is None else f"the primary (timeline {self.timeline})"
        return f"Found {role} at {self.host} after {self.seconds:.3f} s."


@dataclass(frozen=True)
class CommitsLost(Event):
    """`count` commits that this process was told had succeeded are missing on the present primary."""

    level = logging.ERROR
    count: int
    host: str

    def __str__(self) -> str:
        return (
            f"{self.count} acknowledged commits are missing on the primary at {self.host}. "
            "They had not reached it when it took over; a synchronous standby prevents this."
        )


@dataclass(frozen=True)
class StalePrimaryRefused(Event):
    """A former primary is writable again, and is not being used."""

    host: str
    timeline: int
    newest_timeline: int

    def __str__(self) -> str:
        return (
            f"Refused {self.host}: it is a former primary, on timeline {self.timeline}, and timeline "
            f"{self.newest_timeline} has been seen. If it was restored on purpose, call forget_primary()."
        )
