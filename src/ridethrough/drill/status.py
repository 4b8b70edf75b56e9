"""What a running scenario tells whoever is watching."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Status(NamedTuple):
    milestone: str = ""
    done: float = 0.0
    """From 0 to 1."""
    counters: Sequence[str] = ()


Show = Callable[[Status], None]
