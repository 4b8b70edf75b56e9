"""Finding a server's programs, or fetching conda-forge's build."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from glob import glob
from pathlib import Path

from ridethrough.errors import SetupError
from ridethrough.lab.processes import MissingProgram, can_run


@dataclass(frozen=True)
class Distribution:
    title: str
    variable: str
    """Names a folder with the programs, or says `fetch`."""
    programs: tuple[str, ...]
    """The server comes first."""
    oldest: int
    usual_places: tuple[str, ...]
    conda_package: str | None = None
    debian_package: str = ""

    def installed(self) -> Path | None:
        chosen = os.environ.get(self.variable)
        if chosen == "fetch":
            return None
        if chosen and not self._is_usable(Path(chosen)):
            raise SetupError(
                f"{self.variable} must be a folder with {self.title} {self.oldest} or later, open to all."
            )
        return Path(chosen) if chosen else next(filter(self._is_usable, self._candidates()), None)

    def version(self, folder: Path) -> str:
        """Such as "MariaDB 10.11.6". It is the program that says, as MariaDB also installs a `mysqld`."""
        banner = _banner(folder / self.programs[0])
        number = re.search(r"(?:\)|Ver) (\d+(\.\d+)*)", banner)
        return f"{'MariaDB' if 'MariaDB' in banner else self.title} {number[1] if number else 0}"

    def _candidates(self) -> Iterator[Path]:
        if on_path := shutil.which(self.programs[0]):
            yield Path(on_path).resolve().parent
        for pattern in self.usual_places:
            yield from map(Path, sorted(glob(pattern), reverse=True))

    def _is_usable(self, folder: Path) -> bool:
        if not all(can_run(folder / program) for program in self.programs):
            return False
        title, number = self.version(folder).split()
        return title == self.title and int(number.split(".")[0]) >= self.oldest


POSTGRESQL = Distribution(
    "PostgreSQL",
    "RIDETHROUGH_PG_BIN",
    ("postgres", "initdb", "pg_basebackup", "pg_resetwal"),
    13,
    ("/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql@*/bin"),
    conda_package="postgresql",
)
MYSQL = Distribution(
    "MySQL",
    "RIDETHROUGH_MYSQL_BIN",
    ("mysqld",),
    8,
    ("/usr/sbin", "/usr/local/mysql/bin", "/opt/homebrew/opt/mysql*/bin"),
    conda_package="mysql-server",
)
MARIADB = Distribution(
    "MariaDB",
    "RIDETHROUGH_MARIADB_BIN",
    ("mariadbd",),
    10,
    ("/usr/sbin", "/opt/homebrew/opt/mariadb*/bin"),
    debian_package="mariadb-server",
)


@cache
def programs_of(distribution: Distribution) -> Path:
    """The folder with its programs."""
    return distribution.installed() or _fetch(distribution)


def version_of(distribution: Distribution) -> str:
    return distribution.version(programs_of(distribution))


def postgresql_bin() -> Path:
    return programs_of(POSTGRESQL)


@cache
def _banner(server: Path) -> str:
    return subprocess.check_output([server, "--version"], text=True)


def _cache_folder() -> Path:
    if chosen := os.environ.get("RIDETHROUGH_CACHE"):
        return Path(chosen)
    if os.geteuid() == 0:  # the user that runs the servers cannot read root's home
        return Path("/var/cache/ridethrough")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ridethrough"


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """A folder in the cache, which `make` fills once, however many programs ask for it together."""
    folder = _cache_folder()
    path, complete = folder / name, folder / f"{name}.complete"
    if complete.exists() and path.exists():
        return path
    umask = os.umask(0o022)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists() or not path.exists():
                complete.unlink(missing_ok=True)
                make(path)
                complete.touch()
    finally:
        os.umask(umask)
    return path


def _fetch(distribution: Distribution) -> Path:
    if not distribution.conda_package:
        raise MissingProgram(f"{distribution.title} is missing. Install {distribution.debian_package}.")

    def fetch(prefix: Path) -> None:
        print(f"Fetching {distribution.title} from conda-forge into {prefix} ...", file=sys.stderr)
        with ThreadPoolExecutor() as thread:  # the caller may have a running event loop
            thread.submit(asyncio.run, _install(distribution, prefix, prefix.parent / "packages")).result()

    return cached(distribution.title.lower(), fetch) / "bin"


async def _install(distribution: Distribution, prefix: Path, packages: Path) -> None:
    import rattler

    try:
        records = await rattler.solve(
            ["conda-forge"],
            [f"{distribution.conda_package}>={distribution.oldest}"],
            gateway=rattler.Gateway(cache_dir=packages / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=packages, show_progress=True)
    except Exception as error:
        raise SetupError(
            f"{distribution.title} could not be fetched ({error}). Install it with your package manager."
        ) from error
