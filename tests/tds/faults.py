"""Faults that wait for a statement, and count how often they fired."""

import re
import threading
from dataclasses import dataclass, field

from ridethrough.lab import wait_until


@dataclass
class Fault:
    pattern: re.Pattern
    action: str
    times: float
    details: tuple = ()
    times_fired: int = 0
    taken: int = 0
    released: threading.Event = field(default_factory=threading.Event)

    def wait(self, times=1):
        wait_until(lambda: self.times_fired >= times, "the fault to fire")

    def release(self):
        self.times = 0
        self.released.set()


class Faults(list):
    def __init__(self):
        self._lock = threading.Lock()

    def arm(self, statement, action, times, *details):
        """`statement` is the words that one starts with, in any case, or a pattern to search it for."""
        if isinstance(statement, str):
            statement = re.compile("^" + re.escape(statement), re.IGNORECASE)
        self.append(fault := Fault(statement, action, times, details))
        return fault

    def take(self, statements):
        with self._lock:
            for fault in self:
                if fault.taken < fault.times and any(map(fault.pattern.search, statements)):
                    fault.taken += 1
                    return fault
        return None

    def fired(self, fault):
        with self._lock:
            fault.times_fired += 1
