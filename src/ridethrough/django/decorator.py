"""`@transactional`: `atomic`, run again if it must."""

import functools
import inspect
import io
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, ParamSpec, TypeVar, overload

from django.db import DEFAULT_DB_ALIAS, OperationalError, connections, transaction
from django.http import HttpRequest

from ridethrough.coroutines import drive
from ridethrough.django import entities
from ridethrough.engine import settle
from ridethrough.engine.functions import require_finished, require_same_isolation
from ridethrough.engine.guests.carried import Carried, closed_over
from ridethrough.engine.guests.lease import connecting_within
from ridethrough.engine.guests.unit import Unit, current_unit, in_the_drivers_terms, run_unit
from ridethrough.engine.options import Options, options_from
from ridethrough.errors import UsageError
from ridethrough.policy import RetryPolicy, checked_policy, default_policy

P = ParamSpec("P")
T = TypeVar("T")


@overload
def transactional(function: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def transactional(
    *,
    using: str | None = None,
    isolation: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    policy: RetryPolicy | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def transactional(
    function: Any = None,
    *,
    using: str | None = None,
    isolation: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    policy: RetryPolicy | None = None,
) -> Any:
    """Run the function, view, command or task in a transaction that commits exactly once."""
    options, policy = options_from(isolation, read_only, idempotent), checked_policy(policy)

    def decorate(function: Any) -> Any:
        if not callable(function):
            raise UsageError("transactional takes its options by name, as in using='other'.")
        if inspect.iscoroutinefunction(function):
            raise UsageError(
                "Django has no async transactions. Decorate a plain function, and use sync_to_async."
            )

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            connection = _protected(using)

            def call() -> Any:
                connection.rollback_requested = False
                with transaction.atomic(using):
                    return require_finished(function(*args, **kwargs))

            if connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]:
                _check_joined_isolation(connection, options.isolation)
                return call()
            return rerun(connection, call, [*args, *kwargs.values()], closed_over(function), options, policy)

        return wrapper

    return decorate if function is None else decorate(function)


def resolve(token: str, using: str | None = None) -> bool:
    """Whether the commit that a CommitUnknown left open happened."""
    connector = _protected(using).connector()
    return drive(settle.resolve(connector.client, token, (connector.policy or default_policy()).timeout))


def stats(using: str | None = None) -> dict[str, int]:
    result: dict[str, int] = _protected(using).connector().client.stats()
    return result


def touch(instances: Iterable[Any]) -> None:
    """These are about to be saved or deleted."""
    unit = current_unit()
    while unit:
        if unit.carried.mapper is entities:
            for instance in instances:
                if entities.is_entity(instance):
                    unit.carried.touch(instance)
        unit = unit.outer


def rerun(
    connection: Any,
    call: Callable[[], T],
    arguments: list[Any],
    others: Iterable[object] = (),
    options: Options | None = None,
    policy: RetryPolicy | None = None,
    keep_types: bool = False,
) -> T:
    """Run `call`, which opens an atomic block, until that commits. `options` are for @transactional."""
    requests = [request for each in arguments if (request := _request_in(each))]
    carried = Carried(entities, [each for each in arguments if not _request_in(each)], others)
    carried.before_rerun += [functools.partial(_rewind, request) for request in requests]

    async def attempt(unit: Unit) -> T:
        with connecting_within(unit.budget):
            connection.close_if_health_check_failed()
            connection.ensure_connection()
        with unit.on(connection.guest) if connection.is_guarded else nullcontext():
            result = call()
        # `atomic` rolls back in silence after an error that was caught inside it.
        swallowed = unit.swallowed()
        if swallowed and (
            unit.budget.policy.classify(swallowed) or (options and not connection.rollback_requested)
        ):
            swallowed.add_note("This error was caught inside the atomic block, which therefore rolled back.")
            with connection.wrap_database_errors:
                raise swallowed
        return result

    client = connection.guest.client if connection.is_guarded else connection.connector().client
    policy = policy or connection.ridethrough.policy or default_policy()
    with (
        in_the_drivers_terms(OperationalError) if keep_types else nullcontext(),
        connection.wrap_database_errors,
    ):
        return drive(run_unit(client, policy, options, carried, attempt))


def _protected(using: str | None) -> Any:
    connection = connections[using or DEFAULT_DB_ALIAS]
    if not hasattr(connection, "ridethrough"):
        raise UsageError(
            f'Set the ENGINE of DATABASES[{connection.alias!r}] to "ridethrough.django.postgresql".'
        )
    return connection


def _check_joined_isolation(connection: Any, wanted: str | None) -> None:
    if wanted and not all(block._from_testcase for block in connection.atomic_blocks):
        with connection.cursor() as cursor:
            cursor._execute("SHOW transaction_isolation", None)  # below the query log
            require_same_isolation(wanted, cursor.fetchone()[0])


def _request_in(argument: object) -> Any:
    if issubclass(type(argument), HttpRequest):
        return argument
    return vars(argument).get("_request") if type(argument).__module__ == "rest_framework.request" else None


def _rewind(request: Any) -> None:
    if getattr(request, "_read_started", False) and not (
        hasattr(request, "_body") or hasattr(request, "_files")
    ):
        raise UsageError(
            "The view must run again, but it has read the request as a stream. Nothing was committed. "
            "Use request.body, which is kept."
        )
    if hasattr(request, "_body"):
        request._stream = io.BytesIO(request._body)
    for _, uploads in request._files.lists() if hasattr(request, "_files") else ():
        for upload in uploads:
            upload.seek(0)
