"""Many items in chunks, each chunk a transaction that is applied exactly once, in order."""

import hashlib
import itertools
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from ridethrough.dialects.base import Dialect, Fault
from ridethrough.engine import encoding
from ridethrough.engine.errands import Ask, Body, Errand
from ridethrough.engine.keys import Key, as_key, name_of
from ridethrough.engine.leftovers import is_partly_saved
from ridethrough.engine.options import check_callback
from ridethrough.errors import CommitUnknown, InvalidValue, KeyReused, RetryExhausted, UsageError

T = TypeVar("T")
OnProgress = Callable[[int], object]
RunChunk = Callable[[list[Any], Errand], Awaitable[Any]]


def split_batch(items: Iterable[T], chunk_size: int = 1000) -> list[list[T]]:
    """The items as a list of lists, each of `chunk_size` but the last."""
    _check_size(chunk_size)
    iterator = iter(items)
    return list(iter(lambda: list(itertools.islice(iterator, chunk_size)), []))


def require_no_transaction(is_inside: object) -> None:
    if is_inside:
        raise UsageError(
            "A batch is many transactions, so it cannot run inside one. Loop over split_batch()."
        )


def _check_size(chunk_size: object) -> None:
    if isinstance(chunk_size, bool) or not isinstance(chunk_size, int) or chunk_size < 1:
        raise InvalidValue(f"chunk_size must be a whole number, 1 or more, not {chunk_size!r}.")


class Batch:
    def __init__(
        self,
        function: object,
        items: Iterable[Any] | AsyncIterable[Any],
        chunk_size: int,
        key: Any,
        on_progress: OnProgress | None,
    ) -> None:
        _check_size(chunk_size)
        check_callback("on_progress", on_progress, may_be_async=False)
        self._items: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        self._largest = self._size = chunk_size
        self._successes_to_grow, self._successes = 2, 0
        self._on_progress = on_progress
        self._key: Key | None = None if key is None else as_key(key)
        self.done = 0
        self.chunk: list[Any] = []
        self._ahead: list[Any] = []
        self._encoded: list[bytes] = []
        """Of the items ahead, taken before the function can change them."""
        # It covers the items one by one, so that another chunk size arrives at the same value.
        self._hash = hashlib.sha256()
        if self._key:
            self._hash.update(encoding.canonical([name_of(function, self._key), self._key.fingerprint]))
        self._elsewhere: tuple[int, str, bool] | None = None

    async def run(self, run_chunk: RunChunk, dialect: Dialect, step: Any = anext) -> int:
        """Returns how many items are saved, by this run or an earlier one. `step` awaits an async item."""
        self._step = step
        try:
            await self._read_ahead(self._size + 1)
            while self._ahead or (self._key and not self.done):
                if not await self._next_chunk(run_chunk, dialect):
                    break
                await self._read_ahead(self._size + 1)
        except BaseException as error:
            self._say_how_far(error)
            raise
        return self.done

    async def around(self, ask: Ask, body: Body) -> None:
        """Inside the chunk's transaction: move the stored position on, unless someone else has."""
        self._elsewhere = None
        if key := self._key:
            count = len(self.chunk)
            after = self._hash.copy()
            after.update(b"".join(self._encoded[:count]))
            move = (self.done, self._hash.hexdigest(), self.done + count, after.hexdigest())
            is_last = count == len(self._ahead)
            transaction, (moved, done, stored, finished) = await ask(
                lambda transaction: transaction.dialect.advance(
                    key.place, move, key.seconds if is_last else None
                )
            )
            if moved == "half":
                raise UsageError(
                    f"A procedure committed in the middle of the chunk before item {int(done or 0):,}, which "
                    "has not finished. See what it saved, and run the rest under a new key."
                )
            if moved != "t":
                self._elsewhere = (int(done or 0), str(stored), finished == "t")
                return
        if self.chunk:
            await body()
        if key and transaction.is_open:
            transaction.pending += transaction.dialect.after_chunk(key.place)

    async def _next_chunk(self, run_chunk: RunChunk, dialect: Dialect) -> bool:
        self.chunk = self._ahead[: self._size]
        try:
            await run_chunk(self.chunk, self)
        except Exception as error:
            cause = error.last_error if isinstance(error, RetryExhausted) else error
            if len(self.chunk) <= 1 or cause is None or dialect.fault(cause) is not Fault.TOO_BIG:
                raise
            if is_partly_saved(error):
                raise
            self._size, self._successes = len(self.chunk) // 2, 0
            self._successes_to_grow = min(2 * self._successes_to_grow, 64)
            return True
        count, self.chunk = len(self.chunk), []
        if self._elsewhere:
            await self._catch_up(*self._elsewhere)
        else:
            self._pass(count)
            self._grow()
        if self._on_progress and self.done:
            self._on_progress(self.done)
        return bool(self._ahead)

    def _grow(self) -> None:
        """One slow item must not leave the rest of the batch in tiny chunks."""
        self._successes += 1
        if self._successes >= self._successes_to_grow:
            self._size, self._successes = min(2 * self._size, self._largest), 0

    async def _catch_up(self, done: int, stored: str, finished: bool) -> None:
        """Pass over what an earlier or another runner has saved, and check that it was this input."""
        while self.done < done and self._ahead:
            self._pass(min(done - self.done, len(self._ahead)))
            await self._read_ahead(self._size + 1)
        if (self.done, self._hash.hexdigest(), not self._ahead) != (done, stored, finished):
            self.done = done
            raise KeyReused("This batch's key was used for another function or other input. Use a new key.")

    def _pass(self, count: int) -> None:
        self._hash.update(b"".join(self._encoded[:count]))
        del self._ahead[:count], self._encoded[:count]
        self.done += count

    async def _read_ahead(self, count: int) -> None:
        """One item more than a chunk, to know whether the chunk is the last."""
        wanted = max(0, count - len(self._ahead))
        if isinstance(self._items, AsyncIterable):
            new: list[Any] = []
            while len(new) < wanted and (item := await self._step(self._items, _END)) is not _END:
                new.append(item)
        else:
            new = list(itertools.islice(self._items, wanted))
        self._ahead += new
        if self._key and self._key.fingerprint is None:
            self._encoded += map(encoding.canonical, new)

    def _say_how_far(self, error: BaseException) -> None:
        failed = range(self.done, self.done + len(self.chunk))
        vars(error).update(items_saved=self.done, failed_items=failed)
        is_open = isinstance(error, CommitUnknown) or getattr(error, "token", None)
        outcome = "may be saved too" if is_open else "failed"
        chunk = f" The chunk of items {failed.start:,} to {failed.stop - 1:,} {outcome}." if failed else ""
        error.add_note(f"The batch's first {self.done:,} items are saved.{chunk}")


_END = object()
