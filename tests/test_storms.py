import asyncio
import subprocess
import sys

import psycopg
from support import INSERT, TABLES, in_thread, items

from ridethrough import AsyncDatabase, Database, RetryPolicy
from ridethrough.lab import Cluster, wait_until

PATIENT = RetryPolicy(timeout=150)


def test_500_waiting_callers_share_one_prober(cluster):
    dead, standby = (cluster.relay(node) for node in cluster.nodes)
    cluster.primary.kill()

    async def main():
        async with AsyncDatabase(cluster.url_via(dead, standby), policy=PATIENT) as db:
            calls = asyncio.gather(*(db.execute(INSERT, (str(n),)) for n in range(500)))
            await asyncio.to_thread(wait_until, lambda: standby.round_trips > 200 and dead.connections > 10)
            assert db.stats()["waiting"] == 500
            # The standby is asked on a kept connection, more often than the dead host is dialled.
            assert dead.connections < standby.round_trips and standby.connections < 10
            await asyncio.to_thread(cluster.promote)
            await calls

    asyncio.run(main())
    assert len(set(items(cluster.primary))) == 500
    assert standby.connections < 25


def test_databases_on_one_cluster_share_a_gate(url):
    with Database(url) as first, Database(url, pool_size=3) as second:
        assert first._core.client.gate is second._core.client.gate


def test_too_many_connections_is_waited_out(open_db):
    with Cluster(standbys=0, settings={"max_connections": 5, "superuser_reserved_connections": 0}) as cluster:
        cluster.primary.query(TABLES)
        wait_until(lambda: cluster.primary.value("SELECT sum(numbackends) FROM pg_stat_database") == 1)
        hogs = [psycopg.connect(cluster.url) for _ in range(5)]
        db = open_db(cluster.url, policy=RetryPolicy(max_retries=0))
        calls = [in_thread(db.execute, INSERT, (str(n),)) for n in range(30)]
        wait_until(lambda: "too many clients" in cluster.primary.log())
        hogs.pop().close()  # one connection must do for all
        for call in calls:
            call.result()
        assert hogs[0].execute("SELECT count(*) FROM orders").fetchone() == (30,)
        for hog in hogs:
            hog.close()


def test_20_processes_coming_back_together_fit_the_server(cluster):
    program = f"""
import logging, sys, time, ridethrough
from concurrent.futures import ThreadPoolExecutor
logging.disable()
db = ridethrough.Database(sys.argv[1], policy=ridethrough.RetryPolicy(timeout=150))
with ThreadPoolExecutor(25) as threads:
    calls = [threads.submit(db.execute, {INSERT!r}, ("tea",)) for _ in range(25)]
    while db.stats()["waiting"] < 25:
        time.sleep(0.01)
    print("waiting", flush=True)
    for call in calls:
        call.result()
print(db.stats()["connections"], flush=True)
sys.stdin.read()
"""
    cluster.primary.kill()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", program, cluster.url], **pipes) for _ in range(20)]
    try:
        assert {child.stdout.readline() for child in children} == {"waiting\n"}
        cluster.promote()
        connections = [int(child.stdout.readline()) for child in children]
    finally:
        for child in children:
            child.kill()
            child.communicate()
    assert "too many clients" not in cluster.primary.log(), connections
    assert len(items(cluster.primary)) == 500
