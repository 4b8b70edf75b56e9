"""What the benchmarks share: a distant server, and rounds that alternate between contenders."""

import gc
import multiprocessing
import os
import statistics
import time
from contextlib import contextmanager

import django
from django.conf import settings
from django.db import connections
from psycopg.conninfo import conninfo_to_dict

from ridethrough.lab import Relay

settings.configure(DATABASES={"default": {}}, USE_TZ=True)
django.setup()

SETTINGS = {"fsync": os.environ.get("FSYNC", "off")}
"""Off shows the client's cost at its worst. FSYNC=on is how servers are run."""


def _serve(target, latency, pipe):
    with Relay(target) as relay:
        relay.latency = latency
        pipe.send(relay.port)
        pipe.recv()


@contextmanager
def distant(cluster, latency):
    """A URL for the primary that is `latency` seconds further away. The relay has its own process."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(cluster.primary.port, latency, theirs)
    )
    process.start()
    try:
        yield cluster.url.replace(f":{cluster.primary.port}/", f":{ours.recv()}/")
    finally:
        ours.send(None)
        process.join()


def race(contenders, rounds=9, seconds=0.15, warm_ups=12):
    """Each contender is a function that does its work n times. Returns calls a second in each round."""
    sizes = {}
    for name, work in contenders.items():
        work(warm_ups)  # connects, and gets statements prepared
        began = time.perf_counter()
        work(trials := max(1, warm_ups // 4))
        sizes[name] = max(1, int(trials * seconds / (time.perf_counter() - began)))
    sizes = dict.fromkeys(
        sizes, max(sizes.values())
    )  # alike, so that each meets the same garbage collections
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            gc.collect()  # or a full collection would fall on whoever's turn it is
            began = time.perf_counter()
            work(sizes[name])
            rates[name].append(sizes[name] / (time.perf_counter() - began))
    return rates


def report(title, rates):
    """The first contender is ours. A ratio is the median of the rounds' own ratios."""
    (_, ours), *peers = rates.items()
    ratios = [
        f"{statistics.median(a / b for a, b in zip(ours, theirs, strict=True)):.2f}x {name}"
        for name, theirs in peers
    ]
    print(f"{title:<52}{statistics.median(ours):>9,.1f}/s  {', '.join(ratios)}", flush=True)


def repeat(call):
    def work(times):
        for _ in range(times):
            call()

    return work


def repeat_async(runner, call):
    async def work(times):
        for _ in range(times):
            await call()

    return lambda times: runner.run(work(times))


def django_connection(url, engine="ridethrough.django"):
    """This thread's connection, for an alias that is made on first use."""
    if (alias := f"{engine} {url}") not in connections.settings:
        server = {key.upper(): value for key, value in conninfo_to_dict(url).items() if key != "dbname"}
        database = server | {"NAME": "postgres", "ENGINE": f"{engine}.postgresql"}
        connections.settings[alias] = connections.configure_settings({"default": database})["default"]
    return connections[alias]
