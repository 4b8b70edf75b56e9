"""Against DBOS and the retry libraries, and against itself with more callers. Arguments filter the rows."""

import asyncio
import logging
import time
import tracemalloc
from functools import partial

import sqlalchemy as sa
import stamina
import tenacity
from support import is_wanted, places, race, repeat, report_if_wanted

from ridethrough import AsyncDatabase, Database, RetryPolicy
from ridethrough.lab import Cluster

INSERT = "INSERT INTO orders (item) VALUES ('tea')"


def against_dbos(url):
    """A durable workflow for each order is what makes it exactly once there."""
    from dbos import DBOS, SQLAlchemyDatasource

    DBOS(config={"name": "shop", "system_database_url": url, "log_level": "ERROR", "enable_otlp": False})
    source = SQLAlchemyDatasource.create(url.replace("://", "+psycopg://"))

    @source.transaction
    def insert():
        source.sql_session().execute(sa.text(INSERT))

    @DBOS.workflow()
    def place_order():
        insert()

    DBOS.launch()
    try:
        with Database(url) as db:
            ours = db.transactional(lambda tx: tx.execute(INSERT))
            return race({"ours": repeat(ours), "DBOS": repeat(place_order)}, seconds=0.04)
    finally:
        DBOS.destroy(destroy_registry=True)


def against_retry_libraries():
    def succeed():
        pass

    calls = {
        "ours": partial(RetryPolicy().call, succeed),
        "tenacity": tenacity.retry(stop=tenacity.stop_after_attempt(5))(succeed),
        "stamina": stamina.retry(on=ConnectionError)(succeed),
    }
    return race({name: repeat(call) for name, call in calls.items()}, seconds=0.002, warm_ups=400)


async def wait_and_settle(callers, measures_memory):
    """All wait through a failover, and a tenth of them then lose the reply to their COMMIT."""
    with Cluster() as cluster:
        cluster.primary.query("CREATE TABLE orders (item text)")
        relay = cluster.relay(cluster.standbys[0])
        async with AsyncDatabase(
            cluster.url_via(cluster.primary, relay), policy=RetryPolicy(timeout=120)
        ) as db:
            await db.execute("SELECT 1")
            cluster.primary.kill()
            fault = relay.drop_reply_to("COMMIT", times=callers // 10)
            if measures_memory:
                tracemalloc.start()
            calls = asyncio.gather(*(db.execute(INSERT) for _ in range(callers)))
            await asyncio.sleep(1)
            await asyncio.to_thread(cluster.promote)
            began = time.perf_counter()
            await calls
            result = (
                tracemalloc.get_traced_memory()[1] / 1e6 if measures_memory else time.perf_counter() - began
            )
            tracemalloc.stop()
        assert (cluster.primary.value("SELECT count(*) FROM orders"), fault.times_fired) == (
            callers,
            callers // 10,
        )
        return result


if __name__ == "__main__":
    logging.disable()
    report_if_wanted("policy.call when nothing fails", against_retry_libraries)
    for _, place, url in places(["PostgreSQL"]):
        report_if_wanted(f"{place}, one-write transaction, DBOS", partial(against_dbos, url))
    for callers in (300, 3000):
        if is_wanted(title := f"waiting and settling, {callers:,} callers"):
            seconds, megabytes = (asyncio.run(wait_and_settle(callers, each)) for each in (False, True))
            print(f"{title:<64}{seconds:>7.2f} s  {megabytes:.1f} MB", flush=True)
