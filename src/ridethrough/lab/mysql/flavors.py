"""Where MariaDB and MySQL differ: their settings, their first start and their words for replication."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from ridethrough.errors import UsageError
from ridethrough.lab.binaries import MARIADB, MYSQL, Distribution, programs_of
from ridethrough.lab.processes import run
from ridethrough.lab.templates import template

_STORAGE = {
    "innodb_buffer_pool_size": "32M",
    "innodb_log_buffer_size": "4M",
    "innodb_doublewrite": "OFF",
    "innodb_use_native_aio": "OFF",  # the kernel has too few contexts for many servers
    # The lab kills processes, not machines, so a commit is safe once it has been written.
    "innodb_flush_method": "nosync",
    "innodb_flush_log_at_trx_commit": 2,
    "performance_schema": "OFF",
}
_SETTINGS = {
    "bind_address": "127.0.0.1",
    "skip_name_resolve": "ON",
    "character_set_server": "utf8mb4",
    "event_scheduler": "OFF",  # MySQL waits 8 s for its thread when a primary shuts down
    "log_bin": "binlog",
    "relay_log": "relay",
    "sync_binlog": 0,
    "log_bin_trust_function_creators": "ON",
}
_FIXED_AT_CREATION = ("innodb_page_size", "lower_case_table_names")
_ENDLESS_MS = 2**32 - 1


class Flavor(ABC):
    name: ClassVar[str]
    distribution: ClassVar[Distribution]
    storage: ClassVar[Mapping[str, object]]
    replication: ClassVar[Mapping[str, object]]
    read_only: ClassVar[tuple[str, ...]]
    waits_for_standby: ClassVar[str]
    acknowledges: ClassVar[str]
    acknowledging_standbys: ClassVar[str]
    change_source: ClassVar[str]
    """Takes a port and a password."""
    written: ClassVar[str]
    """An expression for the GTIDs in the binary log."""
    received_column: ClassVar[str]
    wait_for_gtids: ClassVar[str]
    """A function that gives 0 if they were applied in time."""
    shutdown: ClassVar[str]
    """It lets the standbys receive what is left."""

    @property
    def server(self) -> Path:
        return programs_of(self.distribution) / self.distribution.programs[0]

    @property
    def settings(self) -> dict[str, object]:
        return {**_SETTINGS, **self.storage, **self.replication}

    def template(self, settings: Mapping[str, object]) -> Path:
        fixed = {name: settings[name] for name in _FIXED_AT_CREATION if name in settings}
        options = [f"--{name}={value}" for name, value in {**self.storage, **fixed}.items()]

        def initialise(data: Path) -> None:
            self._initialise([f"--datadir={data}", f"--tmpdir={data.parent}", *options])
            (data / "auto.cnf").unlink(missing_ok=True)  # each copy makes its own server_uuid

        return template(self.distribution, options, initialise)

    def keep_relay_log(self, status: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]] | None:
        """What to run before the applier starts while the receiver is stopped."""
        return None

    @abstractmethod
    def count(self, *positions: str) -> int:
        """How many transactions these positions stand for together."""

    @abstractmethod
    def _initialise(self, options: list[str]) -> None: ...


class MariaDB(Flavor):
    name = "mariadb"
    distribution = MARIADB
    storage: ClassVar = {
        **_STORAGE,
        "innodb_log_file_size": "16M",
        "aria_pagecache_buffer_size": "4M",
        "key_buffer_size": "1M",
        "debug_no_sync": "ON",
    }
    replication: ClassVar = {
        "binlog_format": "ROW",
        "log_slave_updates": "ON",
        "skip_slave_start": "ON",
        "rpl_semi_sync_master_wait_point": "AFTER_SYNC",
        "rpl_semi_sync_master_timeout": _ENDLESS_MS,
        "rpl_semi_sync_slave_kill_conn_timeout": 1,  # a stopping receiver calls its primary, frozen or not
    }
    read_only = ("read_only",)
    waits_for_standby = "rpl_semi_sync_master_enabled"
    acknowledges = "rpl_semi_sync_slave_enabled"
    acknowledging_standbys = "Rpl_semi_sync_master_clients"
    change_source = """CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = %s, MASTER_USER = 'root',
        MASTER_PASSWORD = %s, MASTER_CONNECT_RETRY = 1, MASTER_USE_GTID = slave_pos"""
    written = "@@gtid_binlog_pos"
    received_column = "Gtid_IO_Pos"
    wait_for_gtids = "MASTER_GTID_WAIT"
    shutdown = "SHUTDOWN WAIT FOR ALL SLAVES"

    def keep_relay_log(self, status: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]]:
        # In GTID mode, the first thread to start after both have stopped discards the relay log.
        return (
            "CHANGE MASTER TO MASTER_USE_GTID = no, RELAY_LOG_FILE = %s, RELAY_LOG_POS = %s",
            (status["Relay_Log_File"], status["Relay_Log_Pos"]),
        )

    def count(self, *positions: str) -> int:
        return max(sum(int(gtid.split("-")[2]) for gtid in each.split(",") if gtid) for each in positions)

    def _initialise(self, options: list[str]) -> None:
        base = self.server.parent.parent
        script = base / ("scripts" if (base / "scripts").exists() else "bin") / "mariadb-install-db"
        accounts = ["--skip-test-db", "--skip-name-resolve", "--auth-root-socket-user=root"]
        run([script, "--no-defaults", f"--basedir={base}", *accounts, *options])


class MySQL(Flavor):
    name = "mysql"
    distribution = MYSQL
    storage: ClassVar = {**_STORAGE, "innodb_redo_log_capacity": "16M"}
    replication: ClassVar = {
        "mysqlx": "OFF",
        "gtid_mode": "ON",
        "enforce_gtid_consistency": "ON",
        "log_replica_updates": "ON",
        "skip_replica_start": "ON",
        "plugin_load_add": "semisync_source.so;semisync_replica.so",
        "rpl_semi_sync_source_wait_point": "AFTER_SYNC",
        "rpl_semi_sync_source_timeout": _ENDLESS_MS,
    }
    read_only = ("read_only", "super_read_only")
    waits_for_standby = "rpl_semi_sync_source_enabled"
    acknowledges = "rpl_semi_sync_replica_enabled"
    acknowledging_standbys = "Rpl_semi_sync_source_clients"
    change_source = """CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = %s,
        SOURCE_USER = 'root', SOURCE_PASSWORD = %s, SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 86400,
        SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1"""
    written = "@@global.gtid_executed"
    received_column = "Retrieved_Gtid_Set"
    wait_for_gtids = "WAIT_FOR_EXECUTED_GTID_SET"
    shutdown = "SHUTDOWN"

    def count(self, *positions: str) -> int:
        # Numbers have no gaps here, so each server's highest is its count, however often it is listed.
        highest: dict[str, int] = {}
        for entry in filter(None, map(str.strip, ",".join(positions).split(","))):
            server, last = entry.split(":")[0], entry.replace("-", ":").split(":")[-1]
            highest[server] = max(highest.get(server, 0), int(last))
        return sum(highest.values())

    def _initialise(self, options: list[str]) -> None:
        run([self.server, "--no-defaults", "--initialize-insecure", *options])


def choose(name: str | None) -> Flavor:
    """With no name, the first that is installed, or else the one that can be fetched."""
    flavors = {flavor.name: flavor for flavor in (MariaDB(), MySQL())}
    if name is None:
        return flavors["mariadb" if MARIADB.installed() else "mysql"]
    if name not in flavors:
        raise UsageError(f"flavor must be 'mariadb', 'mysql' or None, not {name!r}.")
    return flavors[name]
