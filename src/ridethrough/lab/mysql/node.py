"""One MariaDB or MySQL server."""

import itertools
import re
import signal
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import pymysql
from pymysql.constants import CLIENT

from ridethrough.errors import SetupError, UsageError
from ridethrough.lab.base_node import BaseNode, addresses
from ridethrough.lab.mysql.flavors import Flavor
from ridethrough.lab.processes import Workspace, wait_until

# Every server does this for itself, so none of it is replicated.
_FIRST_START = """SET sql_log_bin = 0;
RENAME USER root@localhost TO root@'%';
ALTER USER root@'%' IDENTIFIED BY '{password}';
CREATE DATABASE lab;
"""
_server_ids = itertools.count(1)


def url_for(ports: list[int], password: str, database: str, scheme: str) -> str:
    return f"{scheme}://root:{password}@{addresses(ports)}/{database}"


def connect(url: str, **options: Any) -> "pymysql.Connection[Any]":
    """A plain PyMySQL connection to a URL's one host, in autocommit, that takes several statements a call."""
    parts = urlsplit(url)
    if "," in parts.netloc.rpartition("@")[2]:
        raise UsageError("A plain connection takes one host. Use node.url or cluster.url_via(node).")
    defaults: dict[str, Any] = {
        "host": parts.hostname,
        "port": parts.port or 3306,
        "user": unquote(parts.username or ""),
        "password": unquote(parts.password or ""),
        "database": unquote(parts.path[1:]) or None,
        "autocommit": True,
        "client_flag": CLIENT.MULTI_STATEMENTS,
        "ssl_disabled": True,
    }
    return pymysql.Connection(**defaults | options)


