"""The ORM's calls that open a transaction of their own, and requests, made to rerun whole.

Django has no hook around them, so these few methods are wrapped. For other backends they do nothing.
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from django.apps import apps
from django.core.handlers.base import BaseHandler
from django.db import connections, router
from django.db.models import Model, QuerySet
from django.db.models.deletion import Collector

from ridethrough.django.decorator import rerun, touch
from ridethrough.engine.guests.carried import refill


def warn_if_apps_are_loading(cursor: Any) -> None:
    if not apps.ready and not apps.stored_app_configs:
        warnings.warn(cursor.APPS_NOT_READY_WARNING_MSG, category=RuntimeWarning, stacklevel=1)


@functools.cache
def install() -> None:
    for owner, name, wrap in (
        (Model, "save_base", _save),
        (QuerySet, "bulk_create", _bulk),
        (QuerySet, "bulk_update", _bulk),
        (Collector, "delete", _delete),
        (BaseHandler, "make_view_atomic", _make_view_atomic),
    ):
        own = getattr(owner, name)
        setattr(owner, name, functools.wraps(own)(functools.partialmethod(wrap, own).__get__(None, owner)))


def _rerun_own_transaction(alias: str, call: Callable[[], Any], instances: Iterable[Any]) -> Any:
    connection = connections[alias]
    if not hasattr(connection, "ridethrough") or connection.in_atomic_block:
        return call()
    # Only Django runs here, and it changes no value in place, so a shallow copy is enough.
    instances = [each for each in instances if isinstance(each, Model)]
    values = [each.__dict__.copy() for each in instances]
    adding, databases = [each._state.adding for each in instances], [each._state.db for each in instances]

    def put_back() -> None:
        for instance, kept, is_new, database in zip(instances, values, adding, databases, strict=True):
            refill(vars(instance), kept)
            instance._state.adding, instance._state.db = is_new, database

    return rerun(connection, call, [], before_rerun=put_back, keep_types=True)


def _save(instance: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    touch([instance])
    if not instance._meta.concrete_model._meta.parents:
        return own(instance, *args, **kwargs)
    alias = kwargs.get("using") or router.db_for_write(type(instance), instance=instance)
    return _rerun_own_transaction(alias, lambda: own(instance, *args, **kwargs), [instance])


def _bulk(queryset: Any, own: Any, objs: Any, *args: Any, **kwargs: Any) -> Any:
    objs = objs if isinstance(objs, list | tuple) or not objs else list(objs)
    touch(objs or ())
    alias = queryset._db or router.db_for_write(queryset.model, **queryset._hints)
    return _rerun_own_transaction(alias, lambda: own(queryset, objs, *args, **kwargs), objs or ())


def _delete(collector: Any, own: Any) -> Any:
    touch(
        [instance for instances in collector.data.values() for instance in instances]
    )  # it clears their ids
    return _rerun_own_transaction(collector.using, lambda: own(collector), [])


def _make_view_atomic(handler: Any, own: Any, view: Any) -> Any:
    exempt = getattr(view, "_non_atomic_requests", ())
    rerunning = [
        connection
        for alias in connections
        if alias not in exempt
        and getattr(getattr(connection := connections[alias], "ridethrough", None), "rerun_requests", False)
    ]
    atomic_view = own(handler, view)
    if not rerunning:
        return atomic_view

    @functools.wraps(atomic_view)
    def rerunning_view(*args: Any, **kwargs: Any) -> Any:
        connection = connections[rerunning[0].alias]
        if connection.in_atomic_block:  # a test case's
            return atomic_view(*args, **kwargs)
        return rerun(connection, lambda: atomic_view(*args, **kwargs), [*args, *kwargs.values()])

    return rerunning_view
