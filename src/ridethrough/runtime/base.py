"""What a driver needs from a runtime."""

from typing import Protocol

from ridethrough.engine.ports import Runtime

READ, WRITE = 1, 2
CHECK_EVERY = 0.02
"""How often a wait that nothing can cut asks whether it should give up."""


class SocketRuntime(Runtime, Protocol):
    is_async: bool

    async def ready(self, fd: int, events: int, seconds: float | None = None) -> int:
        """Wait for READ, WRITE or either. Returns what is ready, or 0 if time ran out."""
