"""What all threads' connections to one of Django's databases share."""

import threading
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, ClassVar

from ridethrough.coroutines import drive
from ridethrough.dialects.base import Dialect
from ridethrough.django.settings import Settings
from ridethrough.drivers.base import Address
from ridethrough.drivers.guests import guest_client
from ridethrough.engine.guests.lease import connect
from ridethrough.engine.guests.unit import in_the_drivers_terms
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.policy import RetryPolicy, default_policy
from ridethrough.runtime.threads import THREADS

_lock = threading.Lock()
_connectors: dict[Any, Any] = {}


class Connector:
    """A subclass for each database knows its parameters and its driver."""

    operational_error: ClassVar[Callable[[str], Exception]]

    def __init__(self, params: Mapping[str, Any], settings: Settings) -> None:
        self.params = params
        """Django's latest connect parameters."""
        self.policy = settings.policy
        address, dialect = self._describe()
        self.client = guest_client(
            address,
            dialect,
            self._dial,
            self._probe,
            THREADS,
            ledger=settings.ledger,
            on_event=settings.on_event,
        )

    @classmethod
    def shared(cls, alias: str, params: Mapping[str, Any], settings: Settings) -> Any:
        # Without the password, which may be another for each connection.
        place = frozenset(
            (key, str(value))
            for key, value in params.items()
            if isinstance(value, str | int | list | tuple | PurePath) and key not in ("password", "passwd")
        )
        if (connector := _connectors.get(key := (cls, alias, settings, place))) is None:
            with _lock:
                connector = _connectors.get(key) or _connectors.setdefault(key, cls(params, settings))
        connector.params = params
        return connector

    def connect(self, policy: RetryPolicy | None = None) -> Line:
        with in_the_drivers_terms(type(self).operational_error):
            return drive(connect(self.client, policy or self.policy or default_policy()))

    def _describe(self) -> tuple[Address, Dialect]:
        raise NotImplementedError

    async def _dial(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        raise NotImplementedError

    async def _probe(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        return await self._dial(endpoint, give_up)
