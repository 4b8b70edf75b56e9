"""Usage errors quote what was typed, and an address in the wrong place would show its password."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

_SENSITIVE = re.compile(r"://|@|(password|passwd|pwd)\s*=", re.IGNORECASE)
_LOGIN = re.compile(r"\S*:\S*@\S*")
"""Finds an address that was changed on the way, as into a path."""
_HIDDEN = "<address>"


class DiscreetGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[__name__] = list(args)
        with _hiding(ctx.meta[__name__]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _hiding(ctx.meta[__name__]):
            return super().invoke(ctx)


@contextmanager
def _hiding(arguments: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(message := vars(error).get("message"), str):
            values = (re.sub(r"^--[\w-]+=", "", each) for each in arguments)
            for value in sorted(filter(_SENSITIVE.search, values), key=len, reverse=True):
                message = message.replace(repr(value)[1:-1], _HIDDEN).replace(value, _HIDDEN)
            vars(error)["message"] = _LOGIN.sub(_HIDDEN, message)
        raise
