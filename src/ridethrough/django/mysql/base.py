"""What is particular to Django on MySQL and MariaDB."""

from collections.abc import Callable
from typing import Any

from django.db.backends.mysql import base, client

from ridethrough.dialects.base import Dialect
from ridethrough.dialects.mysql import MySQL
from ridethrough.django.connector import Connector
from ridethrough.django.wrapper import Protected
from ridethrough.drivers.logins import connect_aside
from ridethrough.drivers.mysql.address import Address, address_from
from ridethrough.drivers.mysql.connect import aimed, log_in
from ridethrough.drivers.mysql.guest import MySQLGuestLink
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.runtime.threads import THREADS

# PyMySQL can pose as MySQLdb.
_DRIVER = "pymysql" if base.Database.__name__ == "pymysql" else "mysqldb"


class _Connector(Connector):
    operational_error = base.Database.OperationalError

    def _describe(self) -> tuple[Address, Dialect]:
        self.address = address_from(self.params)
        return self.address, MySQL(self.address.database)

    async def _dial(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        params = aimed(self.params, endpoint, _DRIVER) | {"autocommit": True}
        if not ({"host", "unix_socket"} & self.params.keys()):  # an option file may name the server
            del params["host"], params["port"]
            params |= {"port": int(self.params["port"])} if "port" in self.params else {}
        ends = THREADS.now() + self.address.connect_timeout
        connection = connect_aside(
            lambda: log_in(base.Database.connect, params, _DRIVER),
            lambda: give_up() or THREADS.now() >= ends,
            base.Database.OperationalError(2003, "the login was not answered in time"),
        )
        if connection.encoders.get(bytes) is bytes:  # as Django does
            del connection.encoders[bytes]
        return MySQLGuestLink(connection)


class _Client(client.DatabaseClient):  # type: ignore[misc]
    def runshell(self, parameters: Any) -> None:
        """The command-line client takes one host, so it gets the one that we would use."""
        settings = self.connection.settings_dict
        if "," not in settings["HOST"]:
            super().runshell(parameters)
            return
        self.connection.ensure_connection()
        endpoint = self.connection.guest.lease.line.endpoint
        self.connection.close()
        self.connection.settings_dict = settings | {"HOST": endpoint.host, "PORT": endpoint.port}
        try:
            super().runshell(parameters)
        finally:
            self.connection.settings_dict = settings


class DatabaseWrapper(Protected, base.DatabaseWrapper):  # type: ignore[misc]
    connector_class = _Connector
    client_class = _Client
    settings_dict: dict[str, Any]

    def get_connection_params(self) -> Any:
        """Django takes PORT for a number, and it may be a list."""
        settings, self.settings_dict = self.settings_dict, self.settings_dict | {"PORT": ""}
        try:
            params = super().get_connection_params()
        finally:
            self.settings_dict = settings
        return ({"port": settings["PORT"]} if settings["PORT"] else {}) | params

    def _set_autocommit(self, autocommit: bool) -> None:
        if autocommit and self.is_guarded and not self.in_atomic_block and self.guest.in_transaction:
            self.commit()  # as the server would
        super()._set_autocommit(autocommit)

    def _apply_autocommit(self, autocommit: bool) -> None:
        """With no round trip, which could fail outside any retry or after the commit."""
        self._link.wire.in_block = not autocommit
