"""Fixtures that put an application through a real failover. pytest loads this wherever ridethrough is."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import pytest

if TYPE_CHECKING:  # the lab's dependencies are needed only by tests that use it
    from ridethrough.lab import Cluster, HAProxy, MySQLCluster, Patroni, PgBouncer, Relay

T = TypeVar("T")


def _or_skip(start: Callable[[], T]) -> T:
    from ridethrough.lab import MissingProgram

    try:
        return start()
    except MissingProgram as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


@pytest.fixture
def pg_cluster() -> Iterator["Cluster"]:
    """A new PostgreSQL primary with one synchronous standby."""
    from ridethrough.lab import Cluster

    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def pg_relay(pg_cluster: "Cluster") -> "Relay":
    """A fault relay in front of the primary. Connect to `pg_cluster.url_via(pg_relay)`."""
    return pg_cluster.relay()


@pytest.fixture
def pg_bouncer(pg_cluster: "Cluster") -> Iterator["PgBouncer"]:
    """PgBouncer in transaction mode, in front of the primary."""
    from ridethrough.lab import PgBouncer

    with _or_skip(lambda: PgBouncer(pg_cluster)) as bouncer:
        yield bouncer


@pytest.fixture
def pg_patroni() -> Iterator["Patroni"]:
    """Three Patroni members on etcd."""
    from ridethrough.lab import Patroni

    with _or_skip(Patroni) as patroni:
        yield patroni


@pytest.fixture
def pg_haproxy(pg_patroni: "Patroni") -> Iterator["HAProxy"]:
    """HAProxy, routing to the Patroni leader."""
    from ridethrough.lab import HAProxy

    with _or_skip(lambda: HAProxy(pg_patroni)) as proxy:
        yield proxy


@pytest.fixture
def mysql_cluster() -> Iterator["MySQLCluster"]:
    """A new MariaDB or MySQL primary with one semi-synchronous standby."""
    from ridethrough.lab import MySQLCluster

    with _or_skip(MySQLCluster) as cluster:
        yield cluster


@pytest.fixture
def mysql_relay(mysql_cluster: "MySQLCluster") -> "Relay":
    """A fault relay in front of the primary. Connect to `mysql_cluster.url_via(mysql_relay)`."""
    return mysql_cluster.relay()