def query(url: str, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
    """Run one or more statements, and return the rows of the last that gives a result set."""
    with connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(sql, params)
        rows = []
        while True:
            if cursor.description is not None:
                rows = list(cursor.fetchall())
            if not cursor.nextset():
                return rows


class MySQLNode(BaseNode):
    def __init__(
        self,
        workspace: Workspace,
        name: str,
        password: str,
        settings: Mapping[str, object],
        flavor: Flavor,
    ) -> None:
        super().__init__(workspace, name, password)
        self.url = url_for([self.port], password, "lab", flavor.name)
        self._own_url = url_for([self.port], password, "", flavor.name)  # a test may drop `lab`
        self._flavor = flavor
        self._settings = {
            **flavor.settings,
            "port": self.port,
            "datadir": self.data,
            "socket": workspace.folder / f"{name}.sock",
            "pid_file": workspace.folder / f"{name}.pid",
            "tmpdir": workspace.new_folder(f"{name}-tmp"),
            **_checked(settings),
        }
        self._source: MySQLNode | None = None
        self._is_standby = False
        self._applier_paused = False

    def query(self, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
        return query(self.url, sql, params)

    def create(self, *, standby: bool) -> None:
        """Discard this server's data, and start it empty. A standby has yet to `follow` a primary."""
        self.kill()
        self._workspace.remove(self.data)
        self._workspace.copy_in(self._flavor.template(self._settings), self.data)
        self._is_standby, self._source, self._applier_paused = standby, None, False
        self._settings |= self._role(standby) | {self._flavor.waits_for_standby: False}
        # A server skips the events that bear its id, and it now has to replay those of its former self.
        self._settings["server_id"] = next(_server_ids)
        script = self._workspace.write(f"{self.name}.sql", _FIRST_START.format(password=self._password))
        self._start_server(f"--init-file={script}")

    def configure(self, **settings: object) -> None:
        if self.is_up:
            for name, value in _checked(settings).items():
                self._run(f"SET GLOBAL {name} = %s", (value,))
        self.configure_next_start(**settings)

    def configure_next_start(self, **settings: object) -> None:
        self._settings |= _checked(settings)

    def start(self) -> None:
        self._start_server()
        if self._is_standby:
            self._applier_paused = False
            self._run("START REPLICA" if self._source else "START REPLICA SQL_THREAD")

    def stop(self) -> None:
        if self._process and self.is_up:
            self._run(self._flavor.shutdown)
            self._process.wait()
        elif self._process:
            self._process.stop(signal.SIGTERM)

    def follow(self, primary: "MySQLNode | None") -> None:
        if self.is_up and primary:
            self._run(f"STOP REPLICA; {self._flavor.change_source}", (primary.port, self._password))
            self._run("START REPLICA IO_THREAD" if self._applier_paused else "START REPLICA")
        elif self.is_up:
            self._run("STOP REPLICA IO_THREAD")
        self._source = primary

    def pause_applier(self) -> None:
        """Go on receiving and acknowledging, but apply nothing, so that the relay log builds up."""
        self._require_standby_role()
        self._run("STOP REPLICA SQL_THREAD")
        self._applier_paused = True

    def resume_applier(self) -> None:
        self._require_standby_role()
        status = self._replica_status()
        stopped = status["IO_Running"] == status["SQL_Running"] == "No"
        if stopped and (keep := self._flavor.keep_relay_log(status)):
            self._run(*keep)
        self._run("START REPLICA SQL_THREAD")
        self._applier_paused = False
        if stopped:  # MariaDB no longer says how much there is to apply, so nobody could wait for it later
            self.wait_until_applied(status[self._flavor.received_column])

    def apply_relay_log(self) -> None:
        """Stop receiving, and wait until all that was received has been applied."""
        self.resume_applier()
        self.follow(None)
        self.wait_until_applied(self._replica_status()[self._flavor.received_column])

    def promote(self) -> None:
        self.apply_relay_log()
        self._run(f"STOP REPLICA; RESET REPLICA ALL; SET GLOBAL {self._flavor.acknowledges} = OFF")
        # This turns super_read_only off too.
        self.promoted_at = float(self._run("SET GLOBAL read_only = OFF; SELECT UNIX_TIMESTAMP(NOW(6))")[0][0])
        self._is_standby = False
        self._settings |= self._role(standby=False)

    def written(self) -> str:
        """The GTID position of its binary log."""
        return str(self._run(f"SELECT {self._flavor.written}")[0][0])

    def received(self) -> int:
        return self._flavor.count(self.written(), self._replica_status()[self._flavor.received_column])

    def wait_until_applied(self, gtids: str) -> None:
        def is_applied() -> bool:
            if self._run(f"SELECT {self._flavor.wait_for_gtids}(%s, 1)", (gtids,)) == [(0,)]:
                return True
            if error := self._replica_status()["Last_SQL_Error"]:
                raise SetupError(f"{self.name} stopped applying, and needs rejoin(): {error}")
            return False

        wait_until(is_applied, f"{self.name} to catch up", timeout=300)

    @property
    def is_receiving(self) -> bool:
        return self._is_standby and self._replica_status()["IO_Running"] == "Yes"

    def acknowledging_standbys(self) -> int:
        return int(self._run("SHOW GLOBAL STATUS LIKE %s", (self._flavor.acknowledging_standbys,))[0][1])

    def _is_writable(self) -> bool:
        return self._run("SELECT @@read_only") in ([(0,)], [("OFF",)])

    def _run(self, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
        return query(self._own_url, sql, params)

    def _replica_status(self) -> dict[str, Any]:
        """Without the prefix that the flavors spell differently."""
        with connect(self._own_url) as connection, connection.cursor(pymysql.cursors.DictCursor) as cursor:
            cursor.execute("SHOW REPLICA STATUS")
            status = cursor.fetchall()[0]
        return {re.sub("^(Slave|Replica)_", "", name): value for name, value in status.items()}

    def _require_standby_role(self) -> None:
        if not self._is_standby:
            raise UsageError(f"{self.name} is not a standby. Call cluster.rejoin(node) first.")

    def _role(self, standby: bool) -> dict[str, object]:
        return dict.fromkeys((*self._flavor.read_only, self._flavor.acknowledges), standby)

    def _start_server(self, *options: str) -> None:
        lines = [f"{name} = {_option_text(value)}\n" for name, value in self._settings.items()]
        file = self._workspace.write(f"{self.name}.cnf", "".join(["[mysqld]\n", *lines]))
        self._launch([self._flavor.server, f"--defaults-file={file}", *options], self._answers)

    def _answers(self) -> bool:
        try:
            connect(self._own_url).close()
        except pymysql.OperationalError as error:
            if error.args[0] < 2000:  # it is the server that refuses, so waiting will not help
                raise
            return False
        return True


def _checked(settings: Mapping[str, object]) -> dict[str, object]:
    for name in settings:
        if not re.fullmatch(r"[\w.-]+", name):
            raise UsageError(f"{name!r} is not the name of a setting.")
    return {name.replace("-", "_"): value for name, value in settings.items()}


def _option_text(value: object) -> str:
    if isinstance(value, bool):
        return "ON" if value else "OFF"
    return '"{}"'.format(str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
