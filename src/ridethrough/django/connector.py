"""What all threads' connections to one of Django's databases share."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import psycopg

from ridethrough.coroutines import drive
from ridethrough.deadlines import current_deadline, deadline_exceeded
from ridethrough.django.settings import Settings
from ridethrough.drivers.guests import connect_aside, guest_client, libpq_params
from ridethrough.drivers.psycopg.address import LIBPQ_KEYWORDS, Address, address_from
from ridethrough.drivers.psycopg.connect import dialler
from ridethrough.drivers.psycopg.guest import PsycopgGuestLink
from ridethrough.engine.guests.lease import connect, is_fit
from ridethrough.engine.guests.unit import in_the_drivers_terms
from ridethrough.engine.line import Line
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.policy import RetryPolicy, default_policy
from ridethrough.runtime.threads import THREADS

_lock = threading.Lock()
_connectors: dict[Hashable, "Connector"] = {}


def connector_for(alias: str, params: Mapping[str, Any], settings: Settings) -> "Connector":
    options = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for key, value in params.items()
        if key in LIBPQ_KEYWORDS and value is not None
    }
    # Without the password, which may be another for each connection.
    key = (alias, settings, frozenset(item for item in options.items() if item[0] != "password"))
    if (connector := _connectors.get(key)) is None:
        with _lock:
            connector = _connectors.get(key) or _connectors.setdefault(
                key, Connector(address_from(options), settings)
            )
    connector.params = params
    return connector


class Connector:
    params: Mapping[str, Any]
    """Django's latest connect parameters."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.policy = settings.policy
        self.client = guest_client(
            address, self._dial, self._probe, THREADS, ledger=settings.ledger, on_event=settings.on_event
        )

    def connect(self, policy: RetryPolicy | None = None) -> Line:
        with in_the_drivers_terms(psycopg.OperationalError):
            return drive(connect(self.client, policy or self.policy or default_policy()))

    def serve(self, pool: Any) -> None:
        """Have Django's own pool connect through the gate, and hand out no connection that is unfit."""
        if "getconn" in vars(pool):
            return
        connector, getconn = self, pool.getconn

        class Gated(pool.connection_class):  # type: ignore[misc]
            @classmethod
            def connect(cls, *args: Any, **kwargs: Any) -> Any:
                # It waits for as long as the pool would go on trying, so the pool's backoff never begins.
                line = connector.connect(RetryPolicy(timeout=pool.reconnect_timeout))
                connection = line.link.connection  # type: ignore[attr-defined]
                connection.autocommit, connection.ridethrough_line = True, line
                return connection

        def get_fit_connection(timeout: float | None = None) -> Any:
            ends = THREADS.now() + (pool.timeout if timeout is None else timeout)
            while True:
                try:
                    connection = getconn(max(min(ends, current_deadline()) - THREADS.now(), 0.001))
                except psycopg.OperationalError as error:
                    if THREADS.now() < current_deadline():
                        raise
                    raise deadline_exceeded("while waiting for Django's pool", error) from error
                if is_fit(self.client, connection.ridethrough_line):
                    return connection
                self.client.pool.discard(connection.ridethrough_line)
                pool.putconn(connection)

        pool.connection_class, pool.getconn = Gated, get_fit_connection

    async def _dial(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        params = libpq_params(self.params, self.address, endpoint)
        timed_out = psycopg.errors.ConnectionTimeout("connection timeout expired")
        return PsycopgGuestLink(connect_aside(lambda: psycopg.connect(**params), give_up, timed_out), THREADS)

    async def _probe(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        password = {"password": str(self.params["password"])} if "password" in self.params else {}
        address = replace(self.address, options={**self.address.options, **password})
        return await dialler(address, THREADS)(endpoint, give_up)
