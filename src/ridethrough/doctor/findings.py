"""What a check may conclude."""

import enum
from dataclasses import dataclass


class Level(enum.StrEnum):
    """Worst first."""

    CRITICAL = "critical"
    WARNING = "warning"
    UNKNOWN = "unknown"
    NOTE = "note"
    SKIPPED = "skipped"
    OK = "ok"


class Code(enum.StrEnum):
    """The names that --ignore takes, and that monitoring can rely on."""

    HOSTS = "hosts"
    HOST_DOWN = "host-down"
    LOGIN_REFUSED = "login-refused"
    NO_PRIMARY = "no-primary"
    TWO_PRIMARIES = "two-primaries"
    STALE_PRIMARY = "stale-primary"
    MIXED_CLUSTERS = "mixed-clusters"
    HALF_PROMOTED = "half-promoted"
    DEMOTED = "demoted"
    POOLER = "pooler"
    NOT_SEEN = "not-seen"
    NO_STANDBY = "no-standby"
    STANDBY_NOT_IN_URL = "standby-not-in-url"
    SINGLE_ADDRESS = "single-address"
    NOT_REPLICATING = "not-replicating"
    FILTERED = "filtered"
    READ_ONLY = "read-only"
    STANDBY_UNWRITABLE = "standby-unwritable"
    DIVERGED = "diverged"
    LAG = "lag"
    APPLY_LAG = "apply-lag"
    SYNCHRONOUS = "synchronous"
    ASYNCHRONOUS = "asynchronous"
    WRITES_STOPPED = "writes-stopped"
    NO_SPARE_STANDBY = "no-spare-standby"
    FALLS_BACK = "falls-back"
    LEDGER = "ledger"
    LEDGER_MISSING = "ledger-missing"
    LEDGER_UNUSABLE = "ledger-unusable"
    CONNECTION_BUDGET = "connection-budget"
    CONNECTIONS_IN_USE = "connections-in-use"
    POLICY = "policy"
    HTTP_TIMEOUT = "http-timeout"
    SLOW_FAILOVER = "slow-failover"


@dataclass(frozen=True)
class Finding:
    level: Level
    code: Code
    message: str
    remedy: str = ""
    host: str | None = None
    ignored: bool = False
