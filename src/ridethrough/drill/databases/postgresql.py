"""PostgreSQL, on psycopg."""

import logging
import select
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg_pool import ConnectionPool

from ridethrough.drill.databases.base import ANSWER_WITHIN, LOG_IN_WITHIN, Connection, Host, Role, query
from ridethrough.drivers.psycopg.address import parse_address
from ridethrough.lab import Cluster
from ridethrough.native.blocking import Transaction

_PRIMARY = "?target_session_attrs=read-write"

# The timeline tells servers apart behind a virtual address, and the address where storage fails over.
_ROLE = b"""SELECT concat_ws(' ', timeline, inet_server_addr(), inet_server_port()),
    concat_ws(' ', timeline, extract(epoch FROM pg_postmaster_start_time())),
    current_setting('transaction_read_only') = 'off' AND NOT pg_is_in_recovery(),
    (SELECT min(query_start) FROM pg_stat_activity WHERE wait_event = 'SyncRep')
FROM (SELECT CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END)
    AS now (timeline)"""

_KILL_BACKEND = """SELECT count(pg_terminate_backend(pid)) FROM
    (SELECT pid FROM pg_stat_activity WHERE application_name LIKE '%rt:%' LIMIT 1) AS busy"""


class PostgreSQL:
    name = "PostgreSQL"
    errors: type[Exception] = psycopg.Error
    connection_errors: tuple[type[Exception], ...] = (psycopg.OperationalError,)
    create_table = """CREATE TABLE IF NOT EXISTS {table} (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        client text NOT NULL,
        number int NOT NULL,
        written timestamptz NOT NULL DEFAULT clock_timestamp())"""
    insert = "INSERT INTO {table} (client, number) VALUES (%s, %s) RETURNING id"
    select_rows = "SELECT client, number, id, extract(epoch FROM written) FROM {table}"
    seal: Any = "SELECT ridethrough.seal"

    def new_cluster(self, synchronous: bool, settings: Mapping[str, object]) -> Cluster:
        return Cluster(synchronous=synchronous, settings=settings)

    def hosts(self, url: str) -> list[Host]:
        address = parse_address(url)
        anywhere = make_conninfo(
            "", **address.options, target_session_attrs="any", connect_timeout=LOG_IN_WITHIN
        )
        # Nothing is prepared, because a pooler may be in the path.
        connect = partial(psycopg.connect, anywhere, autocommit=True, prepare_threshold=None)
        return [
            Host(str(end), partial(connect, host=end.host, hostaddr=end.address, port=end.port))
            for end in address.hosts
        ]

    def password(self, url: str) -> str:
        return parse_address(url).options.get("password", "")

    def password_used(self, connection: Connection) -> str:
        return str(connection.info.password)

    def version(self, connection: Connection) -> tuple[str, str]:
        return self.name, query(connection, "SHOW server_version")[0][0].split()[0]

    def role(self, connection: Connection) -> Role:
        # Through libpq itself, because psycopg would wait for a frozen server for ever.
        pgconn, results = connection.pgconn, []
        pgconn.send_query(_ROLE)
        while True:
            while pgconn.is_busy():
                if not select.select([pgconn.socket], [], [], ANSWER_WITHIN)[0]:
                    raise psycopg.OperationalError("The server is silent.")
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        if not results[0].ntuples:
            raise psycopg.errors.error_from_result(results[0])
        identity, process, is_writable, waiter = (
            (results[0].get_value(0, n) or b"").decode() for n in range(4)
        )
        return Role(identity, process, is_writable == "t", waiter or None)

    def objection(self, connection: Connection, table: str) -> str | None:
        if names := query(
            connection, "SELECT pubname FROM pg_publication_tables WHERE tablename = %s", [table]
        ):
            return (
                f"The publication {names[0][0]} would carry the drill's table, and stop every subscriber "
                "that lacks it. Give the URL of another database on the same cluster."
            )
        return None

    def order(self, tx: Transaction, sql: str, values: tuple[str, int]) -> int:
        return int(tx.fetch_value(sql, values))

    def order_plainly(self, connection: Connection, sql: str, values: tuple[str, int]) -> int:
        with connection.transaction():
            return int(connection.execute(sql, values).fetchall()[0][0])

    def connect_to_primary(self, url: str) -> Connection:
        return psycopg.connect(url + _PRIMARY)

    @contextmanager
    def pool(self, url: str) -> Iterator[Callable[[], AbstractContextManager[Connection]]]:
        for name in ("psycopg", "psycopg.pool"):
            logging.getLogger(name).addHandler(logging.NullHandler())
        check = ConnectionPool.check_connection
        with ConnectionPool(url + _PRIMARY, max_size=10, check=check, open=True) as pool:
            yield pool.connection

    def kill_a_connection(self, node: Any) -> int:
        return int(node.value(_KILL_BACKEND))
