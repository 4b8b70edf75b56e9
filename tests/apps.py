"""Every front end and driver behind one small interface, so that the fault suite is written once.

`transactional(body)` reruns, `transaction(body)` is the framework's own block, and `autocommit(sql)` is a
statement outside any. A body gets `sql(text)`, which returns rows or the new id, and `on_commit(callback)`.
"""

import asyncio
import itertools
import os
import threading
from functools import partial
from types import SimpleNamespace

import django
import psycopg
import pymysql
import pytest
import sqlalchemy as sa
from django.conf import settings
from django.db import connections, transaction
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker
from sqlalchemy.util import await_only, greenlet_spawn
from support import Awaited, MySQLdb

import ridethrough
import ridethrough.django
import ridethrough.sqlalchemy as rts
from ridethrough.sqlalchemy.protection import protection_of


def like(body, adapter):
    """Give the adapter the name and the return type that keys go by."""
    adapter.__qualname__ = body.__qualname__
    adapter.__annotations__ = body.__annotations__
    return adapter


class Blocking:
    def call(self, function, *args):
        return function(*args)

    def pause(self, function):
        """Block inside a body, without holding up other callers."""
        return function()

    def stop(self):
        pass


class OnLoop:
    def __init__(self):
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = runner.get_loop()

        def run():
            with runner:  # as asyncio.run does, it cancels what is left, such as logins to a frozen server
                self.loop.run_forever()

        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()

    def call(self, function, *args):
        return asyncio.run_coroutine_threadsafe(greenlet_spawn(function, *args), self.loop).result()

    def pause(self, function):
        return await_only(asyncio.to_thread(function))

    def stop(self):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()


class NativeApp:
    error = (psycopg.Error, pymysql.Error, (MySQLdb or pymysql).Error)

    def __init__(self, url, is_async, **options):
        self.runner = OnLoop() if is_async else Blocking()
        self.db = (
            Awaited(ridethrough.AsyncDatabase(url, **options))
            if is_async
            else ridethrough.Database(url, **options)
        )

    def _sql(self, target, text):
        has_rows = text.startswith(("SELECT", "SHOW")) or "RETURNING" in text
        return target.fetch_all(text) if has_rows else [(target.execute(text).lastrowid,)]

    def _adapt(self, body):
        def run(tx, *args):
            return body(
                SimpleNamespace(sql=partial(self._sql, tx), on_commit=tx.on_commit, savepoint=tx.savepoint),
                *args,
            )

        return like(body, run)

    def transactional(self, body, **options):
        return self.runner.call(lambda: self.db.run(self._adapt(body), **options))

    def keyed(self, key, body, *args, **options):
        return self.runner.call(lambda: self.db.run(self._adapt(body), *args, key=key, **options))

    def run_batch(self, body, *args, **options):
        return self.runner.call(lambda: self.db.run_batch(self._adapt(body), *args, **options))

    transaction = transactional

    def autocommit(self, sql):
        return self.runner.call(self._sql, self.db, sql)

    def resolve(self, token):
        return self.runner.call(self.db.resolve, token)

    def close(self):
        self.runner.call(self.db.close)
        self.runner.stop()


class SqlalchemyApp:
    error = sa.exc.DBAPIError

    def __init__(self, url, driver, is_async, engine_options=None, **options):
        self.runner, self.is_async = OnLoop() if is_async else Blocking(), is_async
        create = create_async_engine if is_async else sa.create_engine
        self.engine = rts.protect(create(rts.url(url, driver), **engine_options or {}), **options)
        self.sync_engine = getattr(self.engine, "sync_engine", self.engine)
        self.sessions = (async_sessionmaker if is_async else sessionmaker)(self.engine)

    def wait(self, result):
        return await_only(result) if self.is_async else result

    def with_session(self, function, *args, source=None, **options):
        """`function(session, *args)` under @transactional, with the blocking side of the session."""

        async def awaited(session, *args):
            return await session.run_sync(function, *args)

        decorated = rts.transactional(source or self.sessions, **options)(
            awaited if self.is_async else function
        )
        return self.runner.call(lambda: self.wait(decorated(*args)))

    def transactional(self, body, **options):
        return self.with_session(lambda session: body(self._handle(session)), **options)

    def _adapt(self, body):
        def run(session, *args):
            return body(self._handle(session), *args)

        async def awaited(session, *args):
            return await session.run_sync(run, *args)

        return like(body, awaited if self.is_async else run)

    def keyed(self, key, body, *args, **options):
        decorated = rts.transactional(self.sessions, **options)(self._adapt(body))
        return self.runner.call(lambda: self.wait(decorated.with_key(key)(*args)))

    def run_batch(self, body, *args, **options):
        return self.runner.call(
            lambda: self.wait(rts.run_batch(self.sessions, self._adapt(body), *args, **options))
        )

    def transaction(self, body):
        def run():
            with self.sync_engine.begin() as connection:
                return body(self._handle(connection))

        return self.runner.call(run)

    def autocommit(self, sql):
        return self.in_autocommit(lambda handle: handle.sql(sql))

    def in_autocommit(self, body):
        def run():
            with self.sync_engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                return body(self._handle(connection))

        return self.runner.call(run)

    def resolve(self, token):
        return self.runner.call(lambda: self.wait(rts.resolve(self.engine, token)))

    def close(self):
        self.runner.call(self.sync_engine.dispose)
        protection_of(self.engine).client.pool.close()  # or it would watch its servers for a minute more
        self.runner.stop()

    def _handle(self, target):
        def sql(text):
            result = target.execute(sa.text(text))
            return (
                [tuple(row) for row in result]
                if result.returns_rows
                else [(getattr(result.context.cursor, "lastrowid", None),)]
            )

        return SimpleNamespace(
            sql=sql, on_commit=lambda hook: rts.on_commit(target, hook), savepoint=target.begin_nested
        )


