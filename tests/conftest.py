import contextlib
import functools
import gc
import itertools
import os
import re
import shutil

import pytest
from apps import ALL_APPS
from hypothesis import settings
from support import QUICK, Awaited, MySQLdb, if_installed, with_loop
from systems import SYSTEMS

import ridethrough
from ridethrough.lab.binaries import MARIADB, programs_of
from ridethrough.pytest_plugin import _or_skip

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_numbers = itertools.count()

if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 8 << 30:
    os.environ.setdefault("RIDETHROUGH_SCRATCH", "/dev/shm")


_odbc = if_installed("pyodbc")
collect_ignore = (
    []
    if _odbc and (_odbc.drivers() or os.environ.get("CI"))
    else ["test_sqlserver.py", "test_odbc_addresses.py"]
)


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all that the tests have imported


def pytest_runtest_setup(item):
    if not MySQLdb and re.search(r"mysqlclient|mysqldb|(mariadb|mysql)-django", item.name):
        pytest.skip("mysqlclient is not installed")
    if "mariadb" in item.name:
        _or_skip(lambda: programs_of(MARIADB))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if "open_db" in pyfuncitem.fixturenames:
        pyfuncitem.obj = functools.partial(with_loop, pyfuncitem.obj)
    return (yield)


@pytest.fixture
def system_name():
    """Tests choose other databases by parametrizing this."""
    return "postgresql"


@pytest.fixture
def system(system_name):
    return SYSTEMS[system_name]


@pytest.fixture(scope="session")
def servers():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda system: stack.enter_context(system.new_server()))


@pytest.fixture
def server(servers, system):
    """One server of each kind, for all the tests that leave it running."""
    return servers(system)


@pytest.fixture
def database(server, system):
    name = f"test_{next(_numbers)}"
    server.primary.query(system.create_database(server, name))
    yield name
    server.primary.query(system.drop_database.format(name))


@pytest.fixture
def direct(server, database, system):
    direct = system.direct(server.url_via(server.primary, database=database))
    direct.query(system.tables)
    return direct


@pytest.fixture
def relay(server, direct):
    with server.relay() as relay:
        yield relay


@pytest.fixture
def url(server, database, direct, relay):
    """The test's own database, through the relay."""
    return server.url_via(relay, database=database)


@pytest.fixture
def cluster(request, system):
    # The plugin's own, where its other fixtures may be built on it.
    name = "pg_cluster" if system.name == "postgresql" else None
    with contextlib.nullcontext(request.getfixturevalue(name)) if name else system.new_cluster() as cluster:
        cluster.primary.query(system.tables)
        yield cluster


@pytest.fixture(scope="session")
def replicated_servers():
    def start(system):
        cluster = stack.enter_context(system.new_cluster())
        cluster.primary.query(system.tables)
        cluster.wait_for_standbys()
        return cluster

    with contextlib.ExitStack() as stack:
        yield functools.cache(start)


@pytest.fixture
def standby(replicated_servers, system):
    """One of each kind, for all the tests that only read from it."""
    return replicated_servers(system).standbys[0]


@pytest.fixture
def async_cluster(system):
    with system.new_cluster(synchronous=False) as cluster:
        cluster.primary.query(system.tables)
        cluster.wait_for_standbys()
        yield cluster


@pytest.fixture(autouse=True)
def the_patrol_never_fails(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "patrol failed" in record.getMessage()]


@pytest.fixture
def events():
    return []


@pytest.fixture(params=["blocking", "asyncio"])
def open_db(request, events):
    opened = []

    def open_db(url, **options):
        options = {"policy": QUICK, "on_event": events.append} | options
        if request.param == "blocking":
            opened.append(ridethrough.Database(url, **options))
        else:
            opened.append(Awaited(ridethrough.AsyncDatabase(url, **options)))
        return opened[-1]

    yield open_db
    for db in opened:
        with_loop(db.close)


@pytest.fixture
def db(open_db, url):
    return open_db(url)


@pytest.fixture
def open_app(front_end, events, system):
    """Tests choose their front ends by parametrizing `front_end`."""
    opened = []

    def open_app(url, **options):
        opened.append(ALL_APPS[front_end](url, **{"policy": QUICK, "on_event": events.append} | options))
        opened[-1].system = system
        return opened[-1]

    yield open_app
    for app in opened:
        app.close()


@pytest.fixture
def app(url, open_app):
    return open_app(url)
