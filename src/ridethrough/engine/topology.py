"""Which server to use, decided from what the hosts last said.

Either there is a route, or a survey is under way. A survey counts only answers to questions asked
after it began, so a role is never trusted past an error. It waits briefly for every host, because
the first primary to answer may be a former one.
"""

import copy
import math
from typing import NamedTuple

from ridethrough.dialects.base import Activity, Server
from ridethrough.engine.ports import Endpoint, Wanted
from ridethrough.errors import SetupError
from ridethrough.events import Event, PrimaryChanged, PrimaryLost, StalePrimaryRefused
from ridethrough.transient import classify

GRACE = 0.2
"""How long a survey waits for hosts that have not answered."""
LONG_GRACE = 1.5
"""How long, when the only primary so far may be a replica that was left writable."""
SHELF_LIFE = 1.0
"""How long an answer counts."""


class Route(NamedTuple):
    endpoint: Endpoint
    server: Server


class Sighting(NamedTuple):
    """One answer from one endpoint: a server, or an error."""

    asked_at: float
    heard_at: float
    server: Server | None = None
    error: Exception | None = None
    activity: Activity | None = None
    crowded: bool = False


class Topology:
    """Not thread-safe: the gate holds its lock around every change."""

    def __init__(self, hosts: list[Endpoint], wanted: Wanted, timelines: dict[str, int]) -> None:
        self.wanted = wanted
        self.timelines = timelines
        """The newest timeline seen of each cluster."""
        self.addresses = {host: [host] for host in hosts}
        self.resolved_at = {host: -1.0 for host in hosts if host.address is None}
        self.sightings: dict[Endpoint, Sighting] = {}
        self.route: Route | None = None
        self.last_route: Route | None = None
        self.generation = 0
        """Rises when connections made so far must not be used again."""
        self.survey_began = 0.0
        self.recovered_at = -math.inf
        """When the last outage ended."""
        self.events: list[Event] = []
        self._failure: tuple[Exception, float] | None = None
        self._lost_at: float | None = None
        self._conflict_since: float | None = None
        self._missed = False
        self._mute: set[Endpoint] = set()
        self._refused: dict[Endpoint, Server] = {}

    @property
    def found_none(self) -> bool:
        """Whether a whole survey has ended with no server to use, and none has been found since."""
        return self._missed

    def endpoints(self) -> list[Endpoint]:
        return [endpoint for endpoints in self.addresses.values() for endpoint in endpoints]

    def begin_survey(self, now: float) -> None:
        self.route = self._conflict_since = None
        self.survey_began = now

    def doubt(self, now: float) -> None:
        if self.route:
            self.begin_survey(now)

    def retire_connections(self, now: float) -> None:
        self.generation += 1
        self.doubt(now)

    def resolved(self, host: Endpoint, addresses: list[str], asked_at: float) -> None:
        """A failed look-up gives no addresses; the old ones are then the best guess."""
        self.resolved_at[host] = asked_at
        if addresses:
            self.addresses[host] = [host._replace(address=address) for address in addresses]
        known = self.endpoints()
        self.sightings = {end: seen for end, seen in self.sightings.items() if end in known}
        if self.route and self.route.endpoint not in known:
            self.doubt(asked_at)

    def see(self, endpoint: Endpoint, sighting: Sighting) -> None:
        earlier = self.sightings.get(endpoint)
        if earlier and earlier.asked_at > sighting.asked_at:
            return
        self.sightings[endpoint] = sighting
        server = sighting.server
        if server and server.timeline:
            self._note_timeline(endpoint, server, server.timeline, sighting.asked_at)
        if (route := self.last_route) and self._unsettles(route, endpoint, sighting):
            # Connections to a server that refuses new ones may still be good. With a rival, they are not.
            (self.retire_connections if server else self.doubt)(sighting.asked_at)

    def is_former(self, server: Server) -> bool:
        newest = self.timelines.get(server.cluster, 0)
        if server.node:
            newest = max(newest, self.timelines.get(_own_key(server), 0))
        return server.timeline is not None and server.timeline < newest

    def suits(self, server: Server) -> bool:
        if self.is_former(server):
            return False
        match self.wanted:
            case Wanted.PRIMARY:
                return server.writable
            case Wanted.STANDBY:
                return server.timeline is None
            case Wanted.READ_ONLY:
                return not server.writable
        return True

    def admits(self, server: Server) -> bool:
        """Whether a new connection reached what the survey found. A balancer may pick any standby."""
        if self.wanted is Wanted.PRIMARY and (not self.last_route or server != self.last_route.server):
            return False
        return self.suits(server)

    def decide(self, now: float) -> None:
        """End the survey with a route or a failure, if enough is known."""
        if self.route:
            return
        endpoints = self.endpoints()
        fresh = {end: seen for end in endpoints if (seen := self._fresh(end, now))}
        found = [Route(end, seen.server) for end, seen in fresh.items() if seen.server]
        best = self._best(found)
        silent = {end for end in endpoints if end not in fresh}
        graced = now >= self.survey_began + (LONG_GRACE if best and best.server.presumed else GRACE)
        # Hosts that kept the last survey waiting do not hold up a return to the same server.
        awaited = silent - self._mute if best and best == self.last_route else silent
        complete = graced or not (awaited or any(at < self.survey_began for at in self.resolved_at.values()))

        if conflict := self._conflict(found):
            self._confirm(conflict, [fresh[route.endpoint] for route in found], now)
        elif best and complete:
            self._mute = silent
            self._open(best, now)
        elif not best:
            self._missed |= complete
            self._note_loss(fresh, graced, now)
            if complete and (refusal := self._refusal(fresh, len(endpoints))):
                self._fail(refusal, now)

    def failure_since(self, began: float) -> Exception | None:
        """Why waiting is hopeless, for a caller that has waited since `began`."""
        if self.route or not self._failure or self._failure[1] < began:
            return None
        return copy.copy(self._failure[0])  # each caller gets a traceback of its own

    def describe(self, now: float) -> str:
        states = [f"{end}: {self._state(self._fresh(end, now))}" for end in self.endpoints()]
        return "; ".join(dict.fromkeys(states))

    def last_error(self) -> Exception | None:
        return next((seen.error for seen in list(self.sightings.values()) if seen.error), None)

    def _fresh(self, endpoint: Endpoint, now: float) -> Sighting | None:
        seen = self.sightings.get(endpoint)
        return (
            seen if seen and seen.asked_at >= self.survey_began and now - seen.heard_at < SHELF_LIFE else None
        )

    def _note_timeline(self, endpoint: Endpoint, server: Server, timeline: int, now: float) -> None:
        newest = self.timelines.get(server.cluster, 0)
        if timeline > newest and not server.presumed:
            newest = self.timelines[server.cluster] = timeline
        if self.is_former(server) and self._refused.get(endpoint) != server:
            self._refused[endpoint] = server
            self.events.append(StalePrimaryRefused(str(endpoint), timeline, newest))
        if self.last_route and self.is_former(self.last_route.server):
            self.retire_connections(now)

    def _unsettles(self, route: Route, endpoint: Endpoint, sighting: Sighting) -> bool:
        server = sighting.server
        if endpoint == route.endpoint:
            if server and self.wanted is Wanted.PREFER_STANDBY and server.timeline != route.server.timeline:
                return True
            return not (self.admits(server) if server else sighting.crowded)
        if server is None or not self.suits(server):
            return False
        if self.wanted is Wanted.PREFER_STANDBY:
            return server.timeline is None and route.server.timeline is not None
        return self.wanted is Wanted.PRIMARY and server != route.server

    def _best(self, found: list[Route]) -> Route | None:
        def rank(route: Route) -> tuple[bool, bool]:
            second_choice = self.wanted is Wanted.PREFER_STANDBY and route.server.timeline is not None
            return (second_choice, route != self.last_route)

        return min((route for route in found if self.suits(route.server)), key=rank, default=None)

    def _conflict(self, found: list[Route]) -> str | None:
        if self.wanted is not Wanted.PRIMARY:
            return None
        if (
            len(clusters := {route.server.cluster: route.endpoint for route in found if route.server.cluster})
            > 1
        ):
            return (
                f"The hosts {' and '.join(map(str, clusters.values()))} belong to different clusters. "
                "List only one primary and its standbys in a URL."
            )
        if len(rivals := {route.server: route.endpoint for route in found if self.suits(route.server)}) > 1:
            if any(server.presumed for server in rivals):
                return (
                    f"{' and '.join(map(str, rivals.values()))} are both primaries, as far as can be told: "
                    "both are writable. Make every server but the primary read-only."
                )
            return (
                f"{' and '.join(map(str, rivals.values()))} are both primaries on the same timeline, "
                f"{next(iter(rivals)).timeline}, so their data is diverging. Stop all but one of them."
            )
        return None

    def _confirm(self, conflict: str, sightings: list[Sighting], now: float) -> None:
        # One server that restarted between two answers looks like two, so everyone is asked again first.
        if self._conflict_since is None:
            self._conflict_since = now
            self.generation += 1
        elif all(seen.asked_at > self._conflict_since for seen in sightings):
            self._fail(SetupError(conflict), now)

    def _refusal(self, fresh: dict[Endpoint, Sighting], endpoints: int) -> Exception | None:
        """A wrong password or the like. One misconfigured standby must not end a wait for the primary."""
        refusals = {end: seen.error for end, seen in fresh.items() if seen.error and not classify(seen.error)}
        if self.last_route and len(refusals) < endpoints:
            return refusals.get(self.last_route.endpoint)
        return None if any(seen.server for seen in fresh.values()) else next(iter(refusals.values()), None)

    def _fail(self, error: Exception, now: float) -> None:
        self._failure = (error, now)
        self.begin_survey(now)

    def _note_loss(self, fresh: dict[Endpoint, Sighting], graced: bool, now: float) -> None:
        if not self.last_route or self._lost_at is not None:
            return
        seen = fresh.get(self.last_route.endpoint)
        if not seen.crowded if seen else graced:
            self._lost_at = now
            self.events.append(PrimaryLost(str(self.last_route.endpoint), self._state(seen)))

    def _open(self, route: Route, now: float) -> None:
        last = self.last_route
        moved = last is not None and route.server != last.server
        if last and (moved or self._lost_at is not None):
            began = self.survey_began if self._lost_at is None else self._lost_at
            if self._lost_at is None:
                self.events.append(PrimaryLost(str(last.endpoint), "it was restarted or replaced"))
            self.events.append(
                PrimaryChanged(str(route.endpoint), str(last.endpoint), route.server.timeline, now - began)
            )
        if moved or self._missed:
            self.recovered_at = now
        if last and route != last:
            self.generation += 1
        left = last.server if last and self.wanted is Wanted.PRIMARY else None
        if left and left.timeline and left.node not in ("", route.server.node):
            # A successor that had missed its last commits can be on the very same timeline.
            self.timelines[_own_key(left)] = left.timeline + 1
        if route.server.presumed and route.server.timeline and self.wanted is Wanted.PRIMARY:
            self.timelines[route.server.cluster] = route.server.timeline  # it had no rival
        self.route = self.last_route = route
        self._lost_at = self._failure = None
        self._missed = False

    def _state(self, seen: Sighting | None) -> str:
        if seen is None:
            return "no answer"
        if seen.server is None:
            return " ".join(str(seen.error).split())
        if self.is_former(seen.server):
            return (
                f"a former primary, on timeline {seen.server.timeline} "
                "(call forget_primary() if it was restored on purpose)"
            )
        if seen.server.writable or seen.server.hindrance:
            return seen.server.hindrance or "a primary"
        role = "a standby" if seen.server.timeline is None else "read-only"
        return f"{role} (to read from it, add target_session_attrs=any to the URL)"


def _own_key(server: Server) -> str:
    return f"{server.cluster} {server.node}"
