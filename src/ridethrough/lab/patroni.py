"""A Patroni cluster on etcd, which fails over by itself."""

import contextlib
import json
import secrets
import signal
import urllib.request
from typing import Any

from ridethrough.lab.binaries import postgresql_bin
from ridethrough.lab.node import SETTINGS, query, url_for
from ridethrough.lab.processes import Workspace, find_program, wait_until

_LOOPBACK_ONLY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _ask(port: int, path: str, body: object = None) -> bytes | None:
    data = None if body is None else json.dumps(body).encode()
    with (
        contextlib.suppress(OSError),
        _LOOPBACK_ONLY.open(f"http://127.0.0.1:{port}{path}", data, 60) as reply,
    ):
        return bytes(reply.read())
    return None


class Member:
    """One Patroni and the PostgreSQL server that it runs."""

    def __init__(self, cluster: "Patroni", name: str) -> None:
        self.name = name
        self.port, self.api_port = cluster.new_port(), cluster.new_port()
        self.url = cluster.url_via(self)
        self._cluster = cluster
        self._data = cluster.folder / name

    def start(self) -> None:
        cluster = self._cluster
        settings = cluster.write(f"{self.name}.yml", json.dumps(self._settings()))  # JSON is YAML
        self._process = cluster.launch(self.name, [cluster.program, settings])
        self._process.adopt(self._data / "postmaster.pid")
        self._process.wait_until(lambda: _ask(self.api_port, "/health"), f"{self.name} to start")

    def kill(self) -> None:
        """As when the machine dies. The others take over once the leader's key expires, after about 20 s."""
        self._process.kill()

    def stop(self) -> None:
        self._process.stop(signal.SIGTERM)

    def query(self, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
        return query(self.url, sql, params)

    def _settings(self) -> dict[str, object]:
        cluster = self._cluster
        login = {"username": "postgres", "password": cluster.password}
        api, address = f"127.0.0.1:{self.api_port}", f"127.0.0.1:{self.port}"
        return {
            "scope": "lab",
            "name": self.name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"host": f"127.0.0.1:{cluster.etcd_port}"},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "dcs": {"ttl": 20, "loop_wait": 1, "retry_timeout": 5, "synchronous_mode": True},
                "initdb": ["no-sync", {"locale": "C"}, {"encoding": "UTF8"}],
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "data_dir": str(self._data),
                "bin_dir": str(postgresql_bin()),
                "pgpass": str(cluster.folder / f"{self.name}.pgpass"),
                "authentication": {"superuser": login, "replication": login | {"username": "replicator"}},
                "pg_hba": [f"host {what} all 127.0.0.1/32 scram-sha-256" for what in ("all", "replication")],
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
                "parameters": SETTINGS,
            },
        }


class Patroni(Workspace):
    """Three members in synchronous mode, and one etcd. Running when it is made."""

    def __init__(self, members: int = 3) -> None:
        self.program = find_program("patroni", "patroni and python3-etcd")
        etcd = find_program("etcd", "etcd-server")
        super().__init__()
        self.password = secrets.token_hex(12)
        with self.closing_on_error():
            self.etcd_port = self.new_port()
            self._start_etcd(etcd)
            self.members = [Member(self, f"member{n + 1}") for n in range(members)]
            for member in self.members:
                member.start()
            self.wait_for_synchronous_standby()

    @property
    def url(self) -> str:
        return self.url_via(*self.members)

    def url_via(self, *hosts: Any) -> str:
        return url_for([host.port for host in hosts], self.password)

    def leader(self) -> Member:
        """The leader, once there is one."""
        return wait_until(lambda: self._answering("/primary"), "a leader", timeout=120)

    def wait_for_synchronous_standby(self) -> Member:
        leading = self.leader()
        wait_until(
            lambda: leading.query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"), "replication"
        )
        return wait_until(lambda: self._answering("/sync"), "a synchronous standby")

    def switch_over(self) -> Member:
        leader, candidate = self.leader(), self.wait_for_synchronous_standby()
        _ask(leader.api_port, "/switchover", {"leader": leader.name, "candidate": candidate.name})
        wait_until(lambda: self.leader() is candidate, "the switchover")
        return candidate

    def _answering(self, path: str) -> Member | None:
        return next((member for member in self.members if _ask(member.api_port, path)), None)

    def _start_etcd(self, program: str) -> None:
        clients, peers = (f"http://127.0.0.1:{port}" for port in (self.etcd_port, self.new_port()))
        options = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        process = self.launch("etcd", [program, *(f"--{key}={value}" for key, value in options.items())])
        process.wait_until(lambda: _ask(self.etcd_port, "/health"), "etcd to start")
