"""The proxies that users put in front of PostgreSQL."""

import signal
import socket
from collections.abc import Mapping

from ridethrough.lab.cluster import Cluster
from ridethrough.lab.patroni import Patroni
from ridethrough.lab.processes import Workspace, find_program


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class HAProxy(Workspace):
    """Sends connections to whichever Patroni member answers 200 on /primary."""

    def __init__(self, patroni: Patroni) -> None:
        program = find_program("haproxy", "haproxy")
        super().__init__()
        with self.closing_on_error():
            self.port = self.new_port()
            self.url = patroni.url_via(self)
            lines = [
                "global",
                "maxconn 500",
                "listen primary",
                f"bind 127.0.0.1:{self.port}",
                "timeout connect 2s",
                "timeout client 30m",
                "timeout server 30m",
                "option httpchk GET /primary",
                "default-server inter 500ms fall 2 rise 1 on-marked-down shutdown-sessions",
                *(f"server {m.name} 127.0.0.1:{m.port} check port {m.api_port}" for m in patroni.members),
            ]
            process = self.launch(
                "haproxy", [program, "-db", "-f", self.write("haproxy.cfg", "\n".join(lines) + "\n")]
            )
            process.wait_until(lambda: _listens(self.port), "HAProxy to listen")


class PgBouncer(Workspace):
    """In transaction mode, in front of the cluster's primary or of the port given as `target`."""

    def __init__(
        self, cluster: Cluster, target: int | None = None, settings: Mapping[str, object] | None = None
    ) -> None:
        program = find_program("pgbouncer", "pgbouncer")
        super().__init__()
        with self.closing_on_error():
            self.port = self.new_port()
            self.url = cluster.url_via(self)
            self._settings = {
                "listen_addr": "127.0.0.1",
                "listen_port": self.port,
                "unix_socket_dir": "",
                "pool_mode": "transaction",
                "auth_type": "scram-sha-256",
                "auth_file": self.write("users.txt", f'"postgres" "{cluster.password}"\n'),
                "server_login_retry": 1,
                **(settings or {}),
            }
            self._write_settings(target or cluster.primary.port)
            self._process = self.launch("pgbouncer", [program, self.folder / "pgbouncer.ini"])
            self._process.wait_until(lambda: _listens(self.port), "PgBouncer to listen")

    def point_to(self, target: int) -> None:
        """Reload with another server, as a failover script does. Clients stay connected."""
        self._write_settings(target)
        self._process.signal(signal.SIGHUP)

    def _write_settings(self, target: int) -> None:
        settings = "".join(f"{key} = {value}\n" for key, value in self._settings.items())
        self.write("pgbouncer.ini", f"[databases]\n* = host=127.0.0.1 port={target}\n[pgbouncer]\n{settings}")
