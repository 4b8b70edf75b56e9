"""Finding PostgreSQL's programs, or fetching conda-forge's build."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from glob import glob
from pathlib import Path

from ridethrough.errors import SetupError
from ridethrough.lab.processes import can_run

_OLDEST = 13
_USUAL_PLACES = ["/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql@*/bin"]


@cache
def postgresql_bin() -> Path:
    """The folder with `postgres` and `initdb`. RIDETHROUGH_PG_BIN names one, or says `fetch`."""
    chosen = os.environ.get("RIDETHROUGH_PG_BIN")
    if chosen and chosen != "fetch":
        if not _is_usable(Path(chosen)):
            raise SetupError(
                f"RIDETHROUGH_PG_BIN must be a folder with PostgreSQL {_OLDEST} or later, open to all."
            )
        return Path(chosen)
    return (None if chosen else next(filter(_is_usable, _installed()), None)) or _fetch()


def _installed() -> Iterator[Path]:
    if on_path := shutil.which("postgres"):
        yield Path(on_path).resolve().parent
    for pattern in _USUAL_PLACES:
        yield from map(Path, sorted(glob(pattern), reverse=True))


def _is_usable(folder: Path) -> bool:
    if not all(can_run(folder / program) for program in ("postgres", "initdb", "pg_basebackup")):
        return False
    version = re.search(r"\d+", subprocess.check_output([folder / "postgres", "--version"], text=True))
    return bool(version and int(version.group()) >= _OLDEST)


def _cache_folder() -> Path:
    if chosen := os.environ.get("RIDETHROUGH_CACHE"):
        return Path(chosen)
    if os.geteuid() == 0:  # the user that runs the servers cannot read root's home
        return Path("/var/cache/ridethrough")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ridethrough"


def _fetch() -> Path:
    folder = _cache_folder()
    prefix, complete = folder / "postgresql", folder / "postgresql.complete"
    umask = os.umask(0o022)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists() or not prefix.exists():
                print(f"Fetching PostgreSQL from conda-forge into {prefix} ...", file=sys.stderr)
                with ThreadPoolExecutor() as thread:  # the caller may have a running event loop
                    thread.submit(asyncio.run, _install(prefix, folder / "packages")).result()
                complete.touch()
    finally:
        os.umask(umask)
    return prefix / "bin"


async def _install(prefix: Path, packages: Path) -> None:
    import rattler

    try:
        records = await rattler.solve(
            ["conda-forge"],
            [f"postgresql>={_OLDEST}"],
            gateway=rattler.Gateway(cache_dir=packages / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=packages, show_progress=True)
    except Exception as error:
        raise SetupError(
            f"PostgreSQL could not be fetched ({error}). Install it with your package manager."
        ) from error
