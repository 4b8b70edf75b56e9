"""What one drill found, and whether that is a pass."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from ridethrough.drill.figures import Outcome, Span, Tally
from ridethrough.drill.watch import State


@dataclass(frozen=True)
class Mark:
    at: float
    text: str
    label: str = ""
    """A word or two for the timeline. Lesser marks have none."""


@dataclass(frozen=True)
class OldPrimary:
    host: str | None
    """None if it was hidden behind the same name as the new one."""
    states: list[State]
    """What it was seen to be, in order, once it had stopped being the primary."""
    refused: bool
    """Whether ridethrough reported `StalePrimaryRefused`."""


class Bar(NamedTuple):
    started: float
    seconds: float
    outcome: Outcome


@dataclass(frozen=True)
class Lanes:
    clients: dict[str, list[Bar]]
    servers: dict[str, list[Span]]


@dataclass(frozen=True)
class Report:
    scenario: str
    title: str
    database: str
    server_version: str
    started: str
    seconds: float
    clients: list[Tally]
    """ridethrough is the last."""
    new_primary: str | None
    old_primary: OldPrimary | None
    timeline: list[Mark]
    lanes: Lanes
    problems: list[str]
    warnings: list[str] = dataclasses.field(default_factory=list)
    """What the drill left behind that needs a person, whether or not it passed."""

    @property
    def ours(self) -> Tally:
        return self.clients[-1]

    @property
    def passed(self) -> bool:
        return not self.problems

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["lanes"]  # one entry for each call: for drawing, not for reading
        return fields | {"passed": self.passed}


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    max_rto: float | None = None
    max_rpo: float | None = None


@dataclass(frozen=True)
class Expected:
    takeover: bool = True
    lost: int = 0
    replies_lost: int = 0
    refusal: bool = False
