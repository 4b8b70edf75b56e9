"""When to stop waiting for a reply. A long statement on a healthy server is left alone."""

from ridethrough.engine.line import Line
from ridethrough.engine.topology import Topology

OVERDUE = 0.25
"""A reply this late starts the prober."""
SILENT = 1.0
"""A server that answers no probe for this long is looked for elsewhere."""
UNANSWERED = 3.0
"""A connection is dead if its backend has been idle for this long while we waited."""


def reason_to_cut(line: Line, since: float, alive_at: float, topology: Topology, now: float) -> str | None:
    """`since` is when bytes last moved on the line, and `alive_at` when its server last showed life."""
    if now >= line.deadline:
        return "time ran out"
    route, server = topology.route, getattr(line, "server", None)
    if server and server.timeline:
        if topology.is_former(server):
            return "a newer primary has taken over"
        if route and route.server.timeline and route.server.started != server.started:
            return "its server was restarted or replaced"
    silence = now - max(since, alive_at)
    if silence > SILENT and route and route.endpoint != line.endpoint:
        return f"it is silent, and {route.endpoint} answers"
    if silence > max(line.patience, SILENT):
        seen = topology.sightings.get(line.endpoint)
        if line.committing and seen and seen.activity and seen.activity.commits_stalled:
            return f"its synchronous standby confirmed no commit for {silence:.1f} s"
        return f"it answered nothing for {silence:.1f} s"
    if _reply_was_lost(line, since, topology):
        return "the server is not working on this connection, so a message was lost on the way"
    return None


def _reply_was_lost(line: Line, since: float, topology: Topology) -> bool:
    seen = topology.sightings.get(line.endpoint)
    if not seen or not seen.activity or seen.asked_at - since < UNANSWERED:
        return False
    if line.backend is None or seen.server != line.server:
        return False
    is_blocked = line.backend in seen.activity.blocked and line.link.hears_all
    return (is_blocked or line.backend not in seen.activity.working) and line.link.is_starved()
