"""One PostgreSQL server."""

import secrets
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psycopg

from ridethrough.lab.base_node import BaseNode, addresses
from ridethrough.lab.binaries import POSTGRESQL, postgresql_bin
from ridethrough.lab.processes import Workspace, run, wait_until
from ridethrough.lab.templates import template

SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "off",  # the lab kills processes, not machines, so nothing written is lost
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",  # inside the folder, where a killed server's segments get removed
    "wal_keep_size": "128MB",
    "wal_retrieve_retry_interval": "50ms",
}

_INITDB = [
    "--username=postgres",
    "--auth=reject",
    "--no-sync",
    "--locale=C",
    "--encoding=UTF8",
    "--wal-segsize=1",
]
_WHO_MAY_LOG_IN = """local all,replication all scram-sha-256
host all,replication all 127.0.0.1/32 scram-sha-256
host all,replication all ::1/128 scram-sha-256
"""

_PROMOTE = """DO $$ BEGIN
    PERFORM pg_promote(wait => false);
    WHILE pg_is_in_recovery() LOOP PERFORM pg_sleep(0.001); END LOOP;
END $$"""


def url_for(ports: list[int], password: str, database: str = "postgres", user: str = "postgres") -> str:
    return f"postgresql://{user}:{password}@{addresses(ports)}/{database}"


def query(url: str, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
    with psycopg.connect(url, autocommit=True, connect_timeout=10, target_session_attrs="any") as connection:
        cursor = connection.execute(sql, params)
        return cursor.fetchall() if cursor.description is not None else []


class Node(BaseNode):
    def __init__(
        self, workspace: Workspace, name: str, password: str, settings: Mapping[str, object]
    ) -> None:
        super().__init__(workspace, name, password)
        self.url = url_for([self.port], password)
        self._settings = {**SETTINGS, "port": self.port, "cluster_name": name, **settings}

    def query(self, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
        return query(self.url, sql, params)

    def create(self) -> None:
        programs, data = postgresql_bin(), self.data
        empty = template(POSTGRESQL, _INITDB, lambda made: run([programs / "initdb", made, *_INITDB]))
        self._workspace.copy_in(empty, data)
        # Each copy must be a cluster of its own. pg_resetwal mends the checksum, and the log to match.
        with (data / "global/pg_control").open("r+b") as control:
            control.write(secrets.randbits(63).to_bytes(8, sys.byteorder))
        run([programs / "pg_resetwal", "--force", data])
        set_password = f"ALTER ROLE postgres PASSWORD '{self._password}'\n"
        run([programs / "postgres", "--single", "-F", "-D", data, "postgres"], stdin=set_password)
        self._workspace.write(f"{self.name}/pg_hba.conf", _WHO_MAY_LOG_IN)
        self.start()

    def copy(self, primary: "Node") -> None:
        """Replace this server's data with the primary's, and start it as its standby."""
        self.kill()
        self._workspace.remove(self.data)
        source = ["--host=127.0.0.1", f"--port={primary.port}", "--username=postgres"]
        command: list[str | Path] = [
            postgresql_bin() / "pg_basebackup",
            "-D",
            self.data,
            "--no-sync",
            "--checkpoint=fast",
            *source,
        ]
        run(command, {"PGPASSWORD": self._password})
        self._workspace.write(f"{self.name}/standby.signal", "")
        self._settings |= {"primary_conninfo": self._conninfo(primary), "synchronous_standby_names": ""}
        self.start()

    def follow(self, primary: "Node | None") -> None:
        self.configure(primary_conninfo=self._conninfo(primary) if primary else "")

    def configure(self, **settings: object) -> None:
        """Change settings, and wait until new connections have them."""
        self._settings |= settings
        self._write_settings()
        if self.is_up:
            loaded = self.value("SELECT pg_conf_load_time()")
            self.query("SELECT pg_reload_conf()")
            wait_until(lambda: self.value("SELECT pg_conf_load_time()") > loaded, "a reload")

    def start(self) -> None:
        self._write_settings()
        self._launch(
            [postgresql_bin() / "postgres", "-D", self.data],
            lambda: psycopg.pq.PGconn.ping(self.url.encode()) == 0,
        )

    def stop(self) -> None:
        """A clean, fast shutdown."""
        if self._process:
            self._process.stop(signal.SIGINT)

    def promote(self) -> None:
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(f"{_PROMOTE}; SELECT extract(epoch FROM clock_timestamp())::float8")
            cursor.nextset()
            self.promoted_at = cursor.fetchall()[0][0]

    def received(self) -> int:
        return int(self.value("SELECT pg_last_wal_receive_lsn() - '0/0'"))

    def _is_writable(self) -> bool:
        return not self.value("SELECT pg_is_in_recovery()")

    def _conninfo(self, primary: "Node") -> str:
        return f"host=127.0.0.1 port={primary.port} user=postgres password={self._password}"

    def _write_settings(self) -> None:
        lines = [
            "{} = '{}'".format(key, str(value).replace("'", "''")) for key, value in self._settings.items()
        ]
        self._workspace.write(f"{self.name}/postgresql.conf", "\n".join(lines) + "\n")
