"""The soak: threads and tasks write through a long run of faults, and every verdict is checked."""

import asyncio
import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from ridethrough.drill.databases.base import Adapter, Cluster
from ridethrough.drill.status import Show, Status
from ridethrough.errors import CommitUnknown
from ridethrough.lab import Fault
from ridethrough.native.asyncio import AsyncDatabase
from ridethrough.native.blocking import Database
from ridethrough.policy import NO_RETRY, RetryPolicy

_CALLERS = 4
"""Threads, and as many tasks."""
_INSERT = "INSERT INTO soak VALUES (%s)"
_COMMITTED, _FAILED = 1, 2
_FLAT_MB = 20


@dataclass(frozen=True)
class SoakReport:
    transactions: int
    faults: int
    failovers: int
    committed: int
    failed: int
    """Every fifth call runs under NO_RETRY, so that there are failures to check."""
    settled: int
    unknown: int
    """Resolved afterwards by their tokens."""
    duplicates: int
    false_committed: int
    false_failed: int
    memory_mb: list[float]
    """At each tenth of the run."""
    seconds: float

    @property
    def passed(self) -> bool:
        is_flat = self.memory_mb[-1] - self.memory_mb[len(self.memory_mb) // 3] < _FLAT_MB
        is_whole = self.committed + self.failed == self.transactions
        return is_flat and is_whole and not (self.duplicates or self.false_committed or self.false_failed)


class _Load:
    def __init__(self, url: str, transactions: int) -> None:
        self.verdicts = bytearray(transactions)
        self.tokens: dict[int, str] = {}
        self.started = self.settled = 0
        self.allowed = 0
        """How far the callers may go, so that they cannot outrun the faults."""
        self._numbers = itertools.count()
        self._url = url
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._threaded, self._async)]
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        self.allowed = len(self.verdicts)
        for thread in self._threads:
            thread.join()

    def _turns(self) -> Iterator[tuple[int, RetryPolicy | None] | None]:
        """The next transaction's number and policy, or None while it must wait."""
        while (number := next(self._numbers)) < len(self.verdicts):
            while number >= self.allowed:
                yield None
            self.started = max(self.started, number + 1)
            yield number, None if number % 5 else NO_RETRY

    @contextlib.contextmanager
    def _record(self, number: int) -> Iterator[None]:
        try:
            yield
            self.verdicts[number] = _COMMITTED
        except CommitUnknown as unknown:
            self.tokens[number] = str(unknown.token)
        except Exception:
            self.verdicts[number] = _FAILED

    def _threaded(self) -> None:
        def work() -> None:
            for turn in self._turns():
                if turn is None:
                    time.sleep(0.001)
                    continue
                with self._record(turn[0]):
                    db.execute(_INSERT, turn[:1], policy=turn[1])

        with Database(self._url) as db:
            threads = [threading.Thread(target=work, daemon=True) for _ in range(_CALLERS)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            self.settled += db.stats()["commits_resolved"]

    def _async(self) -> None:
        async def work(db: AsyncDatabase) -> None:
            for turn in self._turns():
                if turn is None:
                    await asyncio.sleep(0.001)
                    continue
                with self._record(turn[0]):
                    await db.execute(_INSERT, turn[:1], policy=turn[1])

        async def main() -> None:
            async with AsyncDatabase(self._url) as db:
                await asyncio.gather(*(work(db) for _ in range(_CALLERS)))
                self.settled += db.stats()["commits_resolved"]

        asyncio.run(main())


class _Faults:
    def __init__(self, adapter: Adapter, cluster: Cluster, seed: int) -> None:
        self.relays = {node: cluster.relay(node) for node in cluster.nodes}
        self.failovers = self._kills = 0
        self._armed: list[Fault] = []
        self._adapter = adapter
        self._cluster = cluster
        self._random = random.Random(seed)

    @property
    def fired(self) -> int:
        return self._kills + sum(fault.times_fired for fault in self._armed)

    def inject(self) -> None:
        adapter, relay = self._adapter, self.relays[self._cluster.primary]
        match self._random.randrange(6):
            case 0:
                self._armed.append(relay.drop_reply_to("COMMIT"))
            case 1:
                self._armed.append(relay.drop_request("COMMIT"))
            case 2:  # a late COMMIT that races the seal
                self._armed.append(fault := relay.hold_request("COMMIT", disconnect=True))
                threading.Timer(self._random.uniform(0.01, 0.08), fault.release).start()
            case 3:
                self._armed.append(relay.drop_reply_to("INSERT"))
            case 4:
                self._armed.append(relay.drop_reply_to(adapter.seal))
            case _:
                with contextlib.suppress(adapter.errors):
                    self._kills += adapter.kill_a_connection(self._cluster.primary)

    def fail_over(self) -> None:
        old = self._cluster.primary
        self._cluster.fail_over()
        old.start()  # writable for a while, as a tempting wrong choice
        self._cluster.rejoin(old)
        self.failovers += 1


def run_soak(
    adapter: Adapter, transactions: int, faults: int, failovers: int, seed: int, show: Show
) -> SoakReport:
    show(
        Status(f"Running {transactions:,} transactions through {faults:,} faults and {failovers} failovers.")
    )
    began = time.monotonic()
    memory: list[float] = []
    with adapter.new_cluster(synchronous=True, settings={}) as cluster:
        cluster.primary.query("CREATE TABLE soak (number int NOT NULL)")
        trouble = _Faults(adapter, cluster, seed)
        url = cluster.url_via(*trouble.relays.values())
        load = _Load(url, transactions)
        lead = max(4 * _CALLERS, transactions // max(faults, 1))
        while (done := load.started / transactions) < 1:
            load.allowed = load.started + lead
            if trouble.failovers < int(done * (failovers + 1)):
                load.allowed += min(10 * lead, transactions // (2 * failovers + 2))  # busy when it is killed
                trouble.fail_over()
            elif trouble.fired < min(faults, done * faults * 1.05):
                trouble.inject()
            time.sleep(0.004)
            if len(memory) <= done * 10:
                memory.append(round(psutil.Process().memory_info().rss / 1e6, 1))
            show(Status(done=done, counters=[f"{trouble.fired} faults, {trouble.failovers} failovers"]))
        load.finish()
        memory.append(round(psutil.Process().memory_info().rss / 1e6, 1))

        with Database(url) as db:
            for number, token in load.tokens.items():
                load.verdicts[number] = _COMMITTED if db.resolve(token) else _FAILED
        rows = Counter(number for (number,) in cluster.primary.query("SELECT number FROM soak"))
    verdicts = Counter((verdict, number in rows) for number, verdict in enumerate(load.verdicts))
    return SoakReport(
        transactions=transactions,
        faults=trouble.fired,
        failovers=trouble.failovers,
        committed=load.verdicts.count(_COMMITTED),
        failed=load.verdicts.count(_FAILED),
        settled=load.settled,
        unknown=len(load.tokens),
        duplicates=rows.total() - len(rows),
        false_committed=verdicts[_COMMITTED, False],
        false_failed=verdicts[_FAILED, True],
        memory_mb=memory,
        seconds=round(time.monotonic() - began, 1),
    )
