"""Whether the chain fits: the failover inside the policy, and the call inside the HTTP timeout."""

import math
from collections.abc import Iterator

from ridethrough.doctor.facts import Cluster
from ridethrough.doctor.findings import Code, Finding, Level
from ridethrough.doctor.plan import Plan

_TIMEOUTS_IN_A_CALL = 3
"""The policy's timeout applies to finding a primary, to a silent one, and to settling a lost COMMIT."""


def policy(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if plan.max_retries == 0:
        message = "With max_retries=0, the transactions that a failover interrupts are not run again."
        yield Finding(Level.WARNING, Code.POLICY, message, "Allow at least one retry.")
    if (failover := plan.failover_time) is None:
        remedy = "Pass --failover-time, which ridethrough drill --url measures, and --policy-timeout."
        yield Finding(Level.SKIPPED, Code.POLICY, "The policy was not checked against a failover.", remedy)
        return
    compared = f"A failover takes {failover:g} s, and the policy waits for {plan.policy_timeout:g} s"
    if plan.policy_timeout <= failover:
        yield Finding(
            Level.WARNING,
            Code.POLICY,
            f"{compared}, so calls end in RetryExhausted or CommitUnknown.",
            f"Use RetryPolicy(timeout={math.ceil(failover * 1.5)}), plus your longest transaction.",
        )
    else:
        yield Finding(Level.OK, Code.POLICY, f"{compared}.")
    limits = {"the deadline": plan.deadline, "the HTTP timeout": plan.http_timeout}
    if short := [f"{name} ({limit:g} s)" for name, limit in limits.items() if limit and limit <= failover]:
        yield Finding(
            Level.WARNING,
            Code.SLOW_FAILOVER,
            f"A failover ({failover:g} s) outlasts {' and '.join(short)}, so requests caught in it fail.",
            "Make the failover quicker or the limit longer, or have clients retry with an Idempotency-Key.",
        )


def http(cluster: Cluster, plan: Plan) -> Iterator[Finding]:
    if (timeout := plan.http_timeout) is None:
        remedy = "Pass --http-timeout, and --deadline if calls have one."
        yield Finding(
            Level.SKIPPED, Code.HTTP_TIMEOUT, "Calls were not checked against an HTTP timeout.", remedy
        )
        return
    longest, why = min(
        (_TIMEOUTS_IN_A_CALL * plan.policy_timeout, "three times the policy's timeout"),
        (plan.deadline or math.inf, "the deadline"),
    )
    compared = f"A call can wait for {longest:g} s ({why}), and the HTTP timeout is {timeout:g} s"
    if longest >= timeout:
        yield Finding(
            Level.WARNING,
            Code.HTTP_TIMEOUT,
            f"{compared}, so a write may commit after its client was told that it failed.",
            f"Put ridethrough.deadline({max(timeout - 2, timeout * 0.8):g}) around each request.",
        )
    else:
        yield Finding(Level.OK, Code.HTTP_TIMEOUT, f"{compared}.")
