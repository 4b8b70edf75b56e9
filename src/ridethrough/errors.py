"""The errors that ridethrough raises. Every other error is the driver's own, unchanged."""


class Error(Exception):
    """The base of ridethrough's errors. No policy retries one."""


class RetryExhausted(Error):
    """The policy's retries or its time ran out. Nothing was committed."""

    def __init__(self, message: str, attempts: int = 0, last_error: BaseException | None = None) -> None:
        super().__init__(message)
        self.attempts = attempts
        self.last_error = last_error


class CommitUnknown(Error):
    """COMMIT was sent and its outcome could not be learned. `db.resolve(error.token)` asks again.

    `token` is None where the ledger has no record to ask about.
    """

    def __init__(self, message: str, token: str | None = None) -> None:
        super().__init__(message)
        self.token = token


class DeadlineExceeded(Error):
    """A `deadline()` passed before COMMIT was sent. Nothing was committed."""


class KeyReused(Error):
    """The key was first used for another function, other arguments or other input."""


class KeyInFlight(Error):
    """A call with this key is still running, and this one asked not to wait."""


class SetupError(Error):
    """The installation, the ledger or the cluster needs a person's attention."""


class UsageError(Error):
    """The program asked for something that cannot be done safely."""


class InvalidValue(UsageError, ValueError):
    """An address, policy or option makes no sense."""
