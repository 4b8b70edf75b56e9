"""A synchronously replicated cluster that answers the dialect's commands by their names."""

import hashlib
import itertools
import math
from typing import NamedTuple

from ridethrough.dialects.base import Text
from ridethrough.engine.ports import Reply, Status
from ridethrough.transient import Transient, diagnose

HOP = 0.001
LEDGER = "7/5"


class Statement(NamedTuple):
    template: bytes
    text: Text
    inserts: str | None
    name = "statement"


class ServerError(Exception):
    def __init__(self, sqlstate, message=""):
        super().__init__(f"{sqlstate} {message}")
        self.sqlstate = sqlstate


def lost():
    error = ServerError(None, "connection lost")
    diagnose(error, Transient.MAYBE_APPLIED)
    return error


class Server:
    def __init__(self, timeline):
        self.timeline = timeline
        self.started = 0
        self.up, self.frozen = True, False
        self.awaits_standby = False
        self.rows = {}
        self.slots = {}
        self.unreplicated = []
        self.backends = []

    def apply(self, change):
        self.rows.update(change[0])
        self.slots.update(change[1])

    def crash(self):
        self.up = False
        for backend in list(self.backends):
            backend.terminate()
        for change in self.unreplicated:  # they are in its own log
            self.apply(change)
        self.unreplicated = []


class Cluster:
    def __init__(self, clock, size, rng):
        self.clock, self.rng = clock, rng
        self.servers = [Server(1 if n == 0 else None) for n in range(size)]
        self.primary = self.servers[0]
        self.numbers = itertools.count(1)

    def standbys(self):
        return [server for server in self.servers if server.timeline is None]

    def promote(self):
        new = self.standbys()[0]
        new.timeline = self.primary.timeline + 1
        self.primary.awaits_standby = True
        self.primary = new

    def restart(self, server):
        # A revived former primary acknowledges commits by itself, which is the dangerous case.
        server.up, server.awaits_standby, server.started = True, False, server.started + 1
        if server is self.primary:
            for standby in self.standbys():
                standby.apply((server.rows, server.slots))


class Backend:
    def __init__(self, cluster, server, link):
        self.cluster, self.server, self.link = cluster, server, link
        self.pid = next(cluster.numbers)
        self.alive, self.busy, self.syncing = True, False, False
        self.idle_since = cluster.clock.time
        self.reset()
        server.backends.append(self)

    def reset(self):
        self.status, self.tag, self.rows, self.slots = Status.IDLE, "", {}, {}

    def terminate(self):
        if self.alive:
            self.alive = False
            self.server.backends.remove(self)
            self.cluster.clock.after(HOP, self.link.reset_by_peer)

    async def run(self, steps, at_commit):
        """`at_commit` runs between the local commit and its replication; if true, the wait is cancelled."""
        self.busy, self.warned, results, error = True, False, [], None
        try:
            await self._until(lambda: True)
            for step in steps:
                if self.status is Status.FAILED and step.name not in ("rollback", "rollback_to"):
                    raise ServerError("25P02")
                if step.name == "commit":
                    await self._commit(at_commit)
                    results.append(())
                else:
                    results.append(await self._step(step))
        except ServerError as failure:
            error = failure
            self.status = Status.FAILED if self.status is not Status.IDLE else Status.IDLE
        if self.status is Status.IDLE:
            assert error or not self.rows, "a write was committed outside the ledger"
            self.reset()
        self.busy, self.idle_since = False, self.cluster.clock.time
        return Reply(results, error, self.warned) if self.alive else None

    async def _until(self, condition, timeout=math.inf):
        ends, pause = self.cluster.clock.time + timeout, HOP
        while self.alive and (self.server.frozen or not condition()):
            if self.cluster.clock.time > ends:
                raise ServerError("55P03")
            await self.cluster.clock.sleep(pause := min(pause * 2, 0.2))
        if not self.alive:
            raise lost()

    async def _commit(self, at_commit):
        server, change = self.server, (self.rows, self.slots)
        if self.rows or self.slots:
            server.unreplicated.append(change)
            self.syncing = True
            self.warned = at_commit()
            if not self.warned:
                await self.cluster.clock.sleep(self.cluster.rng.choice([HOP, HOP, 50 * HOP]))
                await self._until(lambda: not server.awaits_standby)
                if server is self.cluster.primary:
                    for standby in self.cluster.standbys():
                        standby.apply(change)
            self.syncing = False
            server.unreplicated.remove(change)
            server.apply(change)
        self.reset()

    async def _lock_slot(self, slot, timeout=math.inf):
        others = self.server.backends
        await self._until(lambda: not any(slot in b.slots for b in others if b is not self), timeout)
        return self.server.slots.get(slot, (0, True))

    async def _step(self, step):
        server, now = self.server, self.cluster.clock.time
        params = [value.decode() for value in getattr(step, "params", ())]
        match step.name:
            case "statement":
                if step.inserts:
                    self.rows[number := next(self.cluster.numbers)] = step.inserts
                    return number
            case "deadlock":
                raise ServerError("40P01")
            case "begin" | "rollback_to":
                self.status = Status.OPEN
            case "rollback":
                self.reset()
            case "label":
                self.tag = step.sql.decode()[-20:-1]
            case "read_guard" if self.rows:
                raise ServerError("42704", step.sql.decode())
            case "role":
                timeline = server.timeline and f"{server.timeline:08X}"
                return ["7", f"{id(server)}.{server.started}", timeline, "off", str(self.pid), "1"]
            case "still_standby":
                return ["f" if server.timeline else "t"]
            case "activity":
                working = [b.pid for b in server.backends if b.busy or now - b.idle_since < 3]
                return [",".join(map(str, working)), None, "t" if server.awaits_standby else "f"]
            case "find_ledger":
                return ["t"]
            case "hello":
                return [LEDGER, "1", str(int(now * 1000))]
            case "mark":
                assert self.tag == "rt:" + hashlib.sha256(bytes.fromhex(params[0])).hexdigest()[:16]
                count, is_open = await self._lock_slot(params[0])
                if not is_open or count + 1 != int(params[3]):
                    raise ServerError("RT001")
                self.slots[params[0]] = (count + 1, True)
                return ["t"]
            case "seal":
                if (server.timeline or 0) < int(params[2]):
                    raise ServerError("RT003")
                count, _ = await self._lock_slot(params[0], timeout=2)
                self.slots[params[0]] = (count, False)
                return [str(count)]
            case "peek":  # used only by a planted bug
                return [str(server.slots.get(params[0], (0,))[0])]
            case "evict":
                for backend in list(server.backends):
                    if backend.tag and backend.tag in params[0] and not backend.syncing:
                        backend.terminate()
            case "counts":
                return [",".join(str(server.slots.get(slot, (0,))[0]) for slot in params[0][1:-1].split(","))]
            case "tidy":
                for slot in params[0][1:-1].split(","):
                    if server.slots.get(slot, (0, False))[1]:
                        del server.slots[slot]
        return ()


