import itertools
import logging
import random

import pytest
from simulation import model
from simulation.history import FAULTS, History

from ridethrough.dialects import postgresql
from ridethrough.dialects.base import Command
from ridethrough.engine import commit, topology

STEPS = range(1, 15)
"""The round trips of the workload with no faults, from its first greeting to its last COMMIT."""


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


def singles():
    return [(seed, {step: fault}) for seed in range(3) for step in STEPS for fault in FAULTS]


def pairs():
    """Every two faults, the first at every step, the second during the recovery from it."""
    combinations = itertools.product(STEPS, FAULTS, FAULTS, (1, 2, 3, 4))
    return [
        (seed, {step: a, step + gap: b})
        for seed, (step, a, b, gap) in enumerate(combinations)
        if seed % 8 in (0, 2, 5, 7)
    ]


def at_random(seed):
    rng = random.Random(seed)
    return seed, {rng.randrange(1, 30): rng.choice(FAULTS) for _ in range(rng.randint(2, 5))}, 3


def test_the_steps_cover_the_workload():
    assert max(History(seed, {}).check().trips for seed in range(10)) == STEPS[-1]


def test_every_fault_at_every_step():
    fired = {fault for plan in singles() for fault in History(*plan).check().fired}
    assert fired == set(FAULTS)


@pytest.mark.parametrize("share", range(4))
def test_faults_in_pairs(share):
    plans = pairs()[share::4]
    assert sum(len(History(*plan).check().fired) == 2 for plan in plans) > len(plans) / 2


@pytest.mark.parametrize("share", range(2))
def test_faults_at_random(share):
    assert sum(len(History(*at_random(seed)).check().fired) for seed in range(share, 1500, 2)) > 1000


def test_a_history_replays_exactly():
    first, second = (History(*at_random(7)).check() for _ in range(2))
    assert (first.outcomes, first.clock.time, first.fired) == (
        second.outcomes,
        second.clock.time,
        second.fired,
    )


def trust_a_read(monkeypatch):
    def peek(receipt):
        return [Command("peek", b"", (receipt.slot.encode(),)), postgresql.COMMIT]

    monkeypatch.setattr(postgresql, "seal", peek)


def retry_blindly(monkeypatch):
    async def never_committed(client, receipt, timeout):
        return False, None

    monkeypatch.setattr(commit, "settle", never_committed)


def ignore_the_warning(monkeypatch):
    monkeypatch.setattr(
        model, "Reply", lambda results, error, warned=False, real=model.Reply: real(results, error)
    )


def accept_an_old_primary(monkeypatch):
    monkeypatch.setattr(topology.Topology, "is_former", lambda self, server: False)
    monkeypatch.setattr(topology.Topology, "_conflict", lambda self, found: None)


def trust_the_text(monkeypatch):
    monkeypatch.setattr(postgresql, "READ_GUARD", [Command("nothing", b"")])
    monkeypatch.setattr(postgresql, "around_read", lambda may_write: ((), ()))


@pytest.mark.parametrize(
    "plant", [trust_a_read, retry_blindly, ignore_the_warning, accept_an_old_primary, trust_the_text]
)
def test_a_planted_bug_is_found(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="in the plan"):
        for plan in singles():
            History(*plan).check()
