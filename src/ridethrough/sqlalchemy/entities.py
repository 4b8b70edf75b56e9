"""ORM objects, as the engine needs to see them across a rerun."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import inspect
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.attributes import instance_state

from ridethrough.engine.guests.carried import keep_values, refill
from ridethrough.sqlalchemy import private


def is_entity(value: object) -> bool:
    return hasattr(type(value), "__mapper__") and isinstance(inspect(value, raiseerr=False), InstanceState)


def _loaded(state: InstanceState[Any], attributes: Any) -> dict[str, Any]:
    return {key: state.dict[key] for key in attributes.keys() if key in state.dict}  # noqa: SIM118


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | set) else [value]


def columns(entity: Any) -> dict[str, Any]:
    """With the size of each collection: a backref adds to one before the object is ever saved."""
    state = instance_state(entity)
    loaded, queued = _loaded(state, state.mapper.relationships), private.queued_members(state)
    collections = [each.key for each in state.mapper.relationships if each.uselist]
    sizes = {key: len(loaded.get(key, ())) + len(queued.get(key, ())) for key in collections}
    return _loaded(state, state.mapper.column_attrs) | sizes


def related(entity: Any) -> list[object]:
    state = instance_state(entity)
    keys = state.mapper.relationships.keys()
    # What was removed from a collection is still in its committed state, and is deleted by the flush.
    values = [source[key] for source in (state.dict, state.committed_state) for key in keys if key in source]
    return [
        member for value in (*values, *private.queued_members(state).values()) for member in _members(value)
    ]


def snapshot(entity: Any) -> Callable[[], None]:
    state = instance_state(entity)
    restore_state = private.session_state(state)
    values = keep_values(_loaded(state, state.mapper.column_attrs))
    others = _loaded(state, state.mapper.relationships)
    contents = [
        (value, kind(value))
        for value in others.values()
        for kind in (dict, list, set)
        if isinstance(value, kind)
    ]

    def restore() -> None:
        # Straight into the instance's dict: setting attributes would record these as new changes.
        for key in (*state.mapper.column_attrs.keys(), *state.mapper.relationships.keys()):
            vars(entity).pop(key, None)
        vars(entity).update(values() | others)
        for collection, content in contents:
            refill(collection, content)
        restore_state()

    return restore


def load_expired(session: Session, result: object) -> None:
    """Read what the flush left for the server to say, while the returned objects still have a session."""
    for value in result if isinstance(result, list | tuple) else [result]:
        if is_entity(value) and (state := instance_state(value)).persistent and state.expired_attributes:
            session.refresh(value, list(state.expired_attributes))
