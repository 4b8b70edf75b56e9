"""Running a framework's whole function again."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from ridethrough.coroutines import drive
from ridethrough.engine.client import Client
from ridethrough.engine.options import Options
from ridethrough.engine.reruns import prepare_rerun, transient_cause
from ridethrough.engine.settle import COMMITTED_TOKEN, note_interruption
from ridethrough.engine.transaction import Phase, Transaction
from ridethrough.errors import Error, RetryExhausted, UsageError
from ridethrough.policy import Budget, RetryPolicy, involves_doubt

if TYPE_CHECKING:
    from ridethrough.engine.guests.carried import Carried
    from ridethrough.engine.guests.guest import Guest

T = TypeVar("T")

_current: ContextVar["Unit | None"] = ContextVar("ridethrough_unit", default=None)


def current_unit() -> "Unit | None":
    unit = _current.get()
    return unit if unit and unit.is_open else None


def note_saved() -> None:
    """Something may have been committed, so the running function must not run again."""
    if unit := current_unit():
        unit.note_saved()


def refuse_stray_write() -> None:
    if (unit := _current.get()) and unit.failed and not unit.saved:
        raise UsageError(
            "This task was started by an attempt that was rolled back, so its write would be made again by "
            "the rerun's. Start it from on_commit."
        )


class Unit:
    """One attempt at a function, which hears of every transaction that a guest runs meanwhile."""

    def __init__(self, budget: Budget, options: Options | None, carried: "Carried") -> None:
        self.budget = budget
        self.options = options
        """None if the function begins its own transaction."""
        self.carried = carried
        self.outer = current_unit()
        self.is_open = True
        self.transactions: list[Transaction] = []
        self.owned: list[Transaction] = []
        """Those on the function's own connection."""
        self.saved = self.failed = self.must_not_commit = False
        self.can_rerun = True
        self.next_commit_is_last = False
        self._pinned: Guest | None = None

    @property
    def own(self) -> Transaction | None:
        return self.owned[-1] if self.owned else None

    def conflict(self) -> Exception | None:
        """A transient error that ended one of its own transactions, whether or not the function caught it."""
        return next(
            (each.doom for each in self.owned if each.doom and self.budget.policy.classify(each.doom)), None
        )

    @property
    def phase(self) -> Phase:
        return Phase.OPEN if self.is_open else self.own.phase if self.own else Phase.COMMITTED

    @contextmanager
    def on(self, guest: "Guest") -> Iterator[None]:
        """Make this the function's own connection."""
        was_pinned, outer, guest.unit = guest.lease.pinned, guest.unit, self
        self._pinned = guest if was_pinned else None
        self.can_rerun &= not guest.in_transaction  # we could not undo work that came before the function
        try:
            yield
        finally:
            guest.unit = outer
            if not was_pinned and guest.lease.line is None:
                guest.forget_state()  # a rerun sets again whatever this attempt set

    @property
    def has_committed_whole(self) -> bool:
        own = self.own
        return bool(self.next_commit_is_last and own and own.phase is Phase.COMMITTED and own.wrote)

    def note_saved(self) -> None:
        self.saved = True
        if self.outer:
            self.outer.note_saved()

    def swallowed(self) -> Exception | None:
        """The error for which the framework rolled back, if the function returned all the same."""
        return self.own.doom if self.own and self.own.phase is Phase.ROLLED_BACK else None

    def was_undone(self) -> bool:
        """Whether the framework rolled the function's work back with no error from the server."""
        return not self.saved and any(
            each.phase is Phase.ROLLED_BACK and not each.doom for each in self.owned
        )

    async def as_one(self, body: Callable[[], Awaitable[T]]) -> T:
        """For an errand's function, which must commit with the errand or not at all."""
        outer, self.must_not_commit = self.must_not_commit, True
        try:
            result = await body()
        finally:
            self.must_not_commit = outer
        if not all(each.is_open for each in self.owned):
            raise UsageError(
                "A function with a key, or a batch's, rolled its transaction back and went on. Nothing of "
                "this call or chunk was committed. To carry on after an error, use a savepoint."
            )
        return result

    def transient_cause(self, client: Client, raised: Exception) -> Exception | None:
        if self.saved and not involves_doubt(raised):
            raised.add_note("Work that was committed before this error is saved, so nothing was run again.")
        lost_state = self._pinned is not None and self._pinned.lease.line is None
        if self.saved or lost_state or not self.can_rerun or isinstance(raised, RetryExhausted):
            return None
        doom = self.conflict() or (self.own.doom if self.own else None)
        return transient_cause(client, self.budget, raised, doom)

    async def waits_at_gate(self) -> bool:
        return any(transaction.line.is_lost for transaction in self.transactions)


async def run_unit(
    client: Client,
    policy: RetryPolicy,
    options: Options | None,
    carried: "Carried",
    attempt: Callable[[Unit], Awaitable[T]],
) -> T:
    try:
        return await client.reporter.measure("TRANSACTION", _rerun(client, policy, options, carried, attempt))
    except Error as error:
        client.reporter.count_failure(error)
        raise


async def _rerun(
    client: Client,
    policy: RetryPolicy,
    options: Options | None,
    carried: "Carried",
    attempt: Callable[[Unit], Awaitable[T]],
) -> T:
    budget, forks = Budget(policy, client.now()), client.forks
    while True:
        unit = Unit(budget, options, carried)
        reset = _current.set(unit)
        try:
            return await attempt(unit)
        except Exception as error:
            unit.failed = True
            client.refuse_in_child(forks, error)
            if escaped := next((each for each in unit.transactions if each.escaped), None):
                unit.note_saved()
                final = escaped.explain(error)
                raise final from final.__cause__
            if (cause := unit.transient_cause(client, error)) is None:
                if carried.restores_on_failure and not unit.saved:
                    carried.restore()
                raise
        except BaseException as interruption:
            # A framework goes on after its commit: it runs callbacks, and gives the connection back.
            if unit.has_committed_whole and "token" not in vars(interruption):
                note_interruption(interruption, COMMITTED_TOKEN)
            raise
        finally:
            unit.is_open = False
            _current.reset(reset)
        is_ours = bool(unit.own and unit.own.reruns_free)
        await prepare_rerun(client, budget, cause, is_ours, carried.reset, unit.waits_at_gate)


@contextmanager
def in_the_drivers_terms(operational_error: Callable[[str], Exception]) -> Iterator[None]:
    """Outside @transactional, a framework's callers expect its own errors and not RetryExhausted."""
    try:
        yield
    except RetryExhausted as exhausted:
        if (unit := current_unit()) and unit.options is not None:
            raise
        if exhausted.attempts and exhausted.last_error:
            exhausted.last_error.add_note(str(exhausted).partition(" The last error")[0])
            raise exhausted.last_error from exhausted.last_error.__cause__
        raise operational_error(str(exhausted)) from exhausted


def drive_step(step: Coroutine[Any, Any, T], operational_error: Callable[[str], Exception]) -> T:
    """Run one of the engine's steps from a framework's hook."""
    try:
        return drive(step)
    except RetryExhausted:
        with in_the_drivers_terms(operational_error):
            raise
