"""The counters as instruments. They are read when an SDK collects, so a transaction pays nothing for them."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from ridethrough.engine.reporter import OUTCOMES, RETRY_REASONS

Attributes = Mapping[str, str | int]

MOST_DATABASES = 100
"""A program with a database for each tenant gets one series for all beyond these."""


class Counting(Protocol):
    @property
    def counts(self) -> Mapping[str, float]:
        """Always the same mapping, with the same keys, and values that only rise."""


class Pooling(Protocol):
    def pool_use(self) -> Mapping[str, int]: ...


class Series:
    """The sum over a process's database objects that have the same attributes, past and present."""

    def __init__(self, attributes: Attributes) -> None:
        self.attributes = attributes
        self._counting: dict[int, tuple[weakref.ref[Counting], Mapping[str, float]]] = {}
        self._gone: Counter[str] = Counter()
        self._pools: weakref.WeakSet[Pooling] = weakref.WeakSet()

    def add(self, pool: Pooling, *counting: Counting) -> None:
        with _lock:
            for key, (owner, counts) in list(self._counting.items()):
                if owner() is None:
                    self._gone.update(counts)
                    del self._counting[key]
            self._pools.add(pool)
            # By identity, since databases share a gate.
            self._counting |= {id(each.counts): (weakref.ref(each), each.counts) for each in counting}

    def total(self, key: str) -> float:
        with _lock:
            return self._gone[key] + sum(counts.get(key, 0) for _, counts in self._counting.values())

    def pool_use(self, key: str) -> int | None:
        with _lock:
            pools = list(self._pools)
        known = [use[key] for pool in pools if key in (use := pool.pool_use())]
        return sum(known) if known or key != "limit" else None


_lock = threading.RLock()
_series: dict[tuple[str, ...], Series] = {}


def series_for(system: str, public_url: str) -> Series:
    authority, _, database = public_url.partition("://")[2].partition("?")[0].partition("/")
    hosts = unquote(",".join(sorted(authority.rpartition("@")[2].split(","))))  # a URL may shuffle them
    with _lock:
        key = (system, hosts, unquote(database))
        if key not in _series and len(_series) >= MOST_DATABASES:
            key = (system, "_OTHER", "_OTHER")
        return _series.get(key) or _series.setdefault(key, Series(_attributes(*key)))


def _attributes(system: str, hosts: str, database: str) -> Attributes:
    attributes: dict[str, str | int] = {"db.system.name": system, "db.namespace": database}
    host, _, port = hosts.rpartition(":")
    if "," not in hosts and port.isdecimal():
        attributes |= {"server.address": host.strip("[]"), "server.port": int(port)}
    else:
        attributes["server.address"] = hosts
    return {name: value for name, value in attributes.items() if value}


class _Instrument(NamedTuple):
    name: str
    unit: str
    description: str
    keys: Mapping[str, Attributes]
    """What it reads, and the attributes that tell those apart."""


def _plain(key: str) -> dict[str, Attributes]:
    return {key: {}}


_COUNTERS = [
    _Instrument(
        "ridethrough.transactions", "{transaction}", "Committed transactions.", _plain("transactions")
    ),
    _Instrument(
        "ridethrough.retries",
        "{retry}",
        "Attempts that failed and were run again.",
        {f"retries_{reason}": {"ridethrough.retry.reason": reason} for reason in RETRY_REASONS},
    ),
    _Instrument(
        "ridethrough.calls.exhausted", "{call}", "Calls that ran out of policy.", _plain("exhausted")
    ),
    _Instrument(
        "ridethrough.calls.past_deadline", "{call}", "Calls that a deadline ended.", _plain("past_deadline")
    ),
    _Instrument(
        "ridethrough.commits.resolved",
        "{commit}",
        "Commits in doubt that the ledger settled.",
        {
            f"commits_resolved_{outcome}": {"ridethrough.commit.outcome": outcome}
            for outcome in OUTCOMES.values()
        },
    ),
    _Instrument(
        "ridethrough.commits.unknown",
        "{commit}",
        "Commits that could not be settled.",
        _plain("commits_unknown"),
    ),
    _Instrument(
        "ridethrough.commits.lost",
        "{commit}",
        "Acknowledged commits that are missing.",
        _plain("commits_lost"),
    ),
    _Instrument(
        "ridethrough.primary.lost", "{event}", "Times the primary was lost.", _plain("primaries_lost")
    ),
    _Instrument(
        "ridethrough.primary.found", "{event}", "Times one was found again.", _plain("primaries_found")
    ),
    _Instrument(
        "ridethrough.primary.refused",
        "{event}",
        "Former primaries that were refused.",
        _plain("stale_primaries_refused"),
    ),
]
_ABSENCE = _Instrument(
    "ridethrough.primary.absence",
    "s",
    "Time that callers waited with no primary.",
    _plain("ms_without_primary"),
)
_POOL_TIMEOUTS = _Instrument(
    "db.client.connection.timeouts",
    "{timeout}",
    "Waits for a connection that ran out.",
    _plain("connection_timeouts"),
)
_POOL_USE = [
    _Instrument(
        "db.client.connection.count",
        "{connection}",
        "Open connections.",
        {state: {"db.client.connection.state": state} for state in ("idle", "used")},
    ),
    _Instrument("db.client.connection.limit", "{connection}", "The pool's size.", _plain("limit")),
    _Instrument(
        "db.client.connection.pending_requests",
        "{request}",
        "Callers waiting for a connection.",
        _plain("waiting"),
    ),
]

_Read = Callable[[Series, str], float | None]


def _observe(instrument: _Instrument, read: _Read, options: CallbackOptions) -> Iterator[Observation]:
    """Zeros too: a series that first appears at 1 has not increased, and no alert would fire."""
    for series in list(_series.values()):
        shared = dict(series.attributes)
        if instrument.name.startswith("db.client.connection."):
            names = (shared.get(key) for key in ("db.namespace", "server.address", "db.system.name"))
            shared["db.client.connection.pool.name"] = next(filter(None, names))
        for key, attributes in instrument.keys.items():
            if (value := read(series, key)) is not None:
                yield Observation(value, {**shared, **attributes})


def _publish(create: Callable[..., Any], read: _Read, *instruments: _Instrument) -> None:
    for each in instruments:
        create(each.name, [partial(_observe, each, read)], unit=each.unit, description=each.description)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


# Until an SDK is set up, the API keeps these and hands them on to it.
meter = metrics.get_meter("ridethrough")
_publish(meter.create_observable_counter, Series.total, *_COUNTERS, _POOL_TIMEOUTS)
_publish(meter.create_observable_counter, lambda series, key: series.total(key) / 1000, _ABSENCE)
_publish(meter.create_observable_up_down_counter, Series.pool_use, *_POOL_USE)
os.register_at_fork(after_in_child=_new_lock)
