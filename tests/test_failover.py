import logging
import socket

import psycopg
import pytest
from support import BRIEF, INSERT, TABLES, backends, in_thread, items, of_type

from ridethrough import (
    CommitResolved,
    CommitsLost,
    CommitUnknown,
    PrimaryChanged,
    PrimaryLost,
    RetryExhausted,
    Retrying,
    RetryPolicy,
    SetupError,
    StalePrimaryRefused,
)
from ridethrough.engine import slots
from ridethrough.lab import Cluster, wait_until


def place_all(db, names):
    return [in_thread(db.fetch_value, INSERT, (name,)) for name in names]


def assert_once_each(calls, names, primary):
    ids = [call.result() for call in calls]
    stored = primary.query("SELECT id, item FROM orders WHERE item = ANY (%s)", (list(names),))
    assert sorted(stored) == sorted(zip(ids, names, strict=True))


def test_callers_wait_for_the_promotion_and_the_log_says_so_once(open_db, cluster, events, caplog):
    db = open_db(cluster.url, policy=RetryPolicy(max_retries=0))
    db.execute(INSERT, ("before",))
    cluster.primary.kill()
    calls = place_all(db, "abcdefgh")
    wait_until(lambda: db.stats()["waiting"] == 8 and events)
    assert_once_each(calls, "abcdefgh", cluster.promote())
    assert [type(event) for event in events] == [PrimaryLost, PrimaryChanged]
    assert (events[1].host, events[1].timeline) == (f"127.0.0.1:{cluster.primary.port}", 2)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


def test_a_commit_in_flight_is_settled_on_the_new_primary(open_db, cluster, events):
    relay = cluster.relay()
    db = open_db(cluster.url_via(relay, *cluster.standbys))
    fault = relay.hold_reply_to("COMMIT")
    calls = place_all(db, "a")
    fault.wait()
    assert_once_each(calls, "a", cluster.fail_over())
    assert [event.committed for event in of_type(events, CommitResolved)] == [True]


def test_no_backoff_follows_the_gates_opening(open_db, cluster, events):
    def body(tx):
        tx.execute(INSERT, ("a",))
        if tx.attempt == 1:
            cluster.primary.restart()
        tx.execute("SELECT 1")

    open_db(cluster.url, policy=RetryPolicy(base_delay=1000, max_delay=1000)).run(body)
    assert [event.delay for event in of_type(events, Retrying)] == [0]
    assert items(cluster.primary) == ["a"]


def test_with_no_primary_the_error_says_what_each_host_is(open_db, cluster):
    cluster.primary.kill()
    with pytest.raises(RetryExhausted, match=r"(?s)refused.*a standby.*target_session_attrs") as raised:
        open_db(cluster.url, policy=BRIEF).execute(INSERT, ("a",))
    assert raised.value.attempts == 0 and isinstance(raised.value.last_error, psycopg.OperationalError)
    assert cluster.password not in str(raised.value)


def test_a_planned_switchover_and_back(open_db, cluster):
    db = open_db(cluster.url)
    for names in ("abcd", "efgh"):
        calls = place_all(db, names)
        assert_once_each(calls, names, cluster.switch_over())
    assert db.fetch_value("SELECT inet_server_port()") == cluster.nodes[0].port == cluster.primary.port


def test_a_primary_made_read_only_is_left(open_db, cluster, events):
    db = open_db(cluster.url)
    db.execute(INSERT, ("before",))
    old = cluster.primary
    old.configure(default_transaction_read_only="on")
    calls = place_all(db, "a")
    wait_until(lambda: of_type(events, PrimaryLost))
    assert_once_each(calls, "a", cluster.promote())
    assert of_type(events, Retrying)[0].error.sqlstate == "25006"
    wait_until(lambda: not backends(old, "query NOT LIKE '%system_identifier%'"))


