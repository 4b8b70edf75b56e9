import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from support import backends

from ridethrough.lab import wait_until
from ridethrough.lab.processes import free_port

EXAMPLE = Path(__file__).parent.parent / "examples/bookstore"
http = httpx.Client(trust_env=False, timeout=60)


@contextlib.contextmanager
def serving(arguments, port, **variables):
    def answers():
        with contextlib.suppress(httpx.TransportError):
            return http.get(f"http://127.0.0.1:{port}/docs")

    process = subprocess.Popen(
        [sys.executable, *arguments, str(port)], cwd=EXAMPLE, env=os.environ | variables
    )
    try:
        wait_until(answers)
        yield process
    finally:
        process.kill()
        process.wait()


def check_out(port, customer):
    headers = {"Customer": str(customer), "Idempotency-Key": "same-for-all"}
    with contextlib.suppress(httpx.TransportError):
        response = http.post(f"http://127.0.0.1:{port}/orders", headers=headers, json={"book": 1})
        assert response.status_code in (201, 409), response.text
        return response.json()["id"] if response.status_code == 201 else None


def test_it_starts_with_one_command():
    with serving(["run.py"], port := free_port()):
        assert check_out(port, "ada") == check_out(port, "ada") == 1


def test_every_request_twice_across_a_failover_and_a_killed_worker(pg_cluster):
    ports, relay = [free_port(), free_port()], pg_cluster.relay(pg_cluster.standbys[0])
    command, url = ["-m", "uvicorn", "app:app", "--port"], pg_cluster.url_via(pg_cluster.primary, relay)
    calls = []

    def send_twice(customers):
        calls.extend((n, threads.submit(check_out, port, n)) for n in customers for port in ports)

    with (
        serving(command, ports[0], DATABASE_URL=url) as doomed,
        serving(command, ports[1], DATABASE_URL=url),
        ThreadPoolExecutor(8) as threads,
    ):
        send_twice(range(60))
        wait_until(lambda: sum(call.done() for _, call in calls) > 20)
        pg_cluster.fail_over()
        [call.result() for _, call in calls]

        held = relay.hold_reply_to("COMMIT")  # the worker dies between its commit and its answer
        unanswered = threads.submit(check_out, ports[0], 60)
        held.wait()
        doomed.kill()
        held.release()
        assert unanswered.result() is None
        wait_until(lambda: not backends(pg_cluster.primary, "state <> 'idle'"))
        later = {n: check_out(ports[1], n) for n in range(61)}

    assert dict(pg_cluster.primary.query("SELECT customer::int, id FROM orders")) == later
    assert pg_cluster.primary.query(
        "SELECT count(*), (SELECT stock FROM books WHERE id = 1) FROM orders"
    ) == [(61, 939)]
    assert all(call.result() in (None, later[n]) for n, call in calls)
