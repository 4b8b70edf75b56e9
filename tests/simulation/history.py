"""One history: a workload, faults at chosen round trips, and a check of the promise.

Replay a failure with: python -m simulation.history "<the plan that it printed>"  (from the tests folder)
"""

import ast
import logging
import math
import random
import sys

from ridethrough import CommitsLost, CommitUnknown, DeadlineExceeded, RetryExhausted, RetryPolicy
from ridethrough.deadlines import Deadline, innermost
from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Command, Text
from ridethrough.engine.call import Call
from ridethrough.engine.client import Client, Lease
from ridethrough.engine.commit import execute_alone
from ridethrough.engine.gate import Gate
from ridethrough.engine.options import Options
from ridethrough.engine.ports import Endpoint, Wanted
from ridethrough.engine.settle import resolve
from ridethrough.policy import Budget
from simulation import model
from simulation.clock import Cancelled, Clock

FAILOVERS = ["failover before", "failover unreplicated", "failover after", "old primary returns", "freeze"]
FAILOVERS += ["cancelled wait"]
FAULTS = ["drop request", "drop reply", "late request", "very late request", "silent request", "silent reply"]
FAULTS += ["kill backend", "deadlock", "crash restart", "long outage", "cancel", *FAILOVERS]

_QUERY, _WRITE = Text(is_query=True), Text(writes=True)


