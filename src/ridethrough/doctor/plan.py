"""What only the user can say: how the application is run, and what it can bear."""

import math
from dataclasses import dataclass

from ridethrough.errors import InvalidValue
from ridethrough.policy import RetryPolicy


@dataclass(frozen=True)
class Plan:
    processes: int | None = None
    pool_size: int = 10
    policy_timeout: float = RetryPolicy().timeout
    max_retries: int = RetryPolicy().max_retries
    deadline: float | None = None
    http_timeout: float | None = None
    failover_time: float | None = None
    max_lag: float = 10.0
    wait: float = 3.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name in ("max_retries", "max_lag")
            if value is not None and not (0 < value < math.inf or (may_be_zero and value == 0)):
                least = "0 or more" if may_be_zero else "more than 0"
                raise InvalidValue(
                    f"--{name.replace('_', '-')} must be a finite number, {least}, not {value}."
                )
        if self.wait > 3600:
            raise InvalidValue("--wait is in seconds, and can be 3600 at most.")
