import functools
import itertools

import pytest
from apps import APPS
from hypothesis import settings
from support import QUICK, TABLES, Awaited, Direct, with_loop

import ridethrough
from ridethrough.lab import Cluster, Relay

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_numbers = itertools.count()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if "open_db" in pyfuncitem.fixturenames:
        pyfuncitem.obj = functools.partial(with_loop, pyfuncitem.obj)
    return (yield)


@pytest.fixture(scope="session")
def server():
    """One server for all the tests that leave it running."""
    with Cluster(standbys=0, settings={"deadlock_timeout": "20ms", "wal_level": "logical"}) as cluster:
        yield cluster


@pytest.fixture
def database(server):
    name = f"test_{next(_numbers)}"
    server.primary.query(f"CREATE DATABASE {name}")
    yield name
    server.primary.query(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def direct(server, database):
    direct = Direct(server.url_via(server.primary, database=database))
    direct.query(TABLES)
    return direct


@pytest.fixture
def relay(server):
    with Relay(server.primary.port) as relay:
        yield relay


@pytest.fixture
def url(server, database, direct, relay):
    """The test's own database, through the relay."""
    return server.url_via(relay, database=database)


@pytest.fixture
def cluster(pg_cluster):
    pg_cluster.primary.query(TABLES)
    return pg_cluster


@pytest.fixture
def async_cluster():
    with Cluster(synchronous=False) as cluster:
        cluster.primary.query(TABLES)
        cluster.wait_for_standbys()
        yield cluster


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
def open_app(front_end, events):
    """Tests choose their front ends by parametrizing `front_end`."""
    opened = []

    def open_app(url, **options):
        opened.append(APPS[front_end](url, **{"policy": QUICK, "on_event": events.append} | options))
        return opened[-1]

    yield open_app
    for app in opened:
        app.close()


@pytest.fixture
def app(url, open_app):
    return open_app(url)
