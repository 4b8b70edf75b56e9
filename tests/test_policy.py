import asyncio
import dataclasses
import pickle
import subprocess
import sys
from datetime import timedelta

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ridethrough
from ridethrough import (
    NO_RETRY,
    CommitUnknown,
    DeadlineExceeded,
    RetryExhausted,
    RetryPolicy,
    Transient,
    classify,
)


def failing(times, error=psycopg.errors.DeadlockDetected):
    calls = []

    def function(value=None):
        calls.append(value)
        if len(calls) <= times:
            raise error("provoked")
        return value

    return function, calls


@pytest.mark.parametrize(
    ("policy", "bases", "low", "high"),
    [
        (RetryPolicy(), [0.1, 0.2, 0.4, 0.8, 1.6], 1, 1.5),
        (RetryPolicy(3, 0.05, 2, jitter=(0.5, 1.0)), [0.05, 0.1, 0.2], 0.5, 1),
        (RetryPolicy(3, timedelta(seconds=1), 2, jitter=None), [1, 2, 2], 1, 1),
    ],
)
def test_schedules(monkeypatch, policy, bases, low, high):
    slept, told = [], []
    monkeypatch.setattr("time.sleep", slept.append)
    policy = RetryPolicy(*dataclasses.astuple(policy)[:5], on_retry=lambda *details: told.append(details[1:]))
    with pytest.raises(RetryExhausted) as raised:
        policy.call(failing(99)[0])
    assert raised.value.attempts == len(bases) + 1
    assert raised.value.__cause__ is raised.value.last_error
    assert all(base * low <= delay <= base * high for base, delay in zip(bases, slept, strict=True))
    assert told == list(enumerate(slept, 1))


@given(st.integers(1, 10**6), st.floats(0, 10), st.floats(0, 100))
def test_a_delay_stays_within_its_bounds(retry, base, extra):
    assert base <= RetryPolicy(base_delay=base, max_delay=base + extra).delay(retry) <= (base + extra) * 1.5


def test_call_serves_async_functions():
    function, calls = failing(2)

    async def wrapped(value):
        return function(value)

    assert asyncio.run(RetryPolicy(base_delay=0).call(wrapped, value=5)) == 5
    assert calls == [5, 5, 5]


def test_handle_makes_a_new_policy():
    plain = RetryPolicy(base_delay=0)
    extended = plain.handle(KeyError).handle(lambda error: isinstance(error, OSError), Transient.NOT_APPLIED)
    assert [extended.classify(e) for e in (KeyError(), OSError(), ValueError())] == [
        *reversed(Transient),
        None,
    ]
    assert extended.call(failing(2, KeyError)[0], 1) == 1
    with pytest.raises(KeyError):
        plain.call(failing(1, KeyError)[0])
    with pytest.raises(dataclasses.FrozenInstanceError):
        plain.timeout = 1


def test_doubt_is_never_retried_even_wrapped():
    def wrapped(message):
        error = RuntimeError(message)
        error.__cause__ = ExceptionGroup("", [CommitUnknown("")])
        return error

    for error in (CommitUnknown, wrapped):
        function, calls = failing(1, error)
        with pytest.raises((CommitUnknown, RuntimeError)):
            RetryPolicy().handle(Exception).call(function)
        assert len(calls) == 1


def test_nested_policies_do_not_multiply():
    function, calls = failing(99)
    policy = RetryPolicy(4, 0).handle(Exception)
    with pytest.raises(RetryExhausted):
        policy.call(policy.call, function)
    assert len(calls) == 5


def test_a_wait_that_would_end_too_late_is_not_begun():
    with pytest.raises(RetryExhausted, match="timeout"):
        RetryPolicy(base_delay=1000, max_delay=1000).call(failing(1)[0])
    with pytest.raises(RetryExhausted, match="1 attempt"):
        NO_RETRY.call(failing(1)[0])
    with ridethrough.deadline(10), ridethrough.deadline(5000), pytest.raises(DeadlineExceeded):
        RetryPolicy(base_delay=1000, max_delay=1000, timeout=9000).call(failing(1)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"max_retries": -1},
        {"max_retries": 1.5},
        {"base_delay": -1},
        {"base_delay": "1"},
        {"base_delay": 100},
        {"max_delay": float("nan")},
        {"timeout": 0},
        {"timeout": None},
        {"jitter": (2, 1)},
        {"jitter": 0.5},
        {"on_retry": "log"},
    ],
    ids=str,
)
def test_a_nonsensical_policy_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RetryPolicy(**options)


def test_classify_reads_codes_and_plain_connect_errors():
    assert classify(psycopg.errors.SerializationFailure()) is Transient.NOT_APPLIED
    assert classify(psycopg.errors.AdminShutdown()) is Transient.MAYBE_APPLIED
    assert classify(psycopg.OperationalError("server closed the connection")) is Transient.MAYBE_APPLIED
    for permanent in (
        psycopg.errors.QueryCanceled(),
        OSError(),
        psycopg.OperationalError("certificate verify failed"),
    ):
        assert classify(permanent) is None


def test_errors_survive_pickle():
    error = pickle.loads(pickle.dumps(RetryExhausted("text", 3, psycopg.errors.DeadlockDetected("why"))))
    assert (str(error), error.attempts, error.last_error.sqlstate) == ("text", 3, "40P01")


def test_importing_loads_no_driver_or_framework():
    program = "import ridethrough, sys; print({'psycopg', 'sqlalchemy', 'django', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
