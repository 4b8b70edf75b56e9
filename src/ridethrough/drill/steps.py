"""The things that a scenario can do to the lab's cluster."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from ridethrough.drill.databases.base import Cluster, Connection
from ridethrough.drill.run import Run
from ridethrough.drill.watch import State
from ridethrough.lab import Relay

_PATIENCE = 30.0


@dataclass
class Stage:
    run: Run
    cluster: Cluster
    first: Any
    """The node that began as the primary."""
    stack: ExitStack
    relays: dict[str, dict[Any, Relay]] = field(default_factory=dict)
    """For each client, one in front of each node."""
    crowd: list[Connection] = field(default_factory=list)

    def see(self, node: Any, *states: State) -> None:
        """Go on only once the fault shows from outside, so that the report proves that it happened."""
        (lookout,) = (each for each in self.run.watch.lookouts if each.host.name == node.name)
        if not self.run.wait(lambda: lookout.sightings[-1].state in states, _PATIENCE):
            self.run.problems.append(f"{node.name} was never seen as {states[0]}.")


Step = Callable[[Stage], None]


def orders(number: int) -> Step:
    def step(stage: Stage) -> None:
        for _ in range(number):
            stage.run.order_and_pause()

    return step


def under_load(*steps: Step) -> Step:
    def step(stage: Stage) -> None:
        with stage.run.ordering():
            for each in steps:
                each(stage)

    return step


def burst(number: int) -> Step:
    def step(stage: Stage) -> None:
        stage.run.mark(f"{number} callers arrive at once.", f"{number} callers")
        for _ in range(number):
            stage.run.order()

    return step


def finish_calls(stage: Stage) -> None:
    stage.run.wait_for_calls()


def catch_up(stage: Stage) -> None:
    """So that an asynchronous standby has every order so far."""
    finish_calls(stage)
    stage.cluster.wait_for_standbys()


def kill(stage: Stage) -> None:
    stage.run.mark("The primary is killed.", "killed")
    stage.first.kill()


def stop(stage: Stage) -> None:
    stage.run.mark("The primary is shut down cleanly.", "stopped")
    stage.first.stop()


def freeze(stage: Stage) -> None:
    stage.run.mark("The primary freezes, with its connections open.", "frozen")
    stage.first.freeze()
    stage.see(stage.first, State.SILENT)


def promote(stage: Stage) -> None:
    stage.run.mark("The standby is promoted.")
    stage.run.promoted_at = stage.cluster.promote().promoted_at


def thaw(stage: Stage) -> None:
    stage.run.mark("The old primary wakes up.", "wakes")
    stage.first.thaw()
    stage.see(stage.first, State.FORMER)


def revive(stage: Stage) -> None:
    stage.run.mark("The old primary is started again, writable.", "returns")
    stage.first.start()
    stage.see(stage.first, State.FORMER)


def disconnect(stage: Stage) -> None:
    stage.run.mark("Every connection is dropped, so that each client must choose a server again.")
    for relays in stage.relays.values():
        for relay in relays.values():
            relay.disconnect()


def await_refusal(stage: Stage) -> None:
    stage.run.wait(stage.run.has_refused, _PATIENCE)


def rejoin(stage: Stage) -> None:
    stage.run.mark("The old primary is rebuilt as a standby.")
    stage.cluster.rejoin(stage.first)
    stage.see(stage.first, State.STANDBY)


def cut_replication(stage: Stage) -> None:
    stage.run.mark("Replication is cut.", "replication cut")
    stage.cluster.cut_replication()


def await_stalled_commits(stage: Stage) -> None:
    stage.see(stage.first, State.STALLED)


def lose_reply(stage: Stage) -> None:
    who = "Each checkout" if len(stage.relays) > 1 else "The checkout"
    stage.run.mark(f"{who} loses the reply to its next COMMIT.", "reply lost")
    for client, relays in stage.relays.items():
        fault = relays[stage.cluster.primary].drop_reply_to("COMMIT")
        stage.run.dropped_replies.setdefault(client, []).append(fault)


def crowd_standby(leaving: int) -> Step:
    def step(stage: Stage) -> None:
        adapter = stage.run.adapter
        (host,) = adapter.hosts(stage.cluster.standbys[0].url)
        stage.stack.callback(_close_crowd, stage)
        with suppress(adapter.errors):
            while True:
                stage.crowd.append(host.connect())
        if len(stage.crowd) <= leaving:
            stage.run.problems.append("The standby's connections could not be taken up.")
        _close_crowd(stage, keep=len(stage.crowd) - leaving)
        stage.run.mark(f"Other programs hold all but {leaving} of the standby's connections.")

    return step


def disperse(stage: Stage) -> None:
    stage.run.mark("The other programs let go.")
    _close_crowd(stage)


def _close_crowd(stage: Stage, keep: int = 0) -> None:
    while len(stage.crowd) > max(0, keep):
        stage.crowd.pop().close()


def patroni_switchover(stage: Stage) -> None:
    stage.run.mark("Patroni is asked for a switchover.", "switchover")
    stage.cluster.switch_over()
    stage.see(stage.first, State.STANDBY)