def test_a_second_failover_while_settling(open_db, events):
    with Cluster(standbys=2) as cluster:
        cluster.primary.query(TABLES)
        relays = {node: cluster.relay(node) for node in cluster.nodes}
        db = open_db(cluster.url_via(*relays.values()))
        commit = relays[cluster.primary].hold_reply_to("COMMIT")
        seals = {node: relays[node].hold_reply_to("SELECT ridethrough.seal") for node in cluster.standbys}
        calls = place_all(db, "a")
        commit.wait()
        seals.pop(cluster.fail_over()).wait()
        seals.popitem()[1].release()
        assert_once_each(calls, "a", cluster.fail_over())
    assert [event.timeline for event in of_type(events, PrimaryChanged)] == [2, 3]


@pytest.mark.parametrize("how", ["frozen", "silent"])
@pytest.mark.parametrize("one_name", [False, True])
def test_calls_in_flight_leave_a_primary_that_stopped_answering(open_db, cluster, events, how, one_name):
    old, relay = cluster.primary, cluster.relay()
    db = open_db(cluster.url_via(relay, *([] if one_name else cluster.standbys)), policy=None)
    db.execute(INSERT, ("before",))
    committing = relay.hold_reply_to("COMMIT")
    calls = place_all(db, "a")
    committing.wait()
    if how == "frozen":
        old.freeze()
    else:
        relay.silence()
    calls += place_all(db, "bcd")
    wait_until(lambda: of_type(events, PrimaryLost))
    cluster.promote()
    if one_name:
        relay.target = cluster.primary.port
        relay.silence(new_connections=False)
    assert_once_each(calls, "abcd", cluster.primary)
    assert of_type(events, CommitsLost) == []


def test_a_frozen_primary_with_no_successor_uses_up_the_timeout(open_db, cluster):
    db = open_db(cluster.url, policy=BRIEF)
    db.execute(INSERT, ("before",))
    cluster.primary.freeze()
    with pytest.raises(RetryExhausted):
        db.execute(INSERT, ("never",))
    cluster.primary.thaw()
    assert items(cluster.primary) == ["before"]


def test_a_long_query_on_a_healthy_server_is_left_alone(open_db, cluster, events):
    db = open_db(cluster.url, policy=RetryPolicy(timeout=3))
    cluster.standbys[0].freeze()
    cluster.primary.configure(synchronous_standby_names="")
    assert db.fetch_value("SELECT 7 FROM pg_sleep(6)") == 7
    assert events == []


@pytest.mark.parametrize("idle_meanwhile", [False, True])
def test_nothing_is_written_to_an_old_primary(open_db, async_cluster, events, idle_meanwhile):
    cluster, old = async_cluster, async_cluster.primary
    db = open_db(cluster.url)
    db.execute(INSERT, ("before",))
    cluster.wait_for_standbys()
    cluster.fail_over()
    if not idle_meanwhile:
        db.fetch_value("SELECT 1")
    old.start()
    assert_once_each(place_all(db, "abc"), "abc", cluster.primary)
    fresh = open_db(
        cluster.url_via(cluster.relay(old), cluster.relay())
    )  # other hosts, so it remembers nothing
    assert_once_each(place_all(fresh, "def"), "def", cluster.primary)
    assert items(old) == ["before"]
    wait_until(lambda: StalePrimaryRefused(f"127.0.0.1:{old.port}", 1, 2) in events)


def test_open_connections_to_a_thawed_old_primary_are_not_used(open_db, async_cluster):
    cluster, old = async_cluster, async_cluster.primary
    db = open_db(cluster.url)
    db.execute(INSERT, ("before",))
    cluster.wait_for_standbys()
    old.freeze()
    cluster.promote()
    wait_until(lambda: db.stats()["connections"] == 0)  # it noticed while idle
    old.thaw()
    db.execute(INSERT, ("after",))
    assert (items(old), items(cluster.primary)) == (["before"], ["before", "after"])


