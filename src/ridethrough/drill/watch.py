"""What each server was doing, asked on plain connections: ridethrough's own view is what is on trial."""

import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from enum import StrEnum
from typing import NamedTuple, Self

from ridethrough.drill.databases.base import ANSWER_WITHIN, Adapter, Connection, Host, query
from ridethrough.drill.shop import Clock

_PAUSE = 0.02
_STANDBY_PAUSE = 0.005
"""A promotion is timed more finely than the rest."""
_COMMIT_OVERDUE = 0.1
_REDIAL_AFTER = 1.0
_NEVER_SEEN_PAUSE = 1.0
"""For a host that has never answered: it may be refusing our password, and counting."""


class State(StrEnum):
    PRIMARY = "primary"
    STALLED = "waiting for a standby"
    STANDBY = "standby"
    FORMER = "writable old primary"
    SILENT = "silent"
    DOWN = "down"


class Sighting(NamedTuple):
    at: float
    state: State
    identity: str = ""
    """Of a writable server."""

    @property
    def is_primary(self) -> bool:
        return self.state in (State.PRIMARY, State.STALLED)


class Row(NamedTuple):
    client: str
    number: int
    order_id: int
    written: float
    """Since the epoch, by the server's clock."""


class Lookout:
    """One host's story."""

    def __init__(self, host: Host, is_in_url: bool = True) -> None:
        self.host = host
        self.is_in_url = is_in_url
        """False for a server that clients reach only through a proxy."""
        self.sightings: list[Sighting] = []

    @property
    def is_primary(self) -> bool:
        return bool(self.sightings) and self.sightings[-1].is_primary

    def note(self, seen: Sighting) -> None:
        if not self.sightings:
            self.sightings.append(seen)
        elif (last := self.sightings[-1])[1:] != seen[1:]:
            self.sightings.append(seen._replace(at=max(seen.at, last.at)))

    def __str__(self) -> str:
        return f"{self.host.name:<12} {self.sightings[-1].state if self.sightings else ''}"


class Takeover(NamedTuple):
    at: float
    host: str


class Watch:
    def __init__(self, adapter: Adapter, lookouts: Sequence[Lookout], table: str, clock: Clock) -> None:
        self.lookouts = lookouts
        self.first_primary: str | None = None
        """The identity of the primary that the drill began with. Set it to start looking for a takeover."""
        self.takeover: Takeover | None = None
        self.rows_on_former: set[Row] = set()
        """Read while it was writable, since rejoining wipes them."""
        self._adapter = adapter
        self._table = table
        self._clock = clock
        self._stop = threading.Event()
        self._identities: dict[str, str] = {}

    def __enter__(self) -> Self:
        for lookout in self.lookouts:
            threading.Thread(target=self._keep_asking, args=(lookout,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()

    def primaries(self) -> list[Lookout]:
        """A new primary comes first, in case the old one has not been seen to go yet."""
        found = [lookout for lookout in self.lookouts if lookout.is_primary]
        return sorted(found, key=lambda lookout: lookout.sightings[-1].identity == self.first_primary)

    def writable(self) -> list[str]:
        """One host for each server that took writes when it was last seen."""
        last = {lookout.sightings[-1].identity: lookout.host.name for lookout in self.lookouts}
        return [name for identity, name in last.items() if identity]

    def rows(self) -> list[Row] | None:
        """What the present primary holds, or None if there is none to ask."""
        for lookout in self.primaries():
            with suppress(self._adapter.errors), closing(lookout.host.connect()) as connection:
                return self._read_rows(connection)
        return None

    def _read_rows(self, connection: Connection) -> list[Row]:
        rows = query(connection, self._adapter.select_rows.format(table=self._table))
        return [Row(client, number, order_id, float(written)) for client, number, order_id, written in rows]

    def _keep_asking(self, lookout: Lookout) -> None:
        waits: dict[str, float] = {}
        while not self._stop.is_set():
            asked = dialled = self._clock()
            try:
                with closing(lookout.host.connect()) as connection:
                    while not self._stop.is_set():
                        asked = self._clock()
                        lookout.note(seen := self._ask(lookout, connection, waits))
                        if seen.state is State.FORMER:
                            self.rows_on_former.update(self._read_rows(connection))
                        if self._may_have_moved(lookout, asked - dialled):
                            break
                        self._stop.wait(_STANDBY_PAUSE if seen.state is State.STANDBY else _PAUSE)
            except self._adapter.errors:
                is_silent = self._clock() - asked >= ANSWER_WITHIN
                lookout.note(Sighting(asked, State.SILENT if is_silent else State.DOWN))
            was_seen = any(seen.state not in (State.DOWN, State.SILENT) for seen in lookout.sightings)
            self._stop.wait(_PAUSE if was_seen else _NEVER_SEEN_PAUSE)

    def _may_have_moved(self, lookout: Lookout, connected_for: float) -> bool:
        """A name can be pointed at the new primary while our connection stays with the old one."""
        if self.takeover or not any(sighting.is_primary for sighting in lookout.sightings):
            return False
        return connected_for > _REDIAL_AFTER or not lookout.is_primary

    def _ask(self, lookout: Lookout, connection: Connection, waits: dict[str, float]) -> Sighting:
        """`waits` keeps, from one question to the next, since when the oldest commit has been waiting."""
        role, now = self._adapter.role(connection), self._clock()
        identity = self._identities.setdefault(role.process, role.identity)
        since = waits.get(role.waiter or "", now)
        waits.clear()
        if role.waiter:
            waits[role.waiter] = since
        if not role.is_writable:
            return Sighting(now, State.STANDBY)
        if self.first_primary not in (None, identity):
            self.takeover = self.takeover or Takeover(now, lookout.host.name)
        elif self.takeover and not _has_stood_by(lookout):
            return Sighting(now, State.FORMER, identity)
        if now - since >= _COMMIT_OVERDUE:
            return Sighting(since, State.STALLED, identity)
        return Sighting(now, State.PRIMARY, identity)


def _has_stood_by(lookout: Lookout) -> bool:
    """An old primary that has been a standby since may be promoted again in good order."""
    return any(sighting.state is State.STANDBY for sighting in lookout.sightings)
