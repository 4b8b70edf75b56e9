"""MySQL and MariaDB, on PyMySQL."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import pymysql

from ridethrough.dialects.mysql.roles import IS_WRITABLE
from ridethrough.drill.databases.base import ANSWER_WITHIN, LOG_IN_WITHIN, Connection, Host, Role, query
from ridethrough.drivers.addresses import tidy
from ridethrough.drivers.logins import connect_aside
from ridethrough.drivers.mysql.address import Address, driver_options, parse_address
from ridethrough.drivers.mysql.connect import aimed, log_in, tls_options
from ridethrough.engine.ports import Endpoint
from ridethrough.lab import MySQLCluster
from ridethrough.native.blocking import Transaction

_CANNOT_CONNECT = 2003

_ROLE = f"""SELECT CONCAT_WS(' ', @@server_id, @@hostname, @@port), {IS_WRITABLE} AND NOT @@innodb_read_only,
    (SELECT CAST(id AS CHAR) FROM information_schema.processlist
     WHERE command = 'Query' AND state LIKE 'Waiting for semi-sync ACK%' ORDER BY time DESC, id LIMIT 1)"""

_A_CLIENT = """SELECT id FROM information_schema.processlist WHERE db = DATABASE()
    AND id <> CONNECTION_ID() AND command IN ('Query', 'Sleep') ORDER BY RAND() LIMIT 1"""


class MySQL:
    errors: type[Exception] = pymysql.Error
    connection_errors: tuple[type[Exception], ...] = (pymysql.OperationalError, pymysql.InterfaceError)
    create_table = """CREATE TABLE IF NOT EXISTS {table} (
        id bigint AUTO_INCREMENT PRIMARY KEY,
        client varchar(40) NOT NULL,
        number int NOT NULL,
        written timestamp(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6)) ENGINE = InnoDB"""
    insert = "INSERT INTO {table} (client, number) VALUES (%s, %s)"
    select_rows = "SELECT client, number, id, UNIX_TIMESTAMP(written) FROM {table}"
    seal: Any = re.compile(r"ridethrough_slot VALUES \(\S+, 0, 0")

    def __init__(self, name: str, flavor: str | None) -> None:
        self.name = name
        self._flavor = flavor

    def new_cluster(self, synchronous: bool, settings: Mapping[str, object]) -> MySQLCluster:
        return MySQLCluster(synchronous=synchronous, settings=settings, flavor=self._flavor)

    def hosts(self, url: str) -> list[Host]:
        address = parse_address(tidy(url))
        return [Host(str(end), partial(_connect, address, end, ANSWER_WITHIN)) for end in address.hosts]

    def password(self, url: str) -> str:
        return parse_address(tidy(url)).options.get("password", "")

    def password_used(self, connection: Connection) -> str:
        return bytes(connection.password).decode("latin-1")

    def version(self, connection: Connection) -> tuple[str, str]:
        ((version,),) = query(connection, "SELECT VERSION()")
        return "MariaDB" if "MariaDB" in version else "MySQL", version.partition("-")[0]

    def role(self, connection: Connection) -> Role:
        ((identity, is_writable, waiter),) = query(connection, _ROLE)
        return Role(identity, identity, bool(is_writable), waiter)

    def objection(self, connection: Connection, table: str) -> str | None:
        return None  # a new table is replicated like its rows

    def order(self, tx: Transaction, sql: str, values: tuple[str, int]) -> int:
        return tx.execute(sql, values).lastrowid or 0

    def order_plainly(self, connection: Connection, sql: str, values: tuple[str, int]) -> int:
        connection.begin()
        with connection.cursor() as cursor:
            cursor.execute(sql, values)
            connection.commit()
            return int(cursor.lastrowid)

    def connect_to_primary(self, url: str) -> Connection:
        address = parse_address(url)
        for end in address.hosts:
            with suppress(pymysql.Error):
                connection = _connect(address, end)
                if query(connection, f"SELECT {IS_WRITABLE}")[0][0]:
                    return connection
                connection.close()
        raise pymysql.OperationalError(_CANNOT_CONNECT, "No host is writable.")

    @contextmanager
    def pool(self, url: str) -> Iterator[Callable[[], AbstractContextManager[Connection]]]:
        """PyMySQL has none. This is what applications write: ten connections, each pinged before use."""
        idle: list[Connection] = []
        places = threading.Semaphore(10)

        @contextmanager
        def borrow() -> Iterator[Connection]:
            with places:
                connection = _living(idle) or self.connect_to_primary(url)
                yield connection
                idle.append(connection)  # one that failed is left to close itself

        try:
            yield borrow
        finally:
            while idle:
                idle.pop().close()

    def kill_a_connection(self, node: Any) -> int:
        found = node.query(_A_CLIENT)
        for connection in found:
            node.query("KILL %s", connection)
        return len(found)


def _connect(address: Address, end: Endpoint, read_timeout: float | None = None) -> Connection:
    params = aimed(driver_options(address) | tls_options(address, "pymysql"), end, "pymysql")
    params |= {"database": address.database or None, "autocommit": True, "read_timeout": read_timeout}
    ends = time.monotonic() + LOG_IN_WITHIN
    return connect_aside(
        partial(log_in, pymysql.connect, params, "pymysql"),
        lambda: time.monotonic() > ends,
        pymysql.OperationalError(_CANNOT_CONNECT, "The login was not answered in time."),
    )


def _living(idle: list[Connection]) -> Connection | None:
    with suppress(IndexError):
        while True:
            with suppress(pymysql.Error):
                (connection := idle.pop()).ping(reconnect=False)
                return connection
    return None