def set_up_django():
    if not settings.configured:
        os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"  # the test helpers' threads each have an event loop
        settings.configure(
            DATABASES={"default": {}},
            INSTALLED_APPS=["shop"],
            USE_TZ=True,
            ALLOWED_HOSTS=["*"],
            SECRET_KEY="x",
        )
        django.setup()


class DjangoApp:
    error = django.db.Error
    runner = Blocking()
    _numbers = itertools.count()

    def __init__(self, url, database=None, **options):
        set_up_django()
        scheme, path = url.split("://")
        engine = {"sqlite": "sqlite3", "mariadb": "mysql"}.get(scheme, scheme)
        parts, given = {}, {"NAME": path[1:]}
        if scheme != "sqlite":
            parts = psycopg.conninfo.conninfo_to_dict(f"postgresql://{path}")
            keys = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}
            given = {name: parts.pop(key) for name, key in keys.items()}
        given |= {
            "ENGINE": f"ridethrough.django.{engine}",
            "RIDETHROUGH": {k.upper(): v for k, v in options.items()},
        }
        self.alias = f"db{next(self._numbers)}"
        given |= (database or {}) | {"OPTIONS": parts | (database or {}).get("OPTIONS", {})}
        configured = connections.configure_settings({"default": given})
        connections.settings[self.alias] = configured["default"]

    @property
    def connection(self):
        return connections[self.alias]

    def transactional(self, body, **options):
        return self._request(
            ridethrough.django.transactional(using=self.alias, **options)(body), self._handle()
        )

    def transaction(self, body):
        return self._request(transaction.atomic(self.alias)(body), self._handle())

    def _adapt(self, body):
        def run(*args):
            return body(self._handle(), *args)

        return like(body, run)

    def keyed(self, key, body, *args, **options):
        decorated = ridethrough.django.transactional(using=self.alias, **options)(self._adapt(body))
        return self._request(decorated.with_key(key), *args)

    def run_batch(self, body, *args, **options):
        return self._request(
            lambda: ridethrough.django.run_batch(self._adapt(body), *args, using=self.alias, **options)
        )

    def autocommit(self, sql):
        return self._request(self.sql, sql)

    def in_autocommit(self, body):
        return self._request(body, self._handle())

    def resolve(self, token):
        return ridethrough.django.resolve(token, self.alias)

    def close(self):
        self.connection.close()
        if self.connection.vendor == "postgresql":
            self.connection.close_pool()
        self.connection.connector().client.pool.close()
        del connections[self.alias], connections.settings[self.alias]

    def sql(self, text):
        with self.connection.cursor() as cursor:
            cursor.execute(text)
            return list(cursor.fetchall()) if cursor.description else [(getattr(cursor, "lastrowid", None),)]

    def _request(self, function, *args):
        try:
            return function(*args)
        finally:
            if threading.current_thread() is threading.main_thread():
                self.connection.close_if_unusable_or_obsolete()
            else:
                self.connection.close()

    def _handle(self):
        return SimpleNamespace(
            sql=self.sql,
            on_commit=lambda hook: transaction.on_commit(hook, self.alias),
            savepoint=lambda: transaction.atomic(self.alias),
        )


SQLALCHEMY = {
    "sqlalchemy-psycopg": lambda url, **options: SqlalchemyApp(url, "psycopg", False, **options),
    "sqlalchemy-psycopg2": lambda url, **options: SqlalchemyApp(url, "psycopg2", False, **options),
    "sqlalchemy-psycopg-async": lambda url, **options: SqlalchemyApp(url, "psycopg", True, **options),
    "sqlalchemy-asyncpg": lambda url, **options: SqlalchemyApp(url, "asyncpg", True, **options),
}
DJANGO = {
    "django-persistent": lambda url, **options: DjangoApp(url, {"CONN_MAX_AGE": None}, **options),
    "django-per-request": DjangoApp,
    "django-pool": lambda url, **options: DjangoApp(
        url, {"OPTIONS": {"pool": {"min_size": 2, "max_size": 6}}}, **options
    ),
}
NATIVE = {
    "blocking": lambda url, **options: NativeApp(url, False, **options),
    "asyncio": lambda url, **options: NativeApp(url, True, **options),
}
APPS = NATIVE | SQLALCHEMY | DJANGO
MYSQL_FRAMEWORKS = {
    "sqlalchemy-pymysql": lambda url, **options: SqlalchemyApp(url, "pymysql", False, **options),
    "sqlalchemy-mysqlclient": lambda url, **options: SqlalchemyApp(url, "mysqldb", False, **options),
    "sqlalchemy-aiomysql": lambda url, **options: SqlalchemyApp(url, "aiomysql", True, **options),
} | {name: DJANGO[name] for name in ("django-persistent", "django-per-request")}
MYSQL_APPS = NATIVE | MYSQL_FRAMEWORKS
MYSQL_APPS["blocking-mysqlclient"] = lambda url, **options: NativeApp(
    url.replace("://", "+mysqldb://"), False, **options
)
ALL_APPS = APPS | MYSQL_APPS


def matrix(on_postgresql, on_mysql):
    pairs = [("postgresql", name) for name in on_postgresql]
    pairs += [(system, name) for system in ("mariadb", "mysql") for name in on_mysql]
    return pytest.mark.parametrize(("system_name", "front_end"), pairs)
