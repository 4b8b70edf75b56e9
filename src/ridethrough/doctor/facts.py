"""What the hosts said, in the same terms for every database. None always means "not seen"."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ridethrough.dialects.base import Server


class Unseen(NamedTuple):
    what: str
    remedy: str


class Flaw(NamedTuple):
    cause: str
    remedy: str


class Limit(NamedTuple):
    """One cap on this account's connections."""

    name: str
    allowed: int
    taken: int | None
    """By everyone whom it covers, but for the doctor."""
    taken_by_others: int | None


class Follower(NamedTuple):
    """A standby, as the server that feeds it lists it."""

    name: str
    address: str | None = None


@dataclass(frozen=True)
class Basics:
    version: str
    port: int | None
    """The one that the server listens on, which a proxy's is not."""
    name: str
    """What the server probably goes by among another's followers."""
    limits: list[Limit]


@dataclass(frozen=True)
class Synchrony:
    setting: str
    """The settings that decide it, for quoting."""
    required: int
    """The standbys that must confirm a commit. With none, replication is asynchronous."""
    ready: int = 0
    """The connected standbys that count."""
    is_certain: bool = True
    """If not, `ready` is only an upper bound."""
    gives_up_after: float = math.inf
    """Seconds until an unconfirmed commit is acknowledged all the same."""
    has_given_up: bool = False


@dataclass(frozen=True)
class Ledger:
    format: int | None = None
    """None if it is not installed, or its format cannot be read."""
    is_installed: bool = False
    """Also true where the obstacle hides whether it is."""
    obstacle: str | None = None
    """Why this account cannot use it or, where it is missing, install it."""
    remedy: str = ""
    hazard: str | None = None
    """Why its answers could be wrong, though it can be used."""


class Lag(NamedTuple):
    """How far one position in the log is behind another."""

    bytes: int | None = None
    transactions: int | None = None
    seconds: float | None = None
    """An upper bound."""

    @property
    def is_known(self) -> bool:
        return self.bytes is not None or self.transactions is not None

    @property
    def is_behind(self) -> bool:
        return bool(self.bytes or self.transactions)

    def __str__(self) -> str:
        counts = {"byte": self.bytes, "transaction": self.transactions}
        size = ", ".join(f"{n:,} {unit}{'s' * (n != 1)}" for unit, n in counts.items() if n is not None)
        if not size or not self.is_behind:
            return size or "not seen"
        return f"{size}, {'age not seen' if self.seconds is None else f'up to {self.seconds:,.1f} s'}"


@dataclass(frozen=True)
class Standby:
    is_receiving: bool | None
    unreceived: Lag
    """What its promotion would lose."""
    unapplied: Lag
    """What it must get through before it can take over."""
    held_back: str | None = None
    """Why it does not apply what it receives."""
    timeline: int | None = None
    has_diverged: bool = False
    """Its history is not the primary's."""
    omission: Flaw | None = None
    """Why it lacks writes to this database even when it has caught up."""


@dataclass
class Host:
    name: str
    is_named: bool = False
    """The URL gives a name that is looked up, and so may move."""
    error: str | None = None
    refuses_login: bool = False
    server: Server | None = None
    via: Literal["pooler", "proxy"] | None = None
    basics: Basics | None = None
    followers: list[Follower] | None = None
    synchrony: Synchrony | None = None
    ledger: Ledger | None = None
    standby: Standby | None = None
    omission: Flaw | None = None
    """Why a primary keeps this application's writes from its standbys."""
    write_barrier: Flaw | None = None
    """Why this account could not write here, with the host as the primary."""
    unseen: list[Unseen] = field(default_factory=list)

    @property
    def role(self) -> str:
        if self.server is None:
            return "refused" if self.refuses_login else "unreachable"
        if self.server.timeline is None:
            return "standby"
        return "primary" if self.server.writable else "read-only"

    @property
    def is_presumed(self) -> bool:
        """It is writable, but may be a standby that was only left so."""
        return bool(self.server and self.server.presumed)

    @property
    def timeline(self) -> int | None:
        return self.standby.timeline if self.standby else self.server.timeline if self.server else None


class Remedies(NamedTuple):
    """The advice that differs between databases."""

    rejoin: str
    reconnect: str
    resume: str
    make_synchronous: str
    never_give_up: str
    pooler_limits: str


@dataclass(frozen=True)
class Cluster:
    url: str
    """Without user or password."""
    hosts: list[Host]
    wants_primary: bool
    ledger_format: int
    remedies: Remedies

    def having(self, role: str) -> list[Host]:
        """One host for each server, however many of its addresses the URL has."""
        return list({host.server or host.name: host for host in self.hosts if host.role == role}.values())

    @property
    def primary(self) -> Host | None:
        """The one that ridethrough would use, unless it has a rival on its timeline."""
        return max(
            self.having("primary"), key=lambda host: (not host.is_presumed, host.timeline), default=None
        )

    @property
    def standbys(self) -> list[Host]:
        """Those of the primary's cluster."""
        ours = self.primary.server.cluster if self.primary and self.primary.server else ""
        return [
            host
            for host in self.having("standby")
            if host.server and (not ours or host.server.cluster in (ours, ""))
        ]

    @property
    def absent(self) -> list[Host]:
        return [host for host in self.hosts if host.server is None]
