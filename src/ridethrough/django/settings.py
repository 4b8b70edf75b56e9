"""A database's RIDETHROUGH settings, and the system checks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.module_loading import import_string

from ridethrough.engine.options import check_callback
from ridethrough.engine.reporter import OnEvent
from ridethrough.errors import InvalidValue
from ridethrough.policy import RetryPolicy, checked_policy


@dataclass(frozen=True)
class Settings:
    policy: RetryPolicy | None = None
    ledger: bool = True
    on_event: OnEvent | None = None
    rerun_requests: bool = False


def read_settings(database: Mapping[str, Any]) -> Settings:
    given = {key.lower(): value for key, value in (database.get("RIDETHROUGH") or {}).items()}
    known = [field.name for field in fields(Settings)]
    try:
        if unknown := sorted(given.keys() - known):
            raise InvalidValue(f"it has no {unknown[0].upper()}. Its keys are {', '.join(known).upper()}.")
        if isinstance(policy := given.get("policy"), Mapping):
            given["policy"] = RetryPolicy(**{key.lower(): value for key, value in policy.items()})
        if isinstance(given.get("on_event"), str):
            given["on_event"] = import_string(given["on_event"])
        checked_policy(given.get("policy"))
        check_callback("ON_EVENT", given.get("on_event"), may_be_async=False)
    except (InvalidValue, TypeError, ImportError) as error:
        raise ImproperlyConfigured(f"The RIDETHROUGH setting is wrong: {error}") from error
    return Settings(**given)


def check_databases(**kwargs: object) -> list[Any]:
    return [finding for alias in connections for finding in _findings(alias, connections.settings[alias])]


def _findings(alias: str, database: Mapping[str, Any]) -> Iterator[Any]:
    def warn(number: int, problem: str, remedy: str) -> Any:
        return checks.Warning(f"DATABASES[{alias!r}]: {problem}", hint=remedy, id=f"ridethrough.W{number:03}")

    if not hasattr(connections[alias], "ridethrough"):
        if "RIDETHROUGH" in database:
            yield warn(
                1, "RIDETHROUGH has no effect with this ENGINE.", 'Use "ridethrough.django.postgresql".'
            )
        return
    settings = read_settings(database)
    if database["ATOMIC_REQUESTS"] and not settings.rerun_requests:
        problem = (
            "with ATOMIC_REQUESTS, @transactional in a view joins the request's transaction and cannot rerun."
        )
        yield warn(2, problem, 'Set "RIDETHROUGH": {"RERUN_REQUESTS": True}, or turn ATOMIC_REQUESTS off.')
    if not database["AUTOCOMMIT"]:
        yield warn(
            3, "with AUTOCOMMIT off, @transactional neither commits nor reruns.", "Turn AUTOCOMMIT on."
        )
    if database["CONN_HEALTH_CHECKS"] and database["OPTIONS"].get("pool"):
        problem = "the pool's health check costs a round trip, and can hang on a silent network."
        yield warn(4, problem, "Turn CONN_HEALTH_CHECKS off: dead connections are replaced without it.")
    if not settings.ledger:
        yield warn(5, "with LEDGER off, a lost reply to COMMIT raises CommitUnknown.", "Turn LEDGER on.")
