"""Transactions that the program begins and ends itself. They have no mark, so a lost reply is unknown."""

from collections.abc import Callable
from functools import partial

from ridethrough.engine.client import Lease
from ridethrough.engine.guests.ports import Work
from ridethrough.engine.guests.transaction import link_of
from ridethrough.engine.guests.unit import note_saved
from ridethrough.engine.ports import Status
from ridethrough.engine.settle import unknown


async def execute(lease: Lease, work: Work) -> bool:
    """Returns whether the connection is back in autocommit, with nothing open."""
    link, text = link_of(lease.require_line()), work.text
    commits_at_once = link.status() is Status.IDLE or (link.bars_ledger and link.mode() is None)
    await _watch(
        lease, work.run, text.controls_transaction or text.commits or (text.writes and commits_at_once)
    )
    return link.mode() is None and link.status() is Status.IDLE


async def commit(lease: Lease, driver_commit: Callable[[], None]) -> None:
    await _watch(lease, driver_commit, may_commit=True)


async def _watch(lease: Lease, operation: Callable[[], None], may_commit: bool) -> None:
    line = lease.require_line()
    if may_commit := may_commit and not line.is_lost:
        note_saved()
    try:
        await line.watch(partial(link_of(line).call, operation))
    except Exception as error:
        if may_commit and line.is_lost:
            raise unknown(
                lease.client, None, "the program's own statement committed, with no mark"
            ) from error
        raise
