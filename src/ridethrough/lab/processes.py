"""Running servers as a user that they accept, and leaving nothing behind."""

import contextlib
import os
import pwd
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from ridethrough.errors import SetupError
from ridethrough.lab import guardian

T = TypeVar("T")

_reserved_ports: list[socket.socket] = []


class MissingProgram(SetupError):
    """A program that the lab needs is not installed. The message names its package."""


def wait_until(condition: Callable[[], T | None], what: str = "a condition", timeout: float = 60.0) -> T:
    """Poll until the condition gives a true value, and return it."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(f"Waited {timeout:g} s for {what}.")
        time.sleep(
            min(0.005 + waited / 5, 0.05)
        )  # asking a server takes a login, which slows what is awaited
    return result


def free_port() -> int:
    """A port below the range for outgoing connections, so that it stays free while its server is down."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        claim = socket.socket(type=socket.SOCK_DGRAM)  # tells other labs on this machine that it is taken
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _reserved_ports.append(claim)
            return port


def release_port(port: int) -> None:
    for claim in [claim for claim in _reserved_ports if claim.getsockname()[1] == port]:
        _reserved_ports.remove(claim)
        claim.close()


def find_program(name: str, package: str) -> str:
    for folder in [*os.get_exec_path(), "/usr/sbin"]:
        if (path := shutil.which(name, path=folder)) and can_run(path):
            return path
    raise MissingProgram(
        f"{name} is missing, or the user that runs the servers cannot run it. Install {package}."
    )


def can_run(program: str | Path) -> bool:
    try:
        flag = "-v" if Path(program).name == "haproxy" else "--version"
        return subprocess.run([program, flag], capture_output=True, **_as_server_user()).returncode == 0
    except OSError:
        return False


def run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None, stdin: str = "") -> None:
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, **_as_server_user(environment)
    )
    if done.returncode:
        raise SetupError(f"{Path(command[0]).name} failed: {(done.stderr or done.stdout).strip()}")


class Workspace:
    """A folder, and the ports and servers that go when it is closed."""

    def __init__(self) -> None:
        # Root's own TMPDIR may be closed to the user that runs the servers.
        parent = os.environ.get("RIDETHROUGH_SCRATCH") or ("/tmp" if os.geteuid() == 0 else None)
        self.folder = Path(tempfile.mkdtemp(prefix="ridethrough-", dir=parent))
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(guardian.remove, self.folder)
        _tell_guardian(f"+dir {self.folder}")
        _hand_over(self.folder)

    def new_port(self) -> int:
        port = free_port()
        self._cleanup.callback(release_port, port)
        return port

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o600)
        _hand_over(path)
        return path

    def new_folder(self, name: str) -> Path:
        path = self.folder / name
        path.mkdir()
        _hand_over(path)
        return path

    def copy_in(self, source: Path, folder: Path) -> None:
        shutil.copytree(source, folder)
        _hand_over(folder, *folder.rglob("*"))

    def launch(self, name: str, command: Sequence[str | Path]) -> "Process":
        process = Process(command, self.folder / f"{name}.log")
        self._cleanup.callback(process.kill)
        return process

    def remove(self, folder: Path) -> None:
        guardian.remove(folder)

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Process:
    def __init__(self, command: Sequence[str | Path], log: Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **_as_server_user(),
            )
        _tell_guardian(f"+pid {self._popen.pid}")
        self._root = psutil.Process(self._popen.pid)
        self._frozen: list[psutil.Process] = []
        self._pid_files: list[Path] = []

    @property
    def is_running(self) -> bool:
        return self._popen.poll() is None

    def adopt(self, pid_file: Path) -> None:
        """Count as part of this process the server that it starts and lets go of."""
        self._pid_files.append(pid_file)

    def signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        wait_until(lambda: condition() or not self.is_running, what, timeout=120)
        if not self.is_running:
            raise SetupError(
                f"Waiting for {what}, the server ended:\n{self.log.read_text(errors='replace')[-2000:]}"
            )

    def stop(self, signal: int) -> None:
        self.signal(signal)
        self.wait()

    def wait(self) -> None:
        """For a server that has been told to shut down."""
        self._popen.wait(timeout=60)
        self.kill()

    def kill(self) -> None:
        members = guardian.kill(self._root)
        for pid_file in self._pid_files:
            members += guardian.kill_server(pid_file)
        self._popen.wait()
        wait_until(lambda: not any(map(_is_alive, members)), "killed processes to end")
        _tell_guardian(f"-pid {self._popen.pid}")

    def freeze(self) -> None:
        self._frozen = guardian.family(self._root)

    def thaw(self) -> None:
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _as_server_user(environment: Mapping[str, str] | None = None) -> dict[str, Any]:
    """PostgreSQL refuses to run as root. The caller's PG* variables must not steer the lab's servers."""
    options: dict[str, Any] = {
        "cwd": "/",
        "env": {"PATH": os.environ.get("PATH", os.defpath), **(environment or {})},
    }
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    return options


def _hand_over(*paths: Path) -> None:
    if "user" in (options := _as_server_user()):
        for path in paths:
            os.chown(path, options["user"], options["group"])


@cache
def _guardian() -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", guardian.__file__]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, bufsize=0, start_new_session=True
    )


def _tell_guardian(order: str) -> None:
    pipe = _guardian().stdin
    assert pipe
    pipe.write(os.fsencode(order) + b"\n")