class History:
    def __init__(self, seed, faults, callers=1):
        """`faults` maps the number of a caller's round trip to what happens on it."""
        random.seed(seed)  # the engine's jitter
        self.plan = (seed, faults, callers)
        self.rng = random.Random(seed)
        self.clock = Clock()
        size = 1 + max(1, sum(fault in FAILOVERS for fault in faults.values()))
        self.cluster = model.Cluster(self.clock, size, self.rng)
        self.trips, self.fired, self.links, self.events, self.outcomes = 0, [], [], [], {}
        self.caller_tasks, self.finished = [], False
        hosts = [Endpoint("model", port, "model") for port in range(size)]
        gate = Gate(hosts, Wanted.PRIMARY, postgresql, self._dialler(None), self.clock, {})
        dial = self._dialler(self._on_trip)
        self.client = Client(gate, postgresql, dial, self.clock, pool_size=2, on_event=self.events.append)

    def check(self):
        self.clock.spawn(self._main())
        try:
            self.clock.run(until=self.clock.time + 300)
            assert self.finished, "a call never ended"
            self._check_outcomes()
            assert all(link.closed for link in self.links), "a connection leaked"
            assert not any(isinstance(event, CommitsLost) for event in self.events), "a loss was reported"
        except Exception as error:
            raise AssertionError(f"{error!r} in the plan {self.plan!r}") from error
        finally:
            for task in self.clock.tasks:
                task.close()
        return self

    def _check_outcomes(self):
        rows = self.cluster.primary.rows
        for name, (verdict, ids) in self.outcomes.items():
            stored = sorted(number for number, owner in rows.items() if owner == name)
            assert stored == (sorted(ids) if verdict else []), (
                f"{name} was told {verdict} {ids}, and has {stored}"
            )

    async def _main(self):
        self.caller_tasks = [self.clock.spawn(self._caller(number)) for number in range(self.plan[2])]
        while not all(task.done for task in self.caller_tasks):
            await self.clock.sleep(0.02)
        trips, self.trips = self.trips, -math.inf  # no more faults
        for name, (verdict, ids) in self.outcomes.items():
            if isinstance(verdict, str):
                self.outcomes[name] = (await resolve(self.client, verdict, 60), ids)
        await self.client.close()
        self.trips, self.finished = trips, True

    async def _caller(self, number):
        kinds = ["lone write", "two writes", "query that writes", "read"]
        for kind in kinds if self.plan[2] == 1 else self.rng.sample(kinds, 2):
            name, ids = f"{number} {kind}", []
            policy = RetryPolicy(self.rng.choice([0, 5, 5]), 0.01, 0.02, timeout=self.rng.choice([1, 5]))
            limited = self.rng.random() < 0.2
            deadline = self.clock.time + self.rng.uniform(0, 0.1) if limited else math.inf
            innermost.set(Deadline(deadline))
            try:
                call = Call(Lease(self.client), Budget(policy, self.clock.time), Options())
                returned, _ = await call.run(lambda tx: _body(tx, kind, name, ids))  # noqa: B023
                self.outcomes[name] = (True, returned)
            except (CommitUnknown, Cancelled) as error:
                self.outcomes[name] = (getattr(error, "token", False), ids)
            except (RetryExhausted, DeadlineExceeded):
                assert self.fired or limited, "a call failed with no fault"
                self.outcomes[name] = (False, ids)
            assert self.clock.time <= deadline + 0.03, "a deadline was overrun"

    def _dialler(self, on_trip):
        async def dial(endpoint, give_up):
            server, ends = self.cluster.servers[endpoint.port], self.clock.time + 5
            await self.clock.sleep(self.rng.uniform(1, 4) * model.HOP)
            while server.up and server.frozen and not give_up() and self.clock.time < ends:
                await self.clock.sleep(0.02)
            if not server.up or server.frozen:
                raise model.lost()
            self.links.append(link := model.Link(self.cluster, server, on_trip))
            return link

        return dial

    def _on_trip(self, trip):
        self.trips += 1
        if fault := self.plan[1].get(self.trips):
            self.fired.append(fault)
            self._inject(fault, trip)

    def _inject(self, fault, trip):
        link, cluster, after = trip.link, self.cluster, self.clock.after
        server = link.backend.server

        def strike(then, seconds=0.03, how=server.crash):
            if server is cluster.primary and server.up and not server.frozen:
                how()
                after(seconds, then)

        def restart():
            cluster.restart(server)

        def promote_and_revive():
            cluster.promote()
            restart()

        def promote_and_thaw():
            cluster.promote()
            after(0.1, lambda: setattr(server, "frozen", False))

        def cancel_wait():
            strike(cluster.promote, how=lambda: after(model.HOP / 2, server.crash))
            return True

        match fault:
            case "drop request" | "silent request":
                trip.request_delay = math.inf
                link.half_open = fault == "silent request"
                if not link.half_open:
                    link.reset_by_peer()
            case "late request" | "very late request":
                trip.request_delay = self.rng.uniform(0.002, 0.03) if fault == "late request" else 0.5
                link.half_open = True
                link.cut()
            case "drop reply":
                trip.before_reply = link.cut
            case "silent reply":
                trip.reply_arrives, link.half_open = False, True
            case "kill backend":
                link.backend.terminate()
            case "deadlock" if trip.steps[-1].name == "statement":
                trip.steps[-1] = Command("deadlock", b"")
            case "cancel":
                self.clock.running.cancel()
            case "crash restart":
                trip.at_commit = trip.before_reply = lambda: strike(restart)
            case "long outage":
                trip.before_reply = lambda: (strike(restart, 1.1), link.cut())
            case "failover before":
                strike(cluster.promote)
            case "failover unreplicated":
                trip.at_commit = trip.before_reply = lambda: strike(cluster.promote)
            case "failover after":
                trip.before_reply = lambda: (strike(cluster.promote), link.cut())
            case "old primary returns":
                trip.at_commit = trip.before_reply = lambda: strike(promote_and_revive)
            case "freeze":
                freeze = lambda: setattr(server, "frozen", True)  # noqa: E731
                trip.at_commit = trip.before_reply = lambda: strike(promote_and_thaw, 0.3, freeze)
            case "cancelled wait":
                trip.at_commit = cancel_wait


async def _body(transaction, kind, name, ids):
    ids.clear()
    write = model.Statement(b"INSERT", _WRITE, name)
    if kind == "two writes":
        ids.extend(await transaction.execute(write))
        ids.extend(await transaction.execute(write))
    elif kind == "read":
        await transaction.execute(model.Statement(b"SELECT", _QUERY, None))
    else:
        statement = write if kind == "lone write" else model.Statement(b"SELECT f()", _QUERY, name)
        ids.append(await execute_alone(transaction, statement, lambda number: number))
    return list(ids)


if __name__ == "__main__":
    logging.basicConfig(level=logging.DEBUG)
    print(History(*ast.literal_eval(sys.argv[1])).check().outcomes)
