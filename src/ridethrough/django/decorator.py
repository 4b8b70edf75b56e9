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
from ridethrough.engine.batches import Batch, OnProgress, require_no_transaction
from ridethrough.engine.errands import Errand
from ridethrough.engine.functions import require_finished
from ridethrough.engine.guests.carried import Carried
from ridethrough.engine.guests.lease import connecting_within
from ridethrough.engine.guests.unit import Unit, current_unit, in_the_drivers_terms, run_unit
from ridethrough.engine.keyed import Transactional, keyed
from ridethrough.engine.keys import Key
from ridethrough.engine.options import Options, options_from
from ridethrough.errors import UsageError
from ridethrough.policy import RetryPolicy, checked_policy, default_policy

P = ParamSpec("P")
T = TypeVar("T")


@overload
def transactional(function: Callable[P, T], /) -> Transactional[P, T]: ...
@overload
def transactional(
    *,
    using: str | None = None,
    isolation: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    policy: RetryPolicy | None = None,
) -> Callable[[Callable[P, T]], Transactional[P, T]]: ...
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

        def invoke(args: tuple[Any, ...], kwargs: dict[str, Any], errand: Errand | None) -> Any:
            connection = _protected(using)

            async def function_alone() -> Any:
                return require_finished(function(*args, **kwargs))

            def call() -> Any:
                connection.rollback_requested = False
                with transaction.atomic(using), connection.wrap_database_errors if errand else nullcontext():
                    return drive(
                        connection.guest.run_errand(errand, function_alone) if errand else function_alone()
                    )

            if connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]:
                _check_joined_isolation(connection, options.isolation)
                return call()
            arguments = [*args, *kwargs.values()]
            is_batch = isinstance(errand, Batch)
            return rerun(connection, call, arguments, function, options, policy, is_batch=is_batch)

        return keyed(function, inspect.signature(function), invoke, is_async=False)

    return decorate if function is None else decorate(function)


def run_batch(
    function: Callable[[list[Any]], object],
    items: Iterable[Any],
    chunk_size: int = 1000,
    key: Key | str | None = None,
    on_progress: OnProgress | None = None,
    *,
    using: str | None = None,
    isolation: str | None = None,
    policy: RetryPolicy | None = None,
) -> int:
    """Call `function(chunk)` exactly once for each chunk, in order. Returns the number of items."""
    connection, batch = _protected(using), Batch(function, items, chunk_size, key, on_progress)
    require_no_transaction(not all(block._from_testcase for block in connection.atomic_blocks))
    apply: Any = transactional(using=using, isolation=isolation, policy=policy)(
        lambda chunk: function(list(chunk))
    )

    async def run_chunk(chunk: list[Any], errand: Errand) -> None:
        apply.with_errand(errand)(chunk)

    return drive(batch.run(run_chunk, connection.connector().client.dialect))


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
    function: object = None,
    options: Options | None = None,
    policy: RetryPolicy | None = None,
    before_rerun: Callable[[], None] | None = None,
    keep_types: bool = False,
    is_batch: bool = False,
) -> T:
    """Run `call`, which opens an atomic block, until that commits. `options` are for @transactional."""
    requests = [request for each in arguments if (request := request_in(each))]
    is_method = getattr(getattr(function, "__code__", None), "co_varnames", ())[:1] == ("self",)
    instance = arguments[0] if is_method and arguments else None
    carried = Carried(
        entities, [each for each in arguments if not request_in(each)], function, instance, is_batch
    )
    carried.before_rerun += [functools.partial(_rewind, request) for request in requests]
    carried.before_rerun += filter(None, [before_rerun])

    async def attempt(unit: Unit) -> T:
        unit.next_commit_is_last = options is not None  # nothing can commit inside its atomic block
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
        if options and unit.was_undone() and (is_batch or not connection.rollback_requested):
            raise UsageError(
                "Django rolled the transaction back, as it does once its connection is closed or the block "
                "is marked for rollback. Nothing was committed."
            )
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
            f'Set the ENGINE of DATABASES[{connection.alias!r}] to "ridethrough.django.postgresql", '
            '".mysql" or ".sqlite3".'
        )
    return connection


def _check_joined_isolation(connection: Any, wanted: str | None) -> None:
    if wanted and not all(block._from_testcase for block in connection.atomic_blocks):
        connection.ensure_connection()
        with connection.wrap_database_errors:
            connection.step(connection.guest.require_isolation(wanted))


def request_in(argument: object) -> Any:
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
