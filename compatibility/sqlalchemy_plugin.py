"""Protects every engine that SQLAlchemy's test suite makes."""

import os

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart():
    if not os.environ["PROTECTED"]:
        return
    import sqlalchemy
    import sqlalchemy.ext.asyncio

    from ridethrough.sqlalchemy import protect

    for module, name in ((sqlalchemy, "create_engine"), (sqlalchemy.ext.asyncio, "create_async_engine")):
        create = getattr(module, name)
        setattr(module, name, lambda *args, create=create, **kwargs: protect(create(*args, **kwargs)))
