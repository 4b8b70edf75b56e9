"""Metrics and traces, as a real SDK and a real Prometheus exporter receive them."""

import gc
import re
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import httpx
import prometheus_client
import pytest
from apps import APPS, matrix
from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families
from support import INSERT, QUICK, in_thread, items

import ridethrough
from ridethrough import CommitUnknown, DeadlineExceeded, RetryExhausted, RetryPolicy
from ridethrough.engine.telemetry import metrics as instruments
from ridethrough.lab import wait_until
from ridethrough.lab.processes import find_program
from ridethrough.pytest_plugin import _or_skip

MONITORING = Path(__file__).parent.parent / "monitoring"
ALERTS = (MONITORING / "alerts.yml").read_text()


class Exporter:
    def __init__(self, port, spans, tracers):
        self.port, self.spans, self.tracers = port, spans, tracers

    def text(self):
        return httpx.get(f"http://127.0.0.1:{self.port}/metrics", trust_env=False).text

    def samples(self, url):
        database = url.rpartition("/")[2]
        return [
            sample
            for family in text_string_to_metric_families(self.text())
            for sample in family.samples
            if sample.labels.get("db_namespace") == database
        ]

    def scrape(self, url):
        """By name, and by `name:value` for each label."""
        totals = {}
        for sample in self.samples(url):
            name = sample.name.removeprefix("ridethrough_").removesuffix("_total")
            for key in {name, *(f"{name}:{value}" for value in sample.labels.values())}:
                totals[key] = totals.get(key, 0) + sample.value
        return totals


@pytest.fixture(scope="session")
def sdk():
    """The API takes one SDK in a process's life. It is hidden from the tests that do not ask for it."""
    spans, tracers = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    meters = MeterProvider([PrometheusMetricReader()], shutdown_on_exit=False)
    metrics.set_meter_provider(meters)
    trace.set_tracer_provider(tracers)
    trace._TRACER_PROVIDER = metrics._internal._METER_PROVIDER = None
    server, _ = prometheus_client.start_http_server(0, addr="127.0.0.1")
    yield Exporter(server.server_port, spans, tracers)
    server.shutdown()
    server.server_close()


@pytest.fixture
def exporter(sdk, monkeypatch):
    monkeypatch.setattr(instruments, "_series", {})
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", sdk.tracers)
    sdk.spans.clear()
    return sdk


@matrix(APPS, ["blocking", "sqlalchemy-pymysql"])
def test_every_front_end_reports_its_faults(exporter, app, url, relay, direct, server, system):
    order, is_postgresql = system.insert("private-item"), system.name == "postgresql"
    app.transactional(lambda tx: tx.sql(order))
    assert exporter.scrape(url)["commits_resolved:committed"] == 0
    exporter.spans.clear()

    faults = [relay.drop_reply_to("COMMIT")]
    app.transactional(lambda tx: tx.sql(order))
    faults.append(relay.drop_request("COMMIT"))
    app.transactional(lambda tx: tx.sql(order))
    with pytest.raises(RetryExhausted):
        app.transactional(lambda tx: (tx.sql(order), tx.sql(system.conflict)))
    assert [fault.times_fired for fault in faults] == [1, 1] and len(items(direct)) == 3

    seen = exporter.scrape(url)
    assert (seen["commits_resolved:committed"], seen["commits_resolved:rolled_back"]) == (1, 1)
    assert (seen["retries:connection_lost"], seen["retries:conflict"], seen["retries"]) == (1, 5, 6)
    assert (seen["calls_exhausted"], seen["commits_unknown"], seen["transactions"]) == (1, 0, 3)
    assert seen["db_client_connection_count:used"] == 0
    assert seen["db_client_operation_duration_seconds_count:ridethrough.errors.RetryExhausted"] == 1

    spans = exporter.spans.get_finished_spans()
    calls = [span for span in spans if span.parent is None]
    database = url.rpartition("/")[2]
    assert [(span.name, span.kind, span.status.is_ok) for span in calls] == [
        (f"TRANSACTION {database}", trace.SpanKind.CLIENT, is_ok) for is_ok in (True, True, False)
    ]
    assert dict(calls[0].attributes) == {
        "db.system.name": "postgresql" if is_postgresql else "mysql",
        "db.namespace": database,
        "db.operation.name": "TRANSACTION",
        "server.address": "127.0.0.1",
        "server.port": relay.port,
    }
    names = Counter(event.name for span in spans for event in span.events)
    assert names == {"ridethrough.retry": 6, "ridethrough.commit_resolved": 2}
    assert calls[2].events[0].attributes["db.response.status_code"] == ("40001" if is_postgresql else "1213")
    published = exporter.text() + "".join(span.to_json() for span in spans)
    assert not re.search(f"private-item|INSERT|provoked|{server.password}", published)
    during = app.transactional(lambda tx: tx.sql(order) and exporter.scrape(url))
    assert during["db_client_connection_count:used"] == 1


