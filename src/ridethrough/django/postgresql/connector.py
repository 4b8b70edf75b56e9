"""Connecting to PostgreSQL for Django, and for its pool."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psycopg

from ridethrough.deadlines import current_deadline, deadline_exceeded
from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Dialect
from ridethrough.django.connector import Connector
from ridethrough.drivers.logins import connect_aside
from ridethrough.drivers.postgresql_guests import libpq_params
from ridethrough.drivers.psycopg.address import Address, address_from, libpq_options
from ridethrough.drivers.psycopg.connect import dialler
from ridethrough.drivers.psycopg.guest import PsycopgGuestLink
from ridethrough.engine.guests.lease import is_fit
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.policy import RetryPolicy
from ridethrough.runtime.threads import THREADS


class PostgreSQLConnector(Connector):
    operational_error = psycopg.OperationalError

    def _describe(self) -> tuple[Address, Dialect]:
        self.address = address_from(libpq_options(self.params))
        return self.address, postgresql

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
