"""Model instances, as the engine needs to see them across a rerun."""

from collections.abc import Callable
from typing import Any

from django.db.models import Model

from ridethrough.engine.guests.carried import detached_copy


def is_entity(value: object) -> bool:
    return issubclass(type(value), Model)  # isinstance would load a lazy object


def columns(entity: Any) -> dict[str, Any]:
    values = vars(entity)
    return {
        field.attname: values[field.attname]
        for field in entity._meta.concrete_fields
        if field.attname in values
    }


def snapshot(entity: Any) -> Callable[[], None]:
    values, state = detached_copy(vars(entity)), detached_state(entity._state)

    def restore() -> None:
        vars(entity).clear()
        vars(entity).update(detached_copy(values))
        vars(entity._state).clear()
        vars(entity._state).update(state, fields_cache=dict(state["fields_cache"]))

    return restore


def detached_state(state: Any) -> dict[str, Any]:
    return {**vars(state), "fields_cache": dict(state.fields_cache)}