def test_a_failover_that_loses_commits(async_cluster, exporter, open_db):
    cluster, old = async_cluster, async_cluster.primary
    db = open_db(cluster.url)
    db.execute(INSERT, ("kept",))
    cluster.wait_for_standbys()
    before = exporter.scrape(cluster.url)
    assert before["commits_lost"] == before["primary_absence_seconds"] == 0
    cluster.cut_replication()
    for _ in range(3):
        db.execute(INSERT, ("lost",))
    old.kill()

    with pytest.raises(RetryExhausted):
        db.execute(INSERT, ("never",), policy=RetryPolicy(timeout=0.3))
    with pytest.raises(DeadlineExceeded), ridethrough.deadline(0.1):
        db.execute(INSERT, ("never",))
    during = exporter.scrape(cluster.url)
    assert during["primary_absence_seconds"] > 0 and during["primary_found"] == 0
    cluster.promote()
    db.execute(INSERT, ("after",))
    old.start()
    wait_until(lambda: db.stats()["stale_primaries_refused"])
    assert items(cluster.primary) == ["kept", "after"]

    seen, stats = exporter.scrape(cluster.url), db.stats()
    expected = {
        ("commits_lost", "commits_lost"): 3,
        ("primary_lost", "primaries_lost"): 1,
        ("primary_found", "primaries_found"): 1,
        ("primary_refused", "stale_primaries_refused"): 1,
        ("calls_exhausted", "exhausted"): 1,
        ("calls_past_deadline", "past_deadline"): 1,
        ("db_client_connection_timeouts", "connection_timeouts"): 2,
        ("transactions", "transactions"): 5,
    }
    assert {names: (seen[names[0]], stats[names[1]]) for names in expected} == {
        names: (count, count) for names, count in expected.items()
    }
    assert int(seen["primary_absence_seconds"] * 1000) == stats["ms_without_primary"]
    assert {type(value) for value in stats.values()} == {int}


def test_an_unknown_commit_is_counted_and_its_token_and_key_stay_out(exporter, db, url, relay):
    db.execute(INSERT, ("first",))
    held = relay.hold_reply_to("COMMIT")
    with pytest.raises(CommitUnknown) as raised, ridethrough.deadline(0.5):
        db.run(lambda tx: tx.fetch_value(INSERT, ("private-item",)), key="private-key", fingerprint=1)
    held.release()
    assert exporter.scrape(url)["commits_unknown"] == held.times_fired == 1
    published = exporter.text() + "".join(span.to_json() for span in exporter.spans.get_finished_spans())
    assert "CommitUnknown" in published and "private" not in published and raised.value.token not in published


def test_a_full_pool(exporter, open_db, url, relay):
    db = open_db(url, pool_size=1)
    db.execute("SELECT 1")
    held = relay.hold_reply_to("SELECT 2")
    calls = [in_thread(db.fetch_value, "SELECT 2") for _ in range(3)]
    held.wait()
    wait_until(lambda: db.stats()["waiting"] == 2)
    seen = exporter.scrape(url)
    held.release()
    assert [call.result() for call in calls] == [2, 2, 2]
    names = ["count:used", "count:idle", "limit", "pending_requests"]
    assert [seen[f"db_client_connection_{name}"] for name in names] == [1, 0, 1, 2]


def test_counters_outlive_their_databases_and_do_not_keep_them(exporter, url):
    for round_, closes in enumerate([True, False, True], 1):
        db = ridethrough.Database(url, policy=QUICK)
        db.execute(INSERT, ("tea",))
        assert exporter.scrape(url)["transactions"] == round_
        client = weakref.ref(db._core.client)
        if closes:
            db.close()
            assert "db_client_connection_limit" not in exporter.scrape(url)
        del db
        wait_until(lambda client=client: gc.collect() >= 0 and client() is None)
        seen = exporter.scrape(url)
        assert (seen["transactions"], seen["db_client_connection_count"]) == (round_, 0)


def test_a_database_for_each_tenant_makes_a_bounded_number_of_series(exporter):
    for tenant in range(instruments.MOST_DATABASES + 20):
        ridethrough.Database(f"postgresql://127.0.0.1/tenant{tenant}").close()
    namespaces = re.findall(r'^ridethrough_transactions_total.*db_namespace="(\w+)"', exporter.text(), re.M)
    assert len(namespaces) == instruments.MOST_DATABASES + 1 and "_OTHER" in namespaces


def test_the_alerts_use_names_that_are_exported_before_anything_happens(exporter, db, url):
    samples = exporter.samples(url)
    exported = {sample.name for sample in samples} | {label for sample in samples for label in sample.labels}
    used = set(re.findall(r"\b(?:ridethrough|db)_\w+", ALERTS))
    assert len(used) > 10 and used <= exported
    assert {sample.value for sample in samples if sample.name.endswith("_total")} == {0}
    manual = (MONITORING.parent / "docs/metrics.md").read_text()
    assert [name for name in [*db.stats(), *re.findall(r"alert: (\w+)", ALERTS)] if name not in manual] == []


def test_each_alert_fires_and_is_quiet_when_all_is_well():
    promtool = _or_skip(lambda: find_program("promtool", "prometheus"))
    done = subprocess.run([promtool, "test", "rules", "alerts.test.yml"], cwd=MONITORING, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases, alerts = (MONITORING / "alerts.test.yml").read_text(), set(re.findall(r"alert: (\w+)", ALERTS))
    assert set(re.findall(r"- alertname: (\w+)", cases)) == alerts
    assert set(re.findall(r"\{alertname: (\w+)", cases.split("- name:")[1])) == alerts


LATE_SDK = """
import sys
import ridethrough
assert not any(name.startswith("opentelemetry") for name in sys.modules)
db = ridethrough.Database(sys.argv[1])

called = set()
sys.setprofile(lambda frame, event, arg: called.add(frame.f_code.co_filename))
db.execute("SELECT 1")
sys.setprofile(None)
assert called and not any("opentelemetry" in name for name in called)

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
db.execute("SELECT 1")
(scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
assert points["ridethrough.transactions"].value == 2
assert points["db.client.operation.duration"].count == 1
assert points["db.client.operation.duration"].explicit_bounds[0] == 0.001

trace.set_tracer_provider(TracerProvider())
assert db.run(lambda tx: trace.get_current_span().name).startswith("TRANSACTION")
"""


def test_nothing_of_opentelemetry_runs_until_an_sdk_is_set_up(direct):
    done = subprocess.run([sys.executable, "-c", LATE_SDK, direct.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
