"""ORM objects, as the engine needs to see them across a rerun."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import inspect
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.attributes import instance_state

from ridethrough.engine.guests.carried import detached_copy
from ridethrough.sqlalchemy import private


def is_entity(value: object) -> bool:
    return hasattr(type(value), "__mapper__") and isinstance(inspect(value, raiseerr=False), InstanceState)


def columns(entity: Any) -> dict[str, Any]:
    state = instance_state(entity)
    return {key: state.dict[key] for key in state.mapper.column_attrs.keys() if key in state.dict}  # noqa: SIM118


def snapshot(entity: Any) -> Callable[[], None]:
    state = instance_state(entity)
    restore_state = private.session_state(state)
    values = detached_copy(columns(entity))
    related = {key: state.dict[key] for key in state.mapper.relationships.keys() if key in state.dict}  # noqa: SIM118
    members = {key: list(value) for key, value in related.items() if isinstance(value, list)}

    def restore() -> None:
        # Straight into the instance's dict: setting attributes would record these as new changes.
        for key in (*state.mapper.column_attrs.keys(), *state.mapper.relationships.keys()):
            vars(entity).pop(key, None)
        vars(entity).update(detached_copy(values) | related)
        for key, items in members.items():
            list.__setitem__(related[key], slice(None), items)
        restore_state()

    return restore


def load_expired(session: Session, result: object) -> None:
    """Read what the flush left for the server to say, while the returned objects still have a session."""
    for value in result if isinstance(result, list | tuple) else [result]:
        if is_entity(value) and (state := instance_state(value)).persistent and state.expired_attributes:
            session.refresh(value, list(state.expired_attributes))
