"""Connecting to one chosen host.

A server blocks a client's address after max_connect_errors unfinished logins in a row. So a login that
nobody waits for any more is still finished, and then ended properly.
"""

import contextlib
import ssl
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ridethrough.dialects.mysql import MySQL, errors
from ridethrough.drivers.base import Driver
from ridethrough.drivers.logins import connect_aside, connect_in_task
from ridethrough.drivers.mysql import private
from ridethrough.drivers.mysql.address import Address, driver_options, parse_address
from ridethrough.drivers.mysql.native import NativeMySQLLink
from ridethrough.drivers.mysql.option_file import check_option_file
from ridethrough.engine.ports import Dial, Endpoint
from ridethrough.errors import InvalidValue, SetupError
from ridethrough.runtime.base import SocketRuntime

LONGEST_LOGIN = 30

_MODULES = {"pymysql": "pymysql", "mysqldb": "MySQLdb", "aiomysql": "aiomysql"}


def open_driver(url: str) -> Driver:
    address = parse_address(url)
    dialect = MySQL(address.database)
    login = (address.driver, frozenset(address.options.items()), address.connect_timeout)
    return Driver(address, dialect, login, partial(_dialler, address, dialect))


def aimed(params: Mapping[str, Any], endpoint: Endpoint, driver: str) -> dict[str, Any]:
    """A driver's parameters, for the one host that the gate chose."""
    params = {
        key: value for key, value in params.items() if key not in ("target_session_attrs", "unix_socket")
    }
    params["connect_timeout"] = LONGEST_LOGIN
    if endpoint.host.startswith("/"):
        return params | {"host": "localhost", "port": endpoint.port, "unix_socket": endpoint.host}
    # A certificate is checked against the name. And to mysqlclient, localhost means its usual socket.
    checks_name = any(
        key.startswith("ssl") and value and _checks_name(key, value) for key, value in params.items()
    )
    by_name = checks_name or (endpoint.host == "localhost" and driver == "mysqldb")
    return params | {
        "host": endpoint.host if by_name else endpoint.address or endpoint.host,
        "port": endpoint.port,
    }


def _checks_name(key: str, value: Any) -> bool:
    return bool(
        getattr(value, "check_hostname", key != "ssl_disabled" and value not in ("DISABLED", "PREFERRED"))
    )


def log_in(connect: Callable[..., Any], params: dict[str, Any], driver: str) -> Any:
    check_option_file(params, driver)
    with _explaining():
        if driver != "pymysql":
            return connect(**params)
        # Left to itself, it would read the system's certificates for each login, and then not use them.
        is_default = not any(key.startswith(("ssl", "read_default")) for key in params)
        connection = connect(**params | ({"ssl": _unverified()} if is_default else {}), defer_connect=True)
        private.log_in_pymysql(connection, LONGEST_LOGIN, is_default)
    return connection


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if errors.number(error) == errors.HOST_BLOCKED:
            error.add_note(
                "The server has blocked this machine after max_connect_errors unfinished logins, as from a "
                "health check that only opens the port. Run `mysqladmin flush-hosts`, and raise that setting."
            )
        raise


def _dialler(address: Address, dialect: MySQL, runtime: SocketRuntime) -> Dial:
    name = "aiomysql" if runtime.is_async else _blocking_driver(address.driver)
    if not find_spec(_MODULES[name]):
        needed = "mysqlclient" if name == "mysqldb" else "'ridethrough[mysql]'"
        raise SetupError(f"MySQL needs its driver: pip install {needed}")
    module = import_module(_MODULES[name])
    params = driver_options(address) | tls_options(address, name)
    check_option_file(params, name)
    params |= {"autocommit": True, "client_flag": private.MULTI_STATEMENTS}
    if name != "mysqldb" and "password" in params:  # these two would send it as Latin-1
        params["password"] = params["password"].encode().decode("latin-1")
    if name == "aiomysql" and "sql_mode" in params:  # it puts this into SQL as it is
        params["sql_mode"] = f"'{params['sql_mode']}'"
    if address.database:
        params["db" if name == "aiomysql" else "database"] = address.database

    async def log_in_async(params: dict[str, Any]) -> Any:
        check_option_file(params, name)  # it is read again for each login, and may have changed
        with _explaining():
            connection = module.Connection(**params)
            await private.log_in_aiomysql(
                connection, needs_tls=params.get("ssl") not in (None, _unverified())
            )
        return connection

    async def dial(endpoint: Endpoint, give_up: Callable[[], bool]) -> NativeMySQLLink:
        ends, place = runtime.now() + address.connect_timeout, aimed(params, endpoint, name)
        timed_out = module.OperationalError(2003, "the login was not answered in time")

        def is_over() -> bool:
            return give_up() or runtime.now() >= ends

        if runtime.is_async:
            connection = await connect_in_task(log_in_async(place), is_over, timed_out, LONGEST_LOGIN)
        else:
            connection = connect_aside(partial(log_in, module.connect, place, name), is_over, timed_out)
        return NativeMySQLLink(connection, dialect)

    return dial


def _blocking_driver(named: str) -> str:
    if named in ("pymysql", "mysqldb"):
        return named
    return "mysqldb" if not find_spec("pymysql") and find_spec("MySQLdb") else "pymysql"


def tls_options(address: Address, driver: str) -> dict[str, Any]:
    options = address.options
    files = {name: options[f"ssl_{name}"] for name in ("ca", "cert", "key") if f"ssl_{name}" in options}
    mode = options.get("ssl_mode") or ("verify_ca" if "ca" in files else "required" if files else "preferred")
    if driver == "mysqldb":
        return {"ssl_mode": mode.upper()} | ({"ssl": files} if files else {})
    if mode == "disabled":
        return {"ssl_disabled": True} if driver == "pymysql" else {}
    if mode == "preferred":
        return {} if driver == "pymysql" else {"ssl": _unverified()}
    return {"ssl": _context(mode, files.get("ca"), files.get("cert"), files.get("key"))}


@cache
def _unverified() -> ssl.SSLContext:
    return _context("preferred", None, None, None)


def _context(mode: str, ca: str | None, cert: str | None, key: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify_identity"
    try:
        if not mode.startswith("verify"):
            context.verify_mode = ssl.CERT_NONE
        elif ca:
            context.load_verify_locations(ca)
        else:
            context.load_default_certs()
        if cert:
            context.load_cert_chain(cert, key)
    except OSError as error:
        raise InvalidValue(f"The file of ssl_ca, ssl_cert or ssl_key cannot be used: {error}") from None
    return context
