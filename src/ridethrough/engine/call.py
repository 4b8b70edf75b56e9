"""The retry loop around a transaction."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from ridethrough.dialects.base import Fault
from ridethrough.engine.client import Lease
from ridethrough.engine.commit import commit as commit_transaction
from ridethrough.engine.line import Line
from ridethrough.engine.options import Options
from ridethrough.engine.settle import COMMITTED_TOKEN, note_interruption
from ridethrough.engine.slots import Book
from ridethrough.engine.transaction import Hook, Phase, Transaction
from ridethrough.errors import CommitUnknown, Error
from ridethrough.policy import Budget, involves_doubt

T = TypeVar("T")

log = logging.getLogger("ridethrough")

FREE_RERUNS = 3
"""Failures of our own making do not count against the policy, up to this many in one call."""


class Call:
    def __init__(
        self, lease: Lease, budget: Budget, options: Options, kind: type[Transaction] = Transaction
    ) -> None:
        self.lease = lease
        self._client = lease.client
        self._options = options
        self._budget = budget
        self._kind = kind
        self._forks = self._client.forks
        self._free_reruns = FREE_RERUNS
        self._wrote = self._maybe_committed = False

    def run(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        before_rerun: Callable[[], None] | None = None,
        commit: bool = True,
    ) -> Coroutine[Any, Any, tuple[T, Transaction]]:
        """Run the body until it commits. With `commit=False`, the caller ends transaction and lease."""
        name = "TRANSACTION" if commit else "BEGIN"
        return self._client.reporter.measure(name, self._run(body, before_rerun, commit))

    async def _run(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        before_rerun: Callable[[], None] | None,
        commit: bool,
    ) -> tuple[T, Transaction]:
        lease, budget = self.lease, self._budget
        try:
            line, book = await lease.ready(budget)
            attempt = 0
            while True:
                attempt += 1
                transaction = self._kind(lease, line, book, budget.policy, self._options, attempt)
                try:
                    result = await body(transaction)
                    if commit:
                        await commit_transaction(transaction)
                        lease.release()
                except Exception as error:
                    line, book = await self._recover(transaction, error, before_rerun)
                except BaseException as interruption:
                    if transaction.phase is Phase.COMMITTED and transaction.wrote:
                        note_interruption(interruption, COMMITTED_TOKEN)
                    transaction.abandon()
                    raise
                else:
                    if self._wrote and commit and not transaction.wrote and not transaction.lent:
                        _warn_of_empty_rerun()
                    return result, transaction
        except BaseException as error:
            lease.release()
            self._client.reporter.count_failure(error)
            if self._maybe_committed and isinstance(error, Exception):
                message = "An attempt may have committed, and the idempotent call could not be repeated."
                raise CommitUnknown(message) from error
            raise

    async def _recover(
        self, transaction: Transaction, raised: Exception, before_rerun: Callable[[], None] | None
    ) -> tuple[Line, Book]:
        """Make ready for another attempt, or raise what ends the call."""
        client, budget, failed = self._client, self._budget, transaction.line
        self._wrote |= transaction.wrote
        self._maybe_committed |= transaction.maybe_committed
        was_dead = failed.is_lost and failed.idle_since is not None
        await transaction.roll_back()
        client.refuse_in_child(self._forks, raised)
        raised = transaction.explain(raised)
        error = self._transient_cause(transaction, raised)
        if error is None or (self.lease.pinned and self.lease.line is None):
            raise raised

        failed_at = client.now()
        ours = was_dead or transaction.reruns_free or client.dialect.fault(error) is Fault.STALE_PLAN
        if ours and self._free_reruns:
            self._free_reruns -= 1
            log.debug("Running again at once, after %s.", type(error).__name__)
            if before_rerun:
                before_rerun()
            return await self.lease.ready(budget)

        delay = budget.spend(error, failed_at)
        if before_rerun:
            before_rerun()
        if self.lease.line is None:
            outages = client.reporter.counts["primaries_lost"]
            line, _ = await self.lease.ready(budget)
            # Waiting at the gate was the backoff.
            if line.server != failed.server or client.reporter.counts["primaries_lost"] != outages:
                delay = 0.0
        client.reporter.emit(budget.retry(error, delay, failed_at))
        await client.sleep(failed_at + delay - client.now())
        return await self.lease.ready(budget)

    def _transient_cause(self, transaction: Transaction, raised: Exception) -> Exception | None:
        if transaction.escaped or transaction.phase is Phase.COMMITTED or involves_doubt(raised):
            return None
        doom, policy = transaction.doom, self._budget.policy
        if isinstance(doom, Error) or not self._client.dialect.RETRIES:
            return None
        return next((error for error in (doom, raised) if error and policy.classify(error)), None)


async def run_hooks(hooks: Iterable[Hook], await_results: bool) -> None:
    """The commit stands, whatever these do."""
    for hook in hooks:
        try:
            result = hook()
            if await_results and inspect.isawaitable(result):
                await result
        except Exception:
            log.exception("An on_commit callback raised. The transaction is committed.")
        except BaseException as interruption:
            note_interruption(interruption, COMMITTED_TOKEN)
            raise


def _warn_of_empty_rerun() -> None:
    log.warning(
        "A transaction's rerun wrote nothing, though an earlier attempt had. If the body keeps its "
        "position or a 'done' flag in an outer object, that was not rolled back and its work was skipped."
    )
