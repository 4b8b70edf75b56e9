"""What the links to a framework's PostgreSQL connections share, whichever driver made them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Command, Row
from ridethrough.drivers.guests import DriverCall
from ridethrough.engine.ports import Endpoint, Reply, Status
from ridethrough.runtime.tether import Tether

if TYPE_CHECKING:
    from ridethrough.drivers.psycopg.address import Address

_PLACEHOLDER = re.compile(r"\$(\d)")


def libpq_params(params: Mapping[str, Any], address: "Address", endpoint: Endpoint) -> dict[str, Any]:
    """The user's connect parameters, aimed at the one host that the gate chose."""
    timeout = 0 if address.connect_timeout == float("inf") else int(address.connect_timeout)
    place = {"host": endpoint.host, "hostaddr": endpoint.address, "port": endpoint.port}
    return {
        **address.keepalives,
        **params,
        **place,
        "connect_timeout": timeout,
        "target_session_attrs": "any",
    }


class GuestLinkBase:
    """Splits an exchange around a `DriverCall`. A subclass sends the commands on either side of it."""

    wrote_unseen = False
    undoes_settings, bars_ledger = True, False
    catalogue: Any = None
    connection: Any
    _tether: Tether

    async def _send_steps(self, steps: Sequence[Any]) -> Reply:
        raise NotImplementedError

    @property
    def hears_all(self) -> bool:
        return self._tether.is_surely_quiet()  # the driver's own waits are out of our sight

    @property
    def begins_by_itself(self) -> bool:
        return not self.connection.autocommit

    def driver_status(self) -> Status:
        raise NotImplementedError

    def status(self) -> Status:
        return Status.LOST if self._tether.is_cut else self.driver_status()

    async def exchange(self, steps: Sequence[Any]) -> Reply:
        for position, step in enumerate(steps):
            if isinstance(step, DriverCall):
                return await self._exchange_around(steps, position)
        return await self._send_steps(steps)

    async def _exchange_around(self, steps: Sequence[Any], position: int) -> Reply:
        before, call, after = [*steps[:position]], steps[position], [*steps[position + 1 :]]
        # Steps outside BEGIN and COMMIT must form one transaction.
        is_lone = bool(after) and not before and self.status() is Status.IDLE
        if is_lone:
            before, after = [postgresql.begin(None, None, False)], [*after, postgresql.COMMIT]
        error = await self._call(before, call)
        if after and error is None:
            error = (await self._send_steps(after)).error
        if is_lone and self.status() in (Status.OPEN, Status.FAILED):
            await self._send_steps([postgresql.ROLLBACK])
        return Reply([None] * (0 if error else len(steps)), error)

    def carried_over(self) -> list[bytes]:
        return []

    async def call(self, operation: Callable[[], object]) -> None:
        operation()

    async def _call(self, before: Sequence[Command], call: DriverCall) -> Exception | None:
        if before and (error := (await self._send_steps(before)).error):
            return error
        return self._attempt(call.run)

    def _attempt(self, operation: Callable[[], object]) -> Exception | None:
        try:
            operation()
        except Exception as error:
            self._after_error(error)
            if self.status() is Status.BUSY:  # something other than the driver ended its wait
                raise
            return error
        return None

    def _after_error(self, error: Exception) -> None:
        """Bring `status()` up to date."""


class ScriptLink(GuestLinkBase):
    """For drivers with no pipeline: commands travel as one string, and only the last one's row comes back."""

    answers_all = False
    heard_at = 0.0

    def row(self, result: Sequence[object]) -> Row:
        return [
            None if value is None else "ft"[value] if isinstance(value, bool) else str(value)
            for value in result
        ]

    def application_name(self) -> str:
        raise NotImplementedError

    def holds(self, tag: str) -> bool:
        return self.application_name().endswith(tag)

    def has_input(self) -> bool:
        return self._tether.has_input()

    def is_starved(self) -> bool:
        return self._tether.is_starved()

    def cut(self) -> None:
        self._tether.cut()

    def forget_prepared(self) -> None:
        """None of our commands is prepared."""


def script(commands: Sequence[Command]) -> str:
    """The commands as one string. Their parameters are ours: ids, counts and hashes."""

    def inline(command: Command) -> str:
        quoted = ["'" + value.decode().replace("'", "''") + "'" for value in command.params]
        sql = command.sql.decode()
        return _PLACEHOLDER.sub(lambda number: quoted[int(number[1]) - 1], sql) if quoted else sql

    return ";\n".join(map(inline, commands))


def split_at_answers(commands: Sequence[Command]) -> list[list[Command]]:
    groups: list[list[Command]] = [[]]
    for command in commands:
        groups[-1].append(command)
        if command.answers:
            groups.append([])
    return [group for group in groups if group]
