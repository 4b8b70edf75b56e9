"""What all of a process's database objects share, and what a forked child must not."""

import os
import threading
import weakref
from collections.abc import Hashable
from typing import Protocol

from ridethrough.dialects.base import Dialect
from ridethrough.engine.gate import Gate
from ridethrough.engine.ports import Dial, Endpoint, Wanted
from ridethrough.runtime.threads import THREADS


class Forkable(Protocol):
    def start_afresh(self) -> None: ...


_lock = threading.Lock()
_gates: weakref.WeakValueDictionary[Hashable, Gate] = weakref.WeakValueDictionary()
_timelines: dict[frozenset[Endpoint], dict[str, int]] = {}
"""By hosts, not by cluster: a copy restored elsewhere has its original's identity and other timelines."""
_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()


def shared_gate(login: Hashable, hosts: list[Endpoint], wanted: Wanted, dialect: Dialect, dial: Dial) -> Gate:
    """The gate for these hosts. Its background work runs on threads, even for asyncio callers."""
    key = (login, tuple(hosts), wanted)
    with _lock:
        if (gate := _gates.get(key)) is None:
            gate = _gates[key] = Gate(hosts, wanted, dialect, dial, THREADS, timelines_of(hosts))
            reset_after_fork(gate)
        return gate


def timelines_of(hosts: list[Endpoint]) -> dict[str, int]:
    return _timelines.setdefault(frozenset(hosts), {})


def reset_after_fork(forkable: Forkable) -> None:
    _forkables.add(forkable)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for forkable in list(_forkables):
        forkable.start_afresh()


os.register_at_fork(after_in_child=_after_fork)
