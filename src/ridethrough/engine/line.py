"""A link, with what the engine knows about it."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ridethrough.deadlines import current_deadline, deadline_exceeded
from ridethrough.dialects.base import Command, Dialect, Row, Server
from ridethrough.engine.ports import Endpoint, Link, Reply, Statement, Status
from ridethrough.errors import Error
from ridethrough.transient import Transient, classify, diagnose

T = TypeVar("T")


class Line:
    """Waits on a line have no timeouts. They are published here, and the sentry cuts those that must end."""

    server: Server

    def __init__(
        self, link: Link, endpoint: Endpoint, now: Callable[[], float], expect_by: Callable[[float], None]
    ) -> None:
        self.link = link
        self.endpoint = endpoint
        self._now = now
        self._expect_by = expect_by
        self.backend: int | None = None
        """The server process, unless a pooler is in between."""
        self.application = ""
        self.ledger_stamp: str | None = None
        self.generation = 0
        self.in_transaction = False
        self.idle_since: float | None = None
        """Set while the line has not been heard from since it lay in the pool."""

        self.patience = math.inf
        """How long to wait for a server that shows no sign of life."""
        self.until = math.inf
        self.waiting_since: float | None = None
        self.deadline = math.inf
        self.committing = False
        self._cut_because: str | None = None

    async def greet(self, dialect: Dialect) -> None:
        self.server, backend, self.ledger_stamp = await dialect.role(self.ask)
        self.backend = backend if self.link.identify(backend) else None

    async def exchange(self, steps: Sequence[Command | Statement], committing: bool = False) -> Reply:
        """One round trip. It raises only if nothing was sent, or if it was interrupted."""
        self._begin_wait(committing)
        try:
            reply = await self.link.exchange(steps)
        except BaseException:
            self.close()
            raise
        finally:
            self.waiting_since = None
        if reply.error is not None:
            return reply._replace(error=self._explain(reply.error))
        self.idle_since = None
        return reply

    async def watch(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run a wait of the driver's own under the sentry's eye."""
        self._begin_wait(committing=False)
        try:
            result = await operation()
        except Exception as error:
            explained = self._explain(error)
            if explained is error:
                raise
            raise explained from error
        except BaseException:
            self.close()
            raise
        finally:
            self.waiting_since = None
        self.idle_since = None
        return result

    async def ask(self, command: Command) -> Row:
        reply = await self.exchange([command])
        if reply.error is not None:
            raise reply.error
        return self.link.row(reply.results[0])

    @property
    def is_lost(self) -> bool:
        return self.link.status() is Status.LOST

    def lost_error(self) -> Exception:
        return self._explain(self.link.lost_error())

    def cut(self, because: str) -> None:
        self._cut_because = because
        self.link.cut()

    def close(self) -> None:
        # Cancelling a COMMIT would end its wait for the standby and expose an unreplicated commit.
        self.link.close(cancel=not self.committing)

    def _begin_wait(self, committing: bool) -> None:
        now, deadline = self._now(), current_deadline()
        if now >= deadline:
            raise deadline_exceeded("before the next statement")
        self.deadline = deadline = min(deadline, self.until)
        self.committing = committing
        self.waiting_since = now
        if deadline != math.inf:
            self._expect_by(deadline)

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, Error):
            return error
        if not self.is_lost:
            self.idle_since = None
            return error
        if self._now() >= current_deadline():
            return deadline_exceeded(f"while waiting for {self.endpoint}", error)
        if self._cut_because:
            error.add_note(f"ridethrough left {self.endpoint}: {self._cut_because}.")
        # Whatever its code says, the connection is gone.
        diagnose(error, classify(error) or Transient.MAYBE_APPLIED)
        return error
