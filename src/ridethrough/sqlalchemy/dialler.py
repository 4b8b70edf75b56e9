"""Connecting as the engine would, with its events and its creator, but to the host that the gate chose."""

import asyncio
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import psycopg
from sqlalchemy.engine import Engine

from ridethrough.drivers.guests import connect_aside, libpq_params
from ridethrough.drivers.psycopg.address import LIBPQ_KEYWORDS, Address, address_from
from ridethrough.drivers.psycopg.connect import dialler
from ridethrough.drivers.psycopg.guest import PsycopgGuestLink
from ridethrough.engine.ports import Endpoint, Link
from ridethrough.runtime.base import SocketRuntime
from ridethrough.runtime.threads import THREADS
from ridethrough.sqlalchemy import private
from ridethrough.transient import Transient, diagnose

_PLACE = ("host", "hostaddr", "port")

pool_record: ContextVar[Any] = ContextVar("ridethrough_pool_record", default=None)


class _Aim(NamedTuple):
    endpoint: Endpoint
    only_params: bool


_aim: ContextVar[_Aim | None] = ContextVar("ridethrough_aim", default=None)


class _Params(dict[str, Any]):
    """What the driver would have been called with."""

    def close(self) -> None:
        pass


class Dialler:
    def __init__(self, engine: Engine, target: str | None) -> None:
        dialect = engine.dialect
        self._driver = dialect.driver
        self._is_async = dialect.is_async
        self._creator = private.creator_of(engine)
        self._params = private.connect_params(engine)
        self._loop: asyncio.AbstractEventLoop | None = None
        self.runtime: SocketRuntime = THREADS
        if self._is_async:
            from ridethrough.sqlalchemy.greenlets import GREENLETS

            self.runtime = GREENLETS
        self.address = self._address(engine, target)
        self._driver_connect = dialect.connect
        dialect.connect = self._connect_as_aimed  # type: ignore[method-assign]

    def note_caller(self) -> None:
        if self._is_async:
            self._loop = asyncio.get_running_loop()

    async def dial(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        return self._link(self._create(_Aim(endpoint, False), give_up, self._is_async))

    async def probe(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        """On the prober's threads. With libpq's parameters, our own connect gives a refusal's code too."""
        is_libpq = self._driver != "asyncpg" and self._params is not None
        if not self._is_async:
            return await self._probe_with(
                self._create(_Aim(endpoint, is_libpq), give_up, False), endpoint, give_up
            )

        from ridethrough.sqlalchemy.greenlets import LinkOnLoop, end_loop, run_on

        async def create() -> Any:
            made = self._create(_Aim(endpoint, is_libpq), give_up, True)
            return made if isinstance(made, _Params) else self._link(made)

        # A user's creator may depend on the application's loop.
        own_loop = self._params is not None or self._loop is None
        loop = asyncio.new_event_loop() if own_loop or self._loop is None else self._loop
        made = None
        try:
            made = run_on(loop, own_loop, create())
        finally:
            if own_loop and (made is None or isinstance(made, _Params)):
                end_loop(loop)
        if isinstance(made, _Params):
            return await self._probe_with(made, endpoint, give_up)
        return LinkOnLoop(made, loop, own_loop)

    async def _probe_with(self, made: Any, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        if not isinstance(made, _Params):
            return self._link(made)
        options = {
            key: str(value) for key, value in made.items() if key in LIBPQ_KEYWORDS and value is not None
        }
        return await dialler(address_from(options), THREADS)(endpoint, give_up)

    def _create(self, aim: _Aim, give_up: Callable[[], bool], in_task: bool) -> Any:
        record = pool_record.get() or SimpleNamespace(info={}, record_info={})
        ends = THREADS.now() + self.address.connect_timeout

        def create() -> Any:
            _aim.set(aim)  # in the thread's or the task's own context
            try:
                return self._creator(record)
            except OSError as error:  # asyncpg lets these through
                hopeless = isinstance(error, ssl.SSLCertVerificationError) or "rejected SSL" in str(error)
                diagnose(error, None if hopeless else Transient.NOT_APPLIED)
                raise

        aside: Any = connect_aside
        if in_task:
            from ridethrough.sqlalchemy.greenlets import connect_in_task as aside
        timed_out = psycopg.errors.ConnectionTimeout("connection timeout expired")
        return aside(create, lambda: give_up() or THREADS.now() >= ends, timed_out)

    def _connect_as_aimed(self, *args: Any, **params: Any) -> Any:
        aim, ours = _aim.get(), self._params
        # A do_connect listener that names another host is left to it.
        if aim is None or ours is None or any(params.get(key) != ours.get(key) for key in _PLACE):
            return self._driver_connect(*args, **params)
        endpoint = aim.endpoint
        if self._driver == "asyncpg":
            params.pop("target_session_attrs", None)
            # Its certificate is checked against the name that it is given, so with TLS it gets the name.
            host = endpoint.host if params.get("ssl") else endpoint.address or endpoint.host
            return self._driver_connect(*args, **params | {"host": host or None, "port": endpoint.port})
        params = libpq_params(params, self.address, endpoint)
        return _Params(params) if aim.only_params else self._driver_connect(*args, **params)

    def _link(self, connection: Any) -> Link:
        link: Any
        if self._driver == "asyncpg":
            from ridethrough.sqlalchemy.asyncpg import AsyncpgLink

            link = AsyncpgLink(connection)
        elif self._driver == "psycopg2":
            from ridethrough.drivers.psycopg2 import Psycopg2Link

            link = Psycopg2Link(connection)
        else:
            link = PsycopgGuestLink(
                connection.driver_connection if self._is_async else connection, self.runtime
            )
        link.dbapi_connection = connection
        result: Link = link
        return result

    def _address(self, engine: Engine, target: str | None) -> Address:
        params = self._params or {}
        options = {
            key: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            for key, value in params.items()
            if key
            in (*_PLACE, "target_session_attrs", "connect_timeout", "load_balance_hosts", "service", "user")
        }
        options["dbname"] = params.get("dbname") or params.get("database") or engine.url.database or ""
        address = address_from(options | ({"target_session_attrs": target} if target else {}))
        if self._params is None or "dsn" in params or "conninfo" in params:
            self._params = None
            return replace(address, hosts=[Endpoint(f"creator-{id(self):x}", 5432, "")])
        return address
