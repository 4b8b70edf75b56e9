"""What the links to a framework's connections share, whichever database and driver they are for."""

from typing import Any

from ridethrough.dialects.base import Dialect
from ridethrough.drivers.base import Address
from ridethrough.engine.client import Client
from ridethrough.engine.gate import Gate
from ridethrough.engine.guests.ports import Work
from ridethrough.engine.pool import FRAMEWORKS_POOL
from ridethrough.engine.ports import Dial, Runtime
from ridethrough.runtime.process import reset_after_fork, timelines_of
from ridethrough.runtime.threads import THREADS


def guest_client(
    address: Address, dialect: Dialect, dial: Dial, probe: Dial, runtime: Runtime, **options: Any
) -> Client:
    gate = Gate(address.hosts, address.wanted, dialect, probe, THREADS, timelines_of(address.hosts))
    client = Client(
        gate, dialect, dial, runtime, pool_size=FRAMEWORKS_POOL, public_url=address.url(), **options
    )
    reset_after_fork(gate)
    reset_after_fork(client)
    return client


class DriverCall:
    """A statement that the driver runs in its own way, between our commands."""

    def __init__(self, work: Work) -> None:
        self.template, self.text, self.is_plain = work.template, work.text, work.is_plain
        self.run = work.run

    def deliver(self, result: object) -> None:
        """The driver has filled its cursor already."""
