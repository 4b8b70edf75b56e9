"""What the names in statements stand for, where the server cannot say afterwards what a statement did."""

import math
from collections.abc import Callable

from ridethrough.dialects.base import Ask, Dialect, Effect

_SHELF_LIFE = 60.0
_MOST_REMEMBERED = 20_000


class Catalogue:
    def __init__(self, dialect: Dialect, now: Callable[[], float]) -> None:
        self._dialect = dialect
        self._now = now
        self.forget()

    def forget(self) -> None:
        self._of_name: dict[str, Effect] = {}
        self._of_names: dict[frozenset[str], Effect] = {}
        self._stale_at = -math.inf

    def known_effect_of(self, names: frozenset[str]) -> Effect:
        """For names that have just been looked up."""
        return self._of_names.get(names, Effect.NONE)

    async def effect_of(self, names: frozenset[str], ask: Ask) -> Effect:
        now = self._now()
        if now > self._stale_at or len(self._of_name) + len(self._of_names) > _MOST_REMEMBERED:
            self.forget()
            self._stale_at = now + _SHELF_LIFE
        of_name, of_names = self._of_name, self._of_names  # another thread may replace them meanwhile
        if (effect := of_names.get(names)) is None:
            if new := frozenset(name for name in names if name not in of_name):
                found = await self._dialect.effects(ask, new)
                of_name |= {name: found.get(name, Effect.NONE) for name in new}
            effect = Effect.NONE
            for name in names:
                effect |= of_name[name]
            of_names[names] = effect
        return effect