class Trip:
    """One round trip, as a fault may bend it."""

    def __init__(self, link, steps):
        self.link, self.steps = link, list(steps)
        self.request_delay = HOP
        self.at_commit = self.before_reply = lambda: False
        self.reply_arrives = True


class Link:
    answers_all = hears_all = True
    wrote_unseen = False

    def __init__(self, cluster, server, on_trip):
        self.cluster, self.on_trip = cluster, on_trip
        self.backend = Backend(cluster, server, self)
        self.heard_at = 0.0
        self.is_lost = self.is_reset = self.closed = self.half_open = False
        self._status, self._tag, self._reply = Status.IDLE, "", None
        self._signal = cluster.clock.signal()

    async def exchange(self, steps):
        trip = Trip(self, steps)
        if self.on_trip:
            self.on_trip(trip)
        self._reply, self._status = None, Status.BUSY
        if trip.request_delay != math.inf and (self.half_open or not self.is_lost):
            self.cluster.clock.spawn(self._serve(trip))
        while not (self._reply or self.is_lost or self.is_reset):
            await self._signal.wait(math.inf)
        self.is_lost |= not self._reply
        return self._reply or Reply([], lost())

    async def _serve(self, trip):
        clock, backend = self.cluster.clock, self.backend
        backend.busy = True
        await clock.sleep(trip.request_delay)
        reply = await backend.run(trip.steps, trip.at_commit)
        trip.before_reply()
        if reply and trip.reply_arrives and not self.is_lost:
            self._reply, self._status, self._tag = reply, backend.status, backend.tag
            self._signal.set()
        elif self.closed and not self.half_open:
            backend.terminate()

    def reset_by_peer(self):
        self.is_reset = True
        self._signal.set()

    def cut(self):
        self.is_lost = True
        self._signal.set()

    def close(self, cancel=False):
        self.cut()
        self.closed = True
        if not self.backend.busy and not self.half_open:
            self.backend.terminate()

    def row(self, result):
        return result

    def status(self):
        return Status.LOST if self.is_lost else self._status

    def application_name(self):
        return self._tag

    def holds(self, tag):
        return self._tag.endswith(tag)

    def identify(self, backend):
        return True

    def lost_error(self):
        return lost()

    def is_closed(self):
        return self.closed

    def has_input(self):
        return self.is_reset or self.is_lost

    def is_starved(self):
        return self._status is Status.BUSY
