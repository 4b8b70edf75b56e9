"""What happens between two attempts, whether ridethrough or a framework runs the transaction."""

import logging
from collections.abc import Awaitable, Callable

from ridethrough.dialects.base import Fault
from ridethrough.engine.client import Client
from ridethrough.errors import Error
from ridethrough.policy import Budget, involves_doubt

log = logging.getLogger("ridethrough")


def transient_cause(
    client: Client, budget: Budget, raised: Exception, doom: Exception | None
) -> Exception | None:
    """The error that calls for a rerun: the one that left the body, or else the one that it caught."""
    if not client.dialect.RETRIES or involves_doubt(raised) or isinstance(doom, Error):
        return None
    return next((error for error in (raised, doom) if error and budget.policy.classify(error)), None)


async def prepare_rerun(
    client: Client,
    budget: Budget,
    cause: Exception,
    is_ours: bool,
    reset: Callable[[], None] | None,
    waits_at_gate: Callable[[], Awaitable[bool]],
) -> None:
    """Count the failure, put the arguments back and back off, or raise if there is to be no rerun.

    A failure that `is_ours` is of our own making. Waiting at the gate takes the place of the backoff.
    """
    failed_at = client.now()
    is_ours = is_ours or client.dialect.fault(cause) is Fault.STALE_PLAN
    delay = None if is_ours and budget.forgive() else budget.spend(cause, failed_at)
    if reset:
        reset()
    if delay is None:
        log.debug("Running again at once, after %s.", type(cause).__name__)
        return
    if await waits_at_gate():
        delay = 0.0
    client.reporter.emit(budget.retry(cause, delay, failed_at))
    await client.sleep(failed_at + delay - client.now())
