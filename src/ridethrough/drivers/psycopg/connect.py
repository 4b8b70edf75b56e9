"""Connecting to one chosen host, without blocking and with the reason for a refusal."""

import re
from collections.abc import Callable
from functools import partial

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGconn

from ridethrough.dialects import postgresql
from ridethrough.drivers.base import Driver
from ridethrough.drivers.psycopg import private
from ridethrough.drivers.psycopg.address import Address, parse_address
from ridethrough.drivers.psycopg.link import PsycopgLink
from ridethrough.engine.ports import Dial, Endpoint
from ridethrough.runtime.base import CHECK_EVERY, READ, WRITE, SocketRuntime

_CODE = re.compile(r":  (?=[A-Z]*[0-9])([0-9A-Z]{5}): ")


def open_driver(url: str) -> Driver:
    address = parse_address(url)
    login = (frozenset(address.options.items()), address.connect_timeout)
    return Driver(address, postgresql, login, partial(dialler, address))


def dialler(address: Address, runtime: SocketRuntime) -> Dial:
    async def dial(endpoint: Endpoint, give_up: Callable[[], bool]) -> PsycopgLink:
        ends = runtime.now() + address.connect_timeout
        place = {"host": endpoint.host, "hostaddr": endpoint.address, "port": str(endpoint.port)}
        conninfo = make_conninfo("", **address.options, **place, target_session_attrs="any")
        pgconn = pq.PGconn.connect_start(conninfo.encode())
        try:
            await _log_in(pgconn, runtime, lambda: give_up() or runtime.now() >= ends)
            connection_class = psycopg.AsyncConnection if runtime.is_async else psycopg.Connection
            connection = connection_class(pgconn)
            private.set_autocommit(connection, True)
            return PsycopgLink(connection, runtime)
        except BaseException:
            pgconn.finish()
            raise

    return dial


async def _log_in(pgconn: PGconn, runtime: SocketRuntime, give_up: Callable[[], bool]) -> None:
    private.show_error_codes(pgconn, True)
    state: int = pq.PollingStatus.WRITING
    while state != pq.PollingStatus.OK:
        if state == pq.PollingStatus.FAILED or pgconn.status == pq.ConnStatus.BAD:
            raise _refusal(pgconn)
        events = READ if state == pq.PollingStatus.READING else WRITE
        while not await runtime.ready(pgconn.socket, events, CHECK_EVERY):
            if give_up():
                raise psycopg.errors.ConnectionTimeout("connection timeout expired")
        state = pgconn.connect_poll()
    private.show_error_codes(pgconn, False)
    pgconn.nonblocking = 1


def _refusal(pgconn: PGconn) -> psycopg.OperationalError:
    text = pgconn.error_message.decode(errors="replace")
    readable = re.sub(r"\nLOCATION: .*", "", _CODE.sub(":  ", text)).strip()
    error = psycopg.OperationalError(f"connection failed: {readable}")
    if codes := _CODE.findall(text):
        error.sqlstate = codes[-1]
    return error
