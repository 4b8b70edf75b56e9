"""What one server of any database can be put through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from ridethrough.lab.processes import Process, Workspace


def addresses(ports: list[int]) -> str:
    return ",".join(f"127.0.0.1:{port}" for port in ports)


class BaseNode(ABC):
    url: str

    def __init__(self, workspace: Workspace, name: str, password: str) -> None:
        self.name = name
        self.port = workspace.new_port()
        self.data = workspace.folder / name
        self.promoted_at: float | None = None
        """When this server became writable, as seconds since the epoch, to within about a millisecond."""
        self._workspace = workspace
        self._password = password
        self._process: Process | None = None
        self._frozen = False

    def __repr__(self) -> str:
        return f"<Node {self.name} on port {self.port}>"

    @property
    def is_up(self) -> bool:
        return self._process is not None and self._process.is_running and not self._frozen

    @property
    def is_primary(self) -> bool:
        """Whether it is up and takes writes, as a revived former primary does too."""
        return self.is_up and self._is_writable()

    def value(self, sql: str, params: Any = None) -> Any:
        return self.query(sql, params)[0][0]

    def log(self) -> str:
        assert self._process
        return self._process.log.read_text(errors="replace")

    def kill(self) -> None:
        """SIGKILL for the server and all its backends."""
        if self._process:
            self._process.kill()

    def restart(self) -> None:
        """A crash, then recovery."""
        self.kill()
        self.start()

    def freeze(self) -> None:
        """Suspend every process. Connections stay open, and nothing answers."""
        assert self._process
        self._process.freeze()
        self._frozen = True

    def thaw(self) -> None:
        assert self._process
        self._process.thaw()
        self._frozen = False

    @abstractmethod
    def query(self, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
        """Run SQL on a plain connection of its own, with no retry."""

    @abstractmethod
    def configure(self, **settings: object) -> None:
        """Change settings for new connections, and keep them over restarts."""

    @abstractmethod
    def start(self) -> None:
        """Start it in the role it last had. A former primary comes back writable."""

    @abstractmethod
    def stop(self) -> None:
        """A clean shutdown."""

    @abstractmethod
    def promote(self) -> None:
        """Promote this server alone. The cluster's `promote` also makes the other standbys follow it."""

    @abstractmethod
    def follow(self, primary: Self | None) -> None:
        """Receive from this primary, or from none."""

    @abstractmethod
    def received(self) -> int:
        """How much this standby has received, on a scale that it shares with the other standbys."""

    @abstractmethod
    def _is_writable(self) -> bool: ...

    def _launch(self, command: Sequence[str | Path], is_ready: Callable[[], bool]) -> None:
        self._frozen = False
        self._process = self._workspace.launch(self.name, command)
        self._process.wait_until(is_ready, f"{self.name} to start")
