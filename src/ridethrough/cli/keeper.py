"""Working on the ledger from outside: one connection to the primary, which installs nothing by itself."""

import re
from collections.abc import Sequence
from typing import Any, Self, cast

from ridethrough.coroutines import drive
from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Command, LedgerDialect
from ridethrough.dialects.mysql import MySQL
from ridethrough.drivers.addresses import tidy
from ridethrough.drivers.registry import open_driver
from ridethrough.engine.client import Lease
from ridethrough.engine.line import Line
from ridethrough.errors import Error, SetupError, UsageError
from ridethrough.policy import Budget, RetryPolicy
from ridethrough.runtime.threads import THREADS

_ROWS_AT_ONCE = 5000
"""Few enough that no transaction of pruning holds its locks for long."""


def dialect_for(url: str) -> LedgerDialect:
    """By the scheme alone, so that SQL can be printed with no server in mind."""
    return MySQL("") if re.match(r"mysql|mariadb", tidy(url), re.IGNORECASE) else postgresql


class Keeper:
    def __init__(self, url: str, aim: str) -> None:
        driver = open_driver(url)
        if not driver.dialect.LEDGER_FORMAT:
            raise UsageError(f"There is no ledger for {driver.dialect.SYSTEM}, so none can be {aim}.")
        self.address = driver.address
        self.dialect = cast(LedgerDialect, driver.dialect)
        self._aim = aim
        self._lease = Lease(driver.new_client(THREADS, pool_size=1, ledger=False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lease.release()
        drive(self._lease.client.close())

    def run(self, commands: Sequence[Command]) -> list[Any]:
        try:
            reply = drive(self._line().exchange(commands, committing=True))
            if reply.error:
                raise reply.error
        except Error:
            raise
        except Exception as error:
            raise SetupError(f"The ledger was not {self._aim}: {error}") from error
        return reply.results

    def prune(self, keep_seconds: float) -> tuple[int, int | None]:
        """How many slots and keys went. The keys are None if the server did not count them."""
        (found,) = self.run([self.dialect.FIND_LEDGER])
        if self._line().link.row(found)[0] != "t":
            raise SetupError(f"There is no ledger in {self.address}. Is that the application's database?")
        total_slots = total_keys = 0
        while True:
            answer = self.run(self.dialect.prune(keep_seconds, _ROWS_AT_ONCE))[-2]
            slots, keys = self._line().link.row(answer)
            total_slots, total_keys = total_slots + int(slots or 0), total_keys + int(keys or 0)
            if max(int(slots or 0), int(keys or 0)) < _ROWS_AT_ONCE:
                return total_slots, None if keys is None else total_keys

    def _line(self) -> Line:
        return drive(self._lease.ready(Budget(RetryPolicy(timeout=10), THREADS.now())))[0]
