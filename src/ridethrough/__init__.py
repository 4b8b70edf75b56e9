"""Exactly-once database transactions through deadlocks, dropped connections and failover."""

from ridethrough.deadlines import deadline
from ridethrough.dialects.plain import PlainDialect
from ridethrough.drivers.registry import register_dialect
from ridethrough.engine.batches import split_batch
from ridethrough.engine.keys import Key
from ridethrough.errors import (
    CommitUnknown,
    DeadlineExceeded,
    Error,
    KeyInFlight,
    KeyReused,
    RetryExhausted,
    SetupError,
    UsageError,
)
from ridethrough.events import (
    CommitResolved,
    CommitsLost,
    Event,
    PrimaryChanged,
    PrimaryLost,
    Retrying,
    StalePrimaryRefused,
)
from ridethrough.native.asyncio import AsyncDatabase, AsyncSession, AsyncTransaction
from ridethrough.native.blocking import Database, Session, Transaction
from ridethrough.native.statements import Result
from ridethrough.policy import NO_RETRY, RetryPolicy, set_default_policy
from ridethrough.transient import Transient, classify

__all__ = [
    "NO_RETRY",
    "AsyncDatabase",
    "AsyncSession",
    "AsyncTransaction",
    "CommitResolved",
    "CommitUnknown",
    "CommitsLost",
    "Database",
    "DeadlineExceeded",
    "Error",
    "Event",
    "Key",
    "KeyInFlight",
    "KeyReused",
    "PlainDialect",
    "PrimaryChanged",
    "PrimaryLost",
    "Result",
    "RetryExhausted",
    "RetryPolicy",
    "Retrying",
    "Session",
    "SetupError",
    "StalePrimaryRefused",
    "Transaction",
    "Transient",
    "UsageError",
    "classify",
    "deadline",
    "register_dialect",
    "set_default_policy",
    "split_batch",
]