def test_an_older_timeline_is_accepted_only_on_request(open_db, async_cluster):
    cluster, old = async_cluster, async_cluster.primary
    db = open_db(cluster.url)
    cluster.fail_over()
    db.fetch_value("SELECT 1")
    cluster.primary.kill()
    old.start()
    with pytest.raises(RetryExhausted, match=r"forget_primary\(\)"):
        db.execute(INSERT, ("no",), policy=BRIEF)
    db.forget_primary()
    db.execute(INSERT, ("restored",))
    assert items(old) == ["restored"]


def test_two_standbys_promoted_to_one_timeline(open_db):
    with Cluster(standbys=2, synchronous=False) as cluster:
        cluster.primary.kill()
        for standby in cluster.standbys:
            standby.promote()
        with pytest.raises(SetupError, match="both primaries on the same timeline"):
            open_db(cluster.url).execute("CREATE TABLE t ()")


def test_hosts_of_different_clusters(open_db, cluster, server):
    with pytest.raises(SetupError, match="different clusters"):
        open_db(cluster.url_via(cluster.primary, cluster.relay(_with_password(cluster)))).execute("SELECT 1")


def _with_password(cluster):
    other = cluster._cleanup.enter_context(Cluster(standbys=0))
    other.primary.query(TABLES + f"ALTER ROLE postgres PASSWORD '{cluster.password}'")
    other.primary.url = cluster.url_via(other.primary)
    return other.primary


def test_another_cluster_behind_the_same_name_is_accepted(open_db, cluster, events):
    relay = cluster.relay(cluster.fail_over())
    db = open_db(cluster.url_via(relay))
    db.execute(INSERT, ("on timeline 2",))
    replacement = _with_password(cluster)
    relay.target = replacement.port
    cluster.primary.kill()
    db.execute(INSERT, ("on a new timeline 1",))
    assert items(replacement) == ["on a new timeline 1"]
    assert of_type(events, CommitsLost) == []


