"""Each page's examples run in order, as one program."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: program
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (program := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


@pytest.mark.parametrize(
    ("page", "system_name"), [(page, "mariadb" if page == "mysql.md" else "postgresql") for page in PAGES]
)
def test_the_examples_run(page, direct, tmp_path):
    (example := tmp_path / "test_example.py").write_text(PAGES[page])
    runner = ["-m", "pytest", "-q"] if "def test_" in PAGES[page] else []
    environment = os.environ | {"DATABASE_URL": direct.url, "MYSQL_URL": direct.url}
    done = subprocess.run(
        [sys.executable, *runner, example], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_readmes_example_needs_no_server(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "DATABASE_URL"}
    done = subprocess.run(
        [sys.executable, "-c", PAGES["README.md"]], env=environment, cwd=tmp_path, capture_output=True
    )
    assert done.stdout == b"receipt for tea\n", done.stderr


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") for heading in headings}

    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    modules = ("ridethrough", "ridethrough.sqlalchemy", "ridethrough.django")
    names = [name for module in modules for name in importlib.import_module(module).__all__]
    assert [name for name in names if not re.search(rf"`@?{name}\b", reference)] == []


def test_importing_loads_no_driver_or_framework():
    heavy = "psycopg psycopg2 asyncpg pymysql MySQLdb aiomysql pyodbc sqlite3 sqlalchemy django opentelemetry"
    program = f"import sys, ridethrough; print(*set({heavy.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
