"""Which statements one connection has prepared."""

import os
from collections.abc import Hashable

_MOST_PREPARED = 200
_MOST_COUNTED = 2000
_PAUSE = 1000


class Prepared:
    def __init__(self, threshold: int | None) -> None:
        self.threshold = threshold
        """How often a statement runs before it is prepared. None: never."""
        self.names: dict[Hashable, bytes] = {}
        self.needs_clearing = False
        self._uses: dict[Hashable, int] = {}
        self._paused_for = 0

    def new_name(self, key: Hashable) -> bytes | None:
        """A name to prepare this unprepared statement under, if it is time to."""
        if self.threshold is None or self.needs_clearing:
            return None
        if self._paused_for:
            self._paused_for -= 1
            return None
        if len(self._uses) > _MOST_COUNTED:
            self._uses.clear()
        self._uses[key] = uses = self._uses.get(key, 0) + 1
        if uses <= self.threshold:
            return None
        if len(self.names) >= _MOST_PREPARED:
            self.clear()
            return None
        return b"rt_" + os.urandom(8).hex().encode()

    def clear(self) -> None:
        self.needs_clearing = self.needs_clearing or bool(self.names)
        self.names.clear()
        self._uses.clear()

    def distrust(self) -> None:
        """The server refused one. Pause, so that the rerun cannot fail the same way."""
        self.clear()
        self._paused_for = _PAUSE
