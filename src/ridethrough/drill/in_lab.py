"""Playing a scenario on throwaway servers."""

from contextlib import ExitStack

from ridethrough.drill.answers import duration
from ridethrough.drill.checkouts import CHECKOUTS, OURS, TABLE_NAME
from ridethrough.drill.databases.base import Adapter
from ridethrough.drill.report import Limits, Report
from ridethrough.drill.run import Run
from ridethrough.drill.scenarios import Scenario
from ridethrough.drill.status import Show, Status
from ridethrough.drill.steps import Stage
from ridethrough.drill.watch import Lookout
from ridethrough.lab import HAProxy, Patroni


def run_scenario(scenario: Scenario, adapter: Adapter, limits: Limits, show: Show) -> Report:
    clients = list(CHECKOUTS) if scenario.compare else [OURS]
    with ExitStack() as stack:
        set_up = _behind_patroni if scenario.behind_patroni else _behind_relays
        stage = set_up(scenario, adapter, clients, show, stack)
        run = stage.run
        run.begin()
        who = "Three checkouts each place" if scenario.compare else "One checkout places"
        show(Status(f"{who} an order every {duration(scenario.every)}."))
        for index, step in enumerate(scenario.steps):
            step(stage)
            run.done = (index + 1) / len(scenario.steps)
        run.wait_for_calls()
        return run.report(scenario.name, scenario.title, scenario.expected, limits)


def _behind_relays(
    scenario: Scenario, adapter: Adapter, clients: list[str], show: Show, stack: ExitStack
) -> Stage:
    standby = "a synchronous" if scenario.synchronous else "an asynchronous"
    show(Status(f"Starting a {adapter.name} primary and {standby} standby."))
    cluster = stack.enter_context(adapter.new_cluster(scenario.synchronous, scenario.settings))
    cluster.primary.query(adapter.create_table.format(table=TABLE_NAME))
    lookouts = [_lookout(adapter, node.name, node.url) for node in cluster.nodes]
    stage = Stage(
        Run(adapter, lookouts, TABLE_NAME, scenario.every, show, stack), cluster, cluster.primary, stack
    )
    for client in clients:
        stage.relays[client] = {node: cluster.relay(node) for node in cluster.nodes}
        stage.run.open_shop(client, cluster.url_via(*stage.relays[client].values()))
    return stage


def _behind_patroni(
    scenario: Scenario, adapter: Adapter, clients: list[str], show: Show, stack: ExitStack
) -> Stage:
    show(Status("Starting etcd, two Patroni members and HAProxy."))
    patroni = stack.enter_context(Patroni(members=2))
    proxy = stack.enter_context(HAProxy(patroni))
    leader = patroni.leader()
    leader.query(adapter.create_table.format(table=TABLE_NAME))
    lookouts = [_lookout(adapter, member.name, member.url, is_in_url=False) for member in patroni.members]
    lookouts.append(door := _lookout(adapter, "HAProxy", proxy.url))
    run = Run(adapter, lookouts, TABLE_NAME, scenario.every, show, stack)
    run.wait(lambda: door.is_primary, 30)  # until its first checks, HAProxy uses every member
    for client in clients:
        run.open_shop(client, proxy.url)
    return Stage(run, patroni, leader, stack)


def _lookout(adapter: Adapter, name: str, url: str, is_in_url: bool = True) -> Lookout:
    return Lookout(adapter.hosts(url)[0]._replace(name=name), is_in_url)
