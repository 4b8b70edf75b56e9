"""Ends the lab's servers and removes their folders, however the process that started them ends.

It runs as a script. It reads `+pid 123`, `-pid 123` and `+dir /path` lines until its input closes.
"""

import contextlib
import ctypes
import shutil
import sys
from pathlib import Path

import psutil


def family(root: psutil.Process) -> list[psutil.Process]:
    """The process and its descendants, all suspended so that none can start another."""
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        root.suspend()
        found = [root, *root.children(recursive=True)]
    for process in found:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    return found


def kill(root: psutil.Process) -> list[psutil.Process]:
    # One by one: each PostgreSQL backend leads a process group of its own.
    members = family(root)
    for process in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return members


def kill_server(pid_file: Path) -> list[psutil.Process]:
    """Kill the PostgreSQL server that wrote this file, unless its pid has gone to another process."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        server = psutil.Process(int(pid_file.read_text().partition("\n")[0]))
        if str(pid_file.parent) in server.cmdline():
            return kill(server)
    return []


def remove(folder: Path) -> None:
    """Remove a folder, with any server that still runs in it and that server's shared memory."""
    for lock_file in folder.rglob("postmaster.pid"):
        kill_server(lock_file)
        with contextlib.suppress(OSError, IndexError, ValueError):
            segment = int(lock_file.read_text().splitlines()[6].split()[1])
            ctypes.CDLL(None).shmctl(segment, 0, None)  # IPC_RMID
    shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    processes: dict[str, psutil.Process] = {}
    folders = []
    for line in sys.stdin:
        order, _, name = line.rstrip("\n").partition(" ")
        if order == "+pid":
            with contextlib.suppress(psutil.NoSuchProcess):
                processes[name] = psutil.Process(int(name))
        elif order == "-pid":
            processes.pop(name, None)
        else:
            folders.append(Path(name))
    for process in processes.values():
        kill(process)
    for folder in folders:
        remove(folder)


if __name__ == "__main__":
    main()
