"""The retry loop around a transaction."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from ridethrough.engine.client import Lease
from ridethrough.engine.commit import commit as commit_transaction
from ridethrough.engine.line import Line
from ridethrough.engine.options import Options
from ridethrough.engine.reruns import prepare_rerun, transient_cause
from ridethrough.engine.settle import COMMITTED_TOKEN, note_interruption
from ridethrough.engine.slots import Book
from ridethrough.engine.transaction import Hook, Phase, Transaction
from ridethrough.errors import CommitUnknown
from ridethrough.policy import Budget

T = TypeVar("T")

log = logging.getLogger("ridethrough")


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
        client, lease, budget, failed = self._client, self.lease, self._budget, transaction.line
        self._wrote |= transaction.wrote
        self._maybe_committed |= transaction.maybe_committed
        was_dead = failed.is_lost and failed.idle_since is not None
        await transaction.roll_back()
        client.refuse_in_child(self._forks, raised)
        raised = transaction.explain(raised)
        is_over = transaction.escaped or transaction.phase is Phase.COMMITTED
        cause = None if is_over else transient_cause(client, budget, raised, transaction.doom)
        if cause is None or (lease.pinned and lease.line is None):
            raise raised

        async def waits_at_gate() -> bool:
            if lease.line:
                return False
            outages = client.reporter.counts["primaries_lost"]
            line, _ = await lease.ready(budget)
            return line.server != failed.server or client.reporter.counts["primaries_lost"] != outages

        is_ours = was_dead or transaction.reruns_free
        await prepare_rerun(client, budget, cause, is_ours, before_rerun, waits_at_gate)
        return await lease.ready(budget)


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
