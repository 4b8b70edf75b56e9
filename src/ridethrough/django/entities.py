"""Model instances, as the engine needs to see them across a rerun."""

from collections.abc import Callable, Iterable
from typing import Any

from django.db.models import Model, QuerySet

from ridethrough.engine.guests.carried import keep_values, refill


def is_entity(value: object) -> bool:
    return issubclass(type(value), (Model, QuerySet))  # isinstance would load a lazy object


def columns(entity: Any) -> dict[str, Any]:
    values = vars(entity)
    return {
        field.attname: values[field.attname]
        for field in entity._meta.concrete_fields
        if field.attname in values
    }


def related(entity: Any) -> Iterable[object]:
    if isinstance(entity, QuerySet):
        return entity._result_cache or ()
    return list(entity._state.fields_cache.values())


def snapshot(entity: Any) -> Callable[[], None]:
    if isinstance(entity, QuerySet):  # the rerun must query again, for new rows and for its locks
        cache = {name: getattr(entity, name) for name in ("_result_cache", "_prefetch_done")}
        return lambda: vars(entity).update(cache)
    others, values = dict(vars(entity)), keep_values(columns(entity))
    state, cached = dict(vars(entity._state)), dict(entity._state.fields_cache)

    def restore() -> None:
        refill(vars(entity), others | values())
        refill(vars(entity._state), state | {"fields_cache": dict(cached)})

    return restore