def test_a_name_whose_address_changes(open_db, cluster, monkeypatch):
    old, new = cluster.nodes
    address, lookups = ["127.0.0.1"], []
    real = socket.getaddrinfo

    def resolve(host, *args, **kwargs):
        if host != "db.test":
            return real(host, *args, **kwargs)
        lookups.append(host)
        if not address:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(address[0], *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    from ridethrough.lab import Relay

    with Relay(new.port, listen=("::1", old.port)):
        db = open_db(cluster.url_via(old).replace("127.0.0.1", "db.test"))
        db.execute(INSERT, ("before",))
        address.clear()
        cluster.fail_over()
        calls, seen = place_all(db, "ab"), len(lookups)
        wait_until(lambda: len(lookups) > seen + 2)
        address.append("::1")
        assert_once_each(calls, "ab", new)


@pytest.mark.parametrize("installed_in_time", [True, False])
def test_asynchronous_loss_is_counted_exactly(
    open_db, async_cluster, events, caplog, monkeypatch, installed_in_time
):
    monkeypatch.setattr(slots, "_COMMITS_PER_SLOT", 7)  # so that retired slots hold some of them
    cluster = async_cluster
    db = open_db(cluster.url)
    for _ in range(10 * installed_in_time):
        db.execute(INSERT, ("safe",))
    cluster.wait_for_standbys()
    cluster.cut_replication()
    for call in place_all(db, ["doomed"] * 50):
        call.result()
    cluster.fail_over()
    assert_once_each(place_all(db, "abc"), "abc", cluster.primary)
    cluster.primary.restart()
    db.execute(INSERT, ("later",))
    assert "doomed" not in items(cluster.primary)
    assert [event.count for event in of_type(events, CommitsLost)] == [50]
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 1


@pytest.mark.parametrize("cancelled", [False, True])
def test_with_a_synchronous_standby_cut_off_nobody_is_told_committed(open_db, cluster, events, cancelled):
    db = open_db(cluster.url + "?options=-c%20client_min_messages%3Derror")
    db.execute(INSERT, ("before",))
    cluster.cut_replication()
    calls = place_all(db, "abc")
    waiting = wait_until(
        lambda: len(pids := backends(cluster.primary, "wait_event = 'SyncRep'")) == 3 and pids
    )
    if cancelled:
        cluster.primary.query("SELECT pg_cancel_backend(unnest(%s::int[]))", (waiting,))
        wait_until(lambda: len(backends(cluster.primary, "wait_event = 'SyncRep' AND query = 'end'")) == 3)
    assert not any(call.done() for call in calls)
    assert_once_each(calls, "abc", cluster.fail_over())
    assert [event.committed for event in of_type(events, CommitResolved)] == [False] * 3
    assert of_type(events, CommitsLost) == []


def test_a_standby_that_stays_away_gives_an_unknown_commit(open_db, cluster):
    db = open_db(cluster.url)
    db.execute(INSERT, ("before",))
    cluster.cut_replication()
    with pytest.raises(CommitUnknown) as raised:
        db.execute(INSERT, ("a",), policy=BRIEF)
    assert items(cluster.primary) == ["before"]  # our timeouts did not cancel the COMMIT, which would show it
    cluster.restore_replication()
    assert db.resolve(raised.value.token) is True


def test_a_url_that_asks_for_a_standby(open_db, cluster, events):
    standby = cluster.standbys[0]
    db = open_db(cluster.url + "?target_session_attrs=standby")
    assert db.fetch_value("SELECT inet_server_port()") == standby.port
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        db.execute(INSERT, ("no",))
    standby.kill()
    call = in_thread(db.run, lambda tx: tx.fetch_value("SELECT inet_server_port()"))
    wait_until(lambda: of_type(events, PrimaryLost))
    standby.start()
    assert call.result() == standby.port
    assert cluster.primary.value("SELECT to_regnamespace('ridethrough')") is None


def test_reads_ride_through_a_recovery_conflict(open_db, cluster, events):
    def read(tx):
        count = tx.fetch_value("SELECT count(*) FROM accounts")
        if tx.attempt == 1:
            cluster.primary.query("TRUNCATE accounts")
            cluster.wait_for_standbys()
        return count, tx.fetch_value("SELECT 1")

    cluster.wait_for_standbys()
    cluster.standbys[0].configure(max_standby_streaming_delay=0)
    assert open_db(cluster.url + "?target_session_attrs=standby").run(read) == (0, 1)
    assert len(of_type(events, Retrying)) == 1


def test_prefer_standby_falls_back_and_returns(open_db, async_cluster):
    primary, standby = async_cluster.nodes
    db = open_db(async_cluster.url + "?target_session_attrs=prefer-standby")
    assert db.fetch_value("SELECT inet_server_port()") == standby.port
    standby.kill()
    assert db.fetch_value("SELECT inet_server_port()") == primary.port
    standby.start()
    wait_until(lambda: db.fetch_value("SELECT inet_server_port()") == standby.port)


def test_a_standby_that_is_promoted_is_left_for_one_that_is_not(open_db, cluster):
    old, promoted = cluster.nodes
    db = open_db(cluster.url + "?target_session_attrs=standby")
    assert db.fetch_value("SELECT inet_server_port()") == promoted.port
    cluster.switch_over()
    wait_until(lambda: db.fetch_value("SELECT inet_server_port()") == old.port)


def test_a_transaction_open_across_a_promotion_does_not_commit_on_the_old_primary(
    open_db, async_cluster, events
):
    def body(tx):
        tx.execute(INSERT, ("a",))
        if tx.attempt == 1:
            async_cluster.promote()
            wait_until(lambda: not backends(old, "state = 'idle in transaction'"))

    old = async_cluster.primary
    open_db(async_cluster.url).run(body)
    assert (items(old), items(async_cluster.primary)) == ([], ["a"])
