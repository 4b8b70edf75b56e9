"""Finding out whether a commit happened."""

import logging
import re

from ridethrough.deadlines import current_deadline
from ridethrough.dialects.base import Fault, Receipt, Server
from ridethrough.engine.client import Client, Lease
from ridethrough.engine.pool import NoLine
from ridethrough.errors import CommitUnknown, InvalidValue
from ridethrough.transient import classify

log = logging.getLogger("ridethrough")

COMMITTED_TOKEN = "rt1.committed"
"""For a call that was interrupted after its commit had been confirmed."""

_TOKEN = re.compile(r"rt1\.([0-9a-f]{32})\.(\d{1,18})\.(\d{1,10})\.([\w/-]{1,80})", re.ASCII)
_PAUSE, _LONGEST_PAUSE = 0.02, 0.25


def token_of(receipt: Receipt) -> str:
    return f"rt1.{receipt.slot}.{receipt.count}.{receipt.timeline}.{receipt.ledger}"


def receipt_of(token: object) -> Receipt:
    if token is None:
        raise InvalidValue(
            "There is no token: that commit was not recorded in the ledger. Check your tables."
        )
    if not (found := isinstance(token, str) and _TOKEN.fullmatch(token.strip())):
        raise InvalidValue("That is not a token. Pass the whole text of CommitUnknown.token.")
    return Receipt(found[1], int(found[2]), int(found[3]), found[4])


def note_interruption(interruption: BaseException, commit: Receipt | str | None) -> None:
    """Put the token on a cancellation or Ctrl-C, and in the log, since asyncio.timeout replaces the error."""
    token = token_of(commit) if isinstance(commit, Receipt) else commit
    advice = f"db.resolve({token!r}) says whether it committed." if token else "It may have committed."
    message = f"A transaction was interrupted after its COMMIT was sent. {advice}"
    vars(interruption)["token"] = token
    interruption.add_note(message)
    log.warning("%s", message)


def disown_token(error: BaseException) -> None:
    """For an error that leaves a body: any token on it is an inner call's, not this transaction's."""
    if isinstance(error, CommitUnknown) or (
        not isinstance(error, Exception) and vars(error).pop("token", None)
    ):
        error.add_note(
            "That is about an independent call inside a transaction, which itself was rolled back."
        )


async def resolve(client: Client, token: str, timeout: float) -> bool:
    if isinstance(token, str) and token.strip() == COMMITTED_TOKEN:
        return True
    return (await settle(client, receipt_of(token), timeout))[0]


async def settle(client: Client, receipt: Receipt, timeout: float) -> tuple[bool, Server]:
    """Whether the commit happened, and the server that says so. Raises nothing but CommitUnknown."""
    lease = Lease(client)
    client.pool.settling[lease] = None
    try:
        count, server = await _seal(lease, receipt, timeout)
    except Exception as error:
        why = "the deadline has passed" if client.now() >= current_deadline() else str(error)
        raise unknown(client, receipt, why) from (error.__cause__ if isinstance(error, NoLine) else error)
    except BaseException as interruption:
        note_interruption(interruption, receipt)
        raise
    finally:
        lease.release()
        client.pool.settling.pop(lease, None)
    if count is None or count > receipt.count:
        raise unknown(
            client,
            receipt,
            "this ledger has no record: it is another database's, or was purged or installed anew",
        )
    return count == receipt.count, server


async def _seal(lease: Lease, receipt: Receipt, timeout: float) -> tuple[int | None, Server]:
    client = lease.client
    until = min(client.now() + timeout, current_deadline())
    pause_after_loss = 0.0
    while True:
        line, _ = await lease.acquire(until, timeout, settling=True)
        reply = await line.exchange(client.ledger.dialect.seal(receipt), committing=True)
        error = reply.error
        if error is None and not reply.unreplicated and not client.gate.topology.is_former(line.server):
            count = line.link.row(reply.results[-2])[0]
            return None if count is None else int(count), line.server

        fault = client.dialect.fault(error) if error else None
        if fault is Fault.NO_LEDGER:
            return None, line.server
        if error and (line.is_lost or fault in (Fault.STALE_SERVER, Fault.READ_ONLY)):
            lease.drop(error)
        elif error and not classify(error) and client.dialect.confirms_rollback(error):
            raise error
        elif error is None or (await line.exchange([client.dialect.ROLLBACK])).error:
            lease.discard()
        if client.now() >= until or client.pool.is_past_closing():
            raise NoLine(
                f"the ledger gave no answer in time. Is a synchronous standby missing? {error or ''}"
            ) from error
        if not line.is_lost or fault:
            await client.sleep(_PAUSE)
        else:  # at once the first time; then ever slower, or each caller in doubt would log in without rest
            await client.sleep(min(pause_after_loss, until - client.now() - _PAUSE))
            pause_after_loss = min(2 * pause_after_loss + _PAUSE, _LONGEST_PAUSE)


def unknown(client: Client, receipt: Receipt | None, why: str) -> CommitUnknown:
    client.reporter.counts["commits_unknown"] += 1
    token = token_of(receipt) if receipt else None
    advice = f"db.resolve({token!r}) has answered" if token else "you have checked"
    return CommitUnknown(
        f"The write may have committed, so do not run it again until {advice}. "
        f"It could not be settled now: {' '.join(why.split())}",
        token,
    )
