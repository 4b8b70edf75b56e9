"""What is particular to Django on PostgreSQL."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.postgresql import base, client, psycopg_any

from ridethrough.django.postgresql.connector import PostgreSQLConnector
from ridethrough.django.wrapper import Guarded, Protected

if not psycopg_any.is_psycopg3:
    raise ImproperlyConfigured("ridethrough needs psycopg 3: pip install 'ridethrough[django]'")


class _DebugGuarded(base.CursorDebugWrapper, Guarded):  # type: ignore[misc]
    pass


class _Client(client.DatabaseClient):  # type: ignore[misc]
    @classmethod
    def settings_to_cmd_args_env(cls, settings_dict: Any, parameters: Any) -> Any:
        args, env = super().settings_to_cmd_args_env(settings_dict, parameters)
        if "," in str(settings_dict.get("HOST")):
            wanted = settings_dict["OPTIONS"].get("target_session_attrs", "read-write")
            env = (env or {}) | {"PGTARGETSESSIONATTRS": wanted}
        return args, env


class DatabaseWrapper(Protected, base.DatabaseWrapper):  # type: ignore[misc]
    client_class = _Client
    connector_class = PostgreSQLConnector
    callproc_sql = "SELECT {}()"

    @property
    def pool(self) -> Any:
        pool = super().pool
        if pool and "getconn" not in vars(pool):
            self.connector().serve(pool)
        return pool

    def _connect_through(self, connect: Callable[..., Any], conn_params: Any) -> Any:
        self.Database = SimpleNamespace(connect=connect)
        try:
            return self._djangos_connection(conn_params)
        finally:
            del self.Database

    def _let_go_of_dead(self) -> None:
        if pool := getattr(self.connection, "_pool", None):
            pool.putconn(self.connection)

    def _needs_closing_when_dead(self) -> bool:
        return not self.pool or bool(getattr(self.connection, "_pool", None))

    def make_debug_cursor(self, cursor: Any) -> Any:
        return _DebugGuarded(cursor, self)
