"""The HTML report of a real drill, in a real browser."""

import os
import shutil
import subprocess
import sys

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from ridethrough.lab import Cluster, MissingProgram, wait_until
from ridethrough.pytest_plugin import _or_skip

HOSTILE = "<script>document.title = 1</script><img src=x> [bold] " + "w" * 200
REJECT_ONE = f"""
CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE '{HOSTILE}'; END $$;
CREATE SEQUENCE tries;
CREATE TRIGGER reject BEFORE INSERT ON {{}}
FOR EACH ROW WHEN (nextval('tries') = 1) EXECUTE FUNCTION reject()"""
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync""".split()  # noqa: SIM905


def program(name):
    if path := shutil.which(name):
        return path
    raise MissingProgram(f"{name} is missing. Install chromium and chromium-driver.")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = _or_skip(lambda: program("chromium"))
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    service = webdriver.ChromeService(_or_skip(lambda: program("chromedriver")))
    with webdriver.Chrome(options, service) as browser:
        yield browser


@pytest.fixture(scope="module")
def drilled(tmp_path_factory):
    """A failover in which the server rejects one order, and the command then complains, both in HTML."""
    folder = tmp_path_factory.mktemp("page")
    command = f"touch go; until test -e done; do sleep 0.05; done; echo '{HOSTILE}'; false"
    with Cluster() as cluster:
        options = ["--url", cluster.url, "--fail-with", command, "--yes", "--observe=1", "--html=report.html"]
        with subprocess.Popen(
            [sys.executable, "-m", "ridethrough", "drill", *options],
            cwd=folder,
            stdout=subprocess.PIPE,
            text=True,
        ) as drill:
            try:
                wait_until((folder / "go").exists)
                table = cluster.primary.value("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
                cluster.primary.query(REJECT_ONE.format(table))
                wait_until(lambda: cluster.primary.value("SELECT last_value > 1 FROM tries"))
                cluster.fail_over()
            finally:
                (folder / "done").touch()
            return folder / "report.html", drill.communicate()[0], [node.port for node in cluster.nodes]


def texts(browser, selector):
    return [element.text for element in browser.find_elements(By.CSS_SELECTOR, selector)]


@pytest.mark.parametrize("width", [360, 1280])
def test_the_report_answers_at_a_glance_and_errors_stay_text(browser, drilled, width):
    page, printed, ports = drilled
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(page.as_uri())

    assert browser.title == "Failover drill: failed" and texts(browser, "script, img") == []
    assert texts(browser, "h1") == ["Failed The failover command ended with status 1."]
    assert HOSTILE not in texts(browser, ".problems")[0] and HOSTILE in texts(browser, ".errors code")[0]
    assert printed.count(HOSTILE) == 1
    assert texts(browser, ".figure")[1:] == ["0", "1", "0"]

    assert [name.split()[0] for name in texts(browser, ".name")] == [
        "ridethrough",
        *(f"127.0.0.1:{port}" for port in ports),
    ]
    assert texts(browser, ".mark span") == ["command", "promoted"]
    assert len(texts(browser, "rect.failed")) == 1 and len(texts(browser, "rect")) > 10
    promotion, new_primary = (
        browser.find_element(By.CSS_SELECTOR, selector).rect["x"]
        for selector in (".promotion", ".track .standby + div")
    )
    assert promotion == pytest.approx(new_primary, abs=2)

    run = browser.execute_script
    assert run("return document.documentElement.scrollWidth") <= width
    assert run("return document.querySelector('.answers').getBoundingClientRect().bottom") < 800
    assert run("return performance.getEntriesByType('resource')") == []
