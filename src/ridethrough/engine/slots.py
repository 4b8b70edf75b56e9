"""Slots: counters in the ledger that this process owns, one for each transaction in flight."""

import hashlib
import os
import threading
from collections import deque
from dataclasses import dataclass

from ridethrough.dialects.base import Server

_COMMITS_PER_SLOT = 500
"""A new row now and then keeps a row's dead versions few under a long snapshot."""
_LONGEST_IDLE = 3600.0
"""Well below the day after which the ledger may be purged."""
_KEEP_RETIRED = 600.0
"""A failover can lose a retired slot's commits too, and they are counted only while its row is kept."""


@dataclass(frozen=True)
class Book:
    """The ledger as one server holds it."""

    server: Server
    checked_at: float
    identity: str | None = None
    """None where there is no ledger; `problem` then says why."""
    problem: str = ""
    clock_offset_ms: float = 0.0


class Slot:
    def __init__(self, book: Book, now: float) -> None:
        born = max(0, int(now * 1000 + book.clock_offset_ms))
        secret = born.to_bytes(6) + os.urandom(10)
        self.id = secret.hex()
        self.tag = "rt:" + hashlib.sha256(secret).hexdigest()[:16]
        self.book = book
        self.acked = 0
        self.used_at = now
        self.reusable = True
        self.in_doubt = False
        """A token names it, so its row must stay."""
        self.confirmed_on = book.server
        self.reported_lost = 0


class Slots:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._free: list[Slot] = []
        self._retired: deque[Slot] = deque()
        self._with_commits: dict[Slot, None] = {}

    def take(self, book: Book, now: float) -> Slot:
        with self._lock:
            while self._free:
                slot = self._free.pop()
                if slot.book is book and now - slot.used_at < _LONGEST_IDLE:
                    return slot
                self._retire(slot)
        return Slot(book, now)

    def acknowledge(self, slot: Slot, server: Server, now: float) -> None:
        slot.acked += 1
        slot.used_at, slot.confirmed_on = now, server
        self._with_commits[slot] = None

    def give_back(self, slot: Slot) -> None:
        if slot.reusable and slot.acked < _COMMITS_PER_SLOT:
            self._free.append(slot)
        else:
            self._retire(slot)

    def unconfirmed(self, book: Book) -> list[Slot]:
        """Slots with commits that have not been seen on this server."""
        return [
            slot
            for slot in list(self._with_commits)
            if slot.confirmed_on != book.server and slot.book.identity == book.identity
        ]

    def has_expired(self, now: float) -> bool:
        with self._lock:
            return bool(self._retired) and now - self._retired[0].used_at > _KEEP_RETIRED

    def pop_expired(self, now: float, everything: bool = False) -> list[str]:
        """Forget old slots, and return those whose rows can go."""
        expired = []
        with self._lock:
            while everything and self._free:
                self._retire(self._free.pop())
            while self._retired and (everything or self.has_expired(now)):
                expired.append(slot := self._retired.popleft())
                self._with_commits.pop(slot, None)
        return [slot.id for slot in expired if not slot.in_doubt]

    def forget_commits(self) -> int:
        """Returns how many there were."""
        with self._lock:
            slots, self._with_commits = self._with_commits, {}
        return sum(slot.acked - slot.reported_lost for slot in list(slots))

    def _retire(self, slot: Slot) -> None:
        if slot.acked:
            self._retired.append(slot)
