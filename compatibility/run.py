"""Runs the frameworks' own tests with ridethrough and without, and prints each difference.

The tests come from the source distribution of the installed version. Arguments choose among:
django, psycopg, psycopg2, psycopg_async, asyncpg, and on MariaDB django_mysql, pymysql, mysqldb, aiomysql.
"""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from ridethrough.lab import Cluster, MySQLCluster

DJANGO_APPS = """transactions transaction_hooks backends basic bulk_create delete get_or_create queries
select_for_update schema migrations"""
DRIVERS = ["psycopg", "psycopg2", "psycopg_async", "asyncpg"]
MYSQL_DRIVERS = ["pymysql", "mysqldb", "aiomysql"]
HERE = Path(__file__).parent.resolve()


def source_of(package, folder):
    if not any(folder.glob(f"{package}-*")):
        options = ["--quiet", "--no-deps", "--no-binary", package, "--dest", folder]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, f"{package}=={version(package)}"], check=True
        )
        with tarfile.open(next(folder.glob(f"{package}-*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
    return next(path for path in folder.glob(f"{package}-*") if path.is_dir())


def run(command, folder, protected, log, **variables):
    environment = os.environ | variables | {"PYTHONPATH": str(HERE), "PROTECTED": "yes" * protected}
    with log.open("w") as output:
        subprocess.run([sys.executable, *command], cwd=folder, env=environment, stdout=output, stderr=output)
    return log.read_text()


def django(cluster, folder, protected, log):
    command = [
        "runtests.py",
        "--settings=django_settings",
        "--parallel=1",
        "--noinput",
        "-v2",
        *DJANGO_APPS.split(),
    ]
    output = run(command, source_of("django", folder) / "tests", protected, log, DATABASE_URL=cluster.url)
    outcomes = dict.fromkeys(re.findall(r"^test\w* \(([\w.]+)\)", output, re.MULTILINE), "passed")
    outcomes |= dict.fromkeys(
        re.findall(r"^test\w* \(([\w.]+)\)(?:\n.*)? \.\.\. skipped", output, re.MULTILINE), "skipped"
    )
    return outcomes | dict.fromkeys(
        re.findall(r"^(?:FAIL|ERROR): \w+ \(([\w.]+)\)", output, re.MULTILINE), "failed"
    )


def sqlalchemy(driver):
    def suite(cluster, folder, protected, log):
        cluster.primary.query("CREATE SCHEMA test_schema; CREATE SCHEMA test_schema_2")
        if driver in DRIVERS:
            cluster.primary.query("CREATE EXTENSION hstore")
        url = cluster.url.replace("://", f"+{driver}://", 1)
        command = [
            "-m",
            "pytest",
            "test/dialect/test_suite.py",
            "--dburi",
            url,
            "-v",
            "-p",
            "sqlalchemy_plugin",
        ]
        output = run(command, source_of("sqlalchemy", folder), protected, log, PYTHONNOUSERSITE="1")
        found = re.findall(
            r"^test/\S+?::(.+?) (?:<- \S+ )?(PASSED|FAILED|ERROR|SKIPPED)", output, re.MULTILINE
        )
        return {name: outcome.lower() for name, outcome in found}

    return suite


def new_server(suite):
    if "mysql" in suite:
        return MySQLCluster(standbys=0, flavor="mariadb", settings={"character_set_server": "utf8mb4"})
    return Cluster(standbys=0, settings={"log_line_prefix": "%a "})


def was_protected(cluster):
    if isinstance(cluster, Cluster):
        return "rt:" in cluster.primary.log()  # a failing statement is logged with our tag
    return any(b"ridethrough_slot" in log.read_bytes() for log in cluster.primary.data.glob("*.0*"))


def main():
    suites = {"django": django, "django_mysql": django}
    suites |= {driver: sqlalchemy(driver) for driver in DRIVERS + MYSQL_DRIVERS}
    folder, differences = Path(tempfile.mkdtemp(prefix="ridethrough-compatibility-")), 0
    for name in sys.argv[1:] or suites:
        outcomes = []
        for protected in (False, True):
            with new_server(name) as cluster:
                outcomes.append(suites[name](cluster, folder, protected, folder / f"{name}-{protected}.log"))
                marked = was_protected(cluster)
            assert outcomes[-1] and marked == protected, f"the suite did not run as meant; see {folder}"
        plain, ours = outcomes
        print(
            f"{name}: without {dict(Counter(plain.values()))}, with {dict(Counter(ours.values()))}",
            flush=True,
        )
        for test in sorted(plain.keys() | ours.keys()):
            if plain.get(test) != ours.get(test):
                differences += 1
                print(f"  {test}: {plain.get(test)} without, {ours.get(test)} with", flush=True)
    print(f"The logs are in {folder}.")
    return differences > 0


if __name__ == "__main__":
    sys.exit(main())
