"""Connecting as the engine would, with its events and its creator, but to the host that the gate chose."""

import asyncio
import ssl
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

from sqlalchemy.engine import Engine

from ridethrough.coroutines import drive
from ridethrough.dialects.base import Dialect
from ridethrough.drivers.base import Address
from ridethrough.drivers.logins import connect_aside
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
    DRIVERS: tuple[str, ...]
    dialect: Dialect
    _connect_timeout = 15.0
    _levels_travel = False
    """Setting an isolation level takes a round trip."""
    _probes_by_params = False
    """Probes are given the parameters that the driver would have been, and connect in their own way."""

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
        self._operational_error: Callable[[str], Exception] = dialect.loaded_dbapi.OperationalError
        self.address = self._read_address(engine, target)
        self._driver_connect = dialect.connect
        dialect.connect = self._connect_as_aimed  # type: ignore[method-assign]
        self._links: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._driver_set_level = dialect.set_isolation_level
        dialect.set_isolation_level = self._set_level  # type: ignore[method-assign]

    def note_caller(self) -> None:
        if self._is_async:
            self._loop = asyncio.get_running_loop()

    async def dial(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        return self._link(self._create(_Aim(endpoint, False), give_up, self._is_async))

    async def probe(self, endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
        """On the prober's threads."""
        if not self._is_async:
            return await self._probe_with(
                self._create(_Aim(endpoint, self._probes_by_params), give_up, False), endpoint, give_up
            )

        from ridethrough.sqlalchemy.greenlets import LinkOnLoop, end_loop, run_on

        async def create() -> Any:
            made = self._create(_Aim(endpoint, self._probes_by_params), give_up, True)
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
        return await self._probe_by(made, endpoint, give_up)

    def _create(self, aim: _Aim, give_up: Callable[[], bool], in_task: bool) -> Any:
        record = pool_record.get() or SimpleNamespace(info={}, record_info={})
        ends = THREADS.now() + self._connect_timeout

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
        return aside(create, lambda: give_up() or THREADS.now() >= ends, self._timed_out())

    def _connect_as_aimed(self, *args: Any, **params: Any) -> Any:
        aim, ours = _aim.get(), self._params
        # A do_connect listener that names another host is left to it.
        if aim is None or ours is None or any(params.get(key) != ours.get(key) for key in _PLACE):
            return self._driver_connect(*args, **params)
        params = self._aimed(params, aim.endpoint)
        return _Params(params) if aim.only_params else self._connect(*args, **params)

    def _link(self, connection: Any) -> Link:
        link: Any = self._new_link(connection)
        link.dbapi_connection, link.level, link.guest = connection, None, lambda: None
        self._links[id(connection)] = link
        result: Link = link
        return result

    def _creators_host(self) -> list[Endpoint]:
        return [Endpoint(f"creator-{id(self):x}", 0, "")]

    # What differs between databases

    def _read_address(self, engine: Engine, target: str | None) -> Address:
        raise NotImplementedError

    def _new_link(self, connection: Any) -> Link:
        raise NotImplementedError

    def _timed_out(self) -> Exception:
        diagnose(
            error := self._operational_error("the login was not answered in time"), Transient.NOT_APPLIED
        )
        return error

    def _aimed(self, params: dict[str, Any], endpoint: Endpoint) -> dict[str, Any]:
        """The user's connect parameters, for the one host that the gate chose."""
        return params

    def _connect(self, *args: Any, **params: Any) -> Any:
        return self._driver_connect(*args, **params)

    async def _probe_by(
        self, params: dict[str, Any], endpoint: Endpoint, give_up: Callable[[], bool]
    ) -> Link:
        raise NotImplementedError

    def copy_characteristics(self, old: Any, new: Any) -> None:
        """Give a replacement's link what execution options had set on the old one's connection."""
        if old.level and old.level != new.level:
            self._set_level(new.dbapi_connection, old.level)

    def _set_level(self, dbapi_connection: Any, level: Any) -> None:
        """Most drivers cannot say which isolation level they were given, so their link remembers it."""
        link = self._links.get(id(getattr(dbapi_connection, "dbapi_connection", dbapi_connection)))
        guest = link and self._levels_travel and link.guest()
        if guest and guest.lease.latest is link:
            drive(guest.set_mode(lambda: self._driver_set_level(dbapi_connection, level)))
        else:
            self._driver_set_level(dbapi_connection, level)
        if link:
            link.level = level
