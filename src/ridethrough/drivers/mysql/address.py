"""MySQL's URLs as people paste them, and a framework's parameters. No error here quotes a password."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from ridethrough.drivers.addresses import ESCAPING, WANTED, endpoints, public_url, split_url
from ridethrough.engine.ports import Endpoint, Wanted
from ridethrough.errors import InvalidValue

PORT = 3306
DRIVERS = {
    "": "",
    "pymysql": "pymysql",
    "mysqldb": "mysqldb",
    "mysqlclient": "mysqldb",
    "aiomysql": "aiomysql",
}

_EXAMPLE = "mysql://user:password@host1:3306,host2:3306/database"
_CONNECT_TIMEOUT = 5.0
_SSL_MODES = ["disabled", "preferred", "required", "verify_ca", "verify_identity"]
_LIBPQ_SSL_MODES = dict(
    zip(["disable", "prefer", "require", "verify_ca", "verify_full"], _SSL_MODES, strict=True)
)
# Those that a server takes from a client, and that Python can encode.
_CHARSETS = (
    *("utf8mb4", "utf8mb3", "ascii", "latin1", "latin2", "latin5", "latin7", "greek", "hebrew", "koi8r"),
    *("koi8u", "cp850", "cp852", "cp866", "cp932", "cp1250", "cp1251", "cp1256", "cp1257", "macroman"),
    *("big5", "euckr", "gb2312", "gb18030", "gbk", "sjis", "tis620", "ujis"),
)
_FOR_THE_DRIVER = ("charset", "init_command", "sql_mode", "read_default_file", "read_default_group")
_OPTIONS = (
    *(
        "user",
        "password",
        "database",
        "host",
        "port",
        "unix_socket",
        "target_session_attrs",
        "connect_timeout",
    ),
    *("ssl_mode", "ssl_ca", "ssl_cert", "ssl_key", "local_infile", *_FOR_THE_DRIVER),
)
_SPELLINGS = {"sslmode": "ssl_mode", "socket": "unix_socket", "passwd": "password", "db": "database"}


@dataclass(frozen=True)
class Address:
    hosts: list[Endpoint]
    wanted: Wanted
    connect_timeout: float
    scheme: str = "mysql"
    driver: str = ""
    options: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def database(self) -> str:
        return self.options.get("database", "")

    def __str__(self) -> str:
        return self.url(self.options.get("user", ""))

    def url(self, user: str = "") -> str:
        return public_url(self.scheme, user, self.hosts, self.database)


def parse_address(url: str) -> Address:
    scheme, separator, rest = url.partition("://")
    scheme, _, driver = scheme.lower().partition("+")
    if scheme.startswith("jdbc:") or not separator:
        raise InvalidValue(f"Leave out any 'jdbc:', and write the address as {_EXAMPLE}.")
    if driver not in DRIVERS:
        raise InvalidValue(
            "MySQL's drivers here are pymysql, mysqldb and aiomysql. Or leave the '+driver' out."
        )
    login, hosts, database, query = split_url(rest)
    user, _, password = login.partition(":")
    if any(re.search(r"%(?![0-9a-fA-F]{2})", part) for part in (login, database)):
        raise InvalidValue(f"The address has a % that begins no escape. {ESCAPING}")
    given = {
        "user": user,
        "password": password,
        "host": hosts,
        "database": database.strip().removesuffix("/"),
    }
    options = {key: unquote(value) for key, value in given.items() if value} | _options_in(query)
    if any(key != "password" and "password=" in value.lower() for key, value in options.items()):
        raise InvalidValue(
            "A password has ended up inside another value. Options follow a ? and are joined with &."
        )
    if not re.fullmatch(r"[\w,]*", options.get("sql_mode", "")):
        raise InvalidValue("sql_mode must be names of modes, separated by commas.")
    if "ssl_mode" in options:
        mode = options["ssl_mode"].lower().replace("-", "_")
        options["ssl_mode"] = _LIBPQ_SSL_MODES.get(mode, mode)
        if options["ssl_mode"] not in _SSL_MODES:
            raise InvalidValue(f"ssl_mode must be one of: {', '.join(_SSL_MODES)}.")
    if "charset" in options:
        options["charset"] = _charset(options["charset"])
    return _address(options, scheme, DRIVERS[driver])


def _charset(given: str) -> str:
    name = re.sub(r"[-_ ]", "", given.lower())
    if name in ("", "utf8"):  # to a server, utf8 is the one that lacks emoji
        return "utf8mb4"
    if name not in _CHARSETS:
        raise InvalidValue(f"Leave charset out, or give one of: {', '.join(_CHARSETS)}.")
    return name


def address_from(params: Mapping[str, Any]) -> Address:
    """From what a framework would give its driver."""
    spelled = {_SPELLINGS.get(key, key): value for key, value in params.items() if value is not None}
    kept = ("user", "database", "host", "port", "unix_socket", "target_session_attrs", "connect_timeout")
    return _address(
        {
            key: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            for key, value in spelled.items()
            if key in kept
        }
    )


def _options_in(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, _, value in (pair.strip().partition("=") for pair in query.split("&") if pair.strip()):
        key = name.lower().replace("-", "_")
        if (key := _SPELLINGS.get(key, key)) not in _OPTIONS:
            similar = difflib.get_close_matches(key, _OPTIONS, n=1)
            remedy = f"Did you mean {similar[0]}?" if similar else f"They are {', '.join(_OPTIONS)}."
            raise InvalidValue(f"The address has an option that MySQL's do not include. {remedy}")
        is_list = key in ("host", "port") and key in options
        options[key] = f"{options[key]},{unquote(value)}" if is_list else unquote(value)
    return options


def _address(options: dict[str, str], scheme: str = "mysql", driver: str = "") -> Address:
    host, port = options.pop("host", ""), options.pop("port", "")
    hosts = endpoints(options.pop("unix_socket", "") or host or "localhost", port, PORT)
    if (wanted := WANTED.get(options.pop("target_session_attrs", "primary"))) is None:
        raise InvalidValue(f"target_session_attrs must be one of: {', '.join(WANTED)}.")
    if not re.fullmatch(
        r"\d+(\.\d*)?", timeout := options.pop("connect_timeout", str(_CONNECT_TIMEOUT)), re.ASCII
    ):
        raise InvalidValue("connect_timeout must be a number of seconds.")
    return Address(hosts, wanted, float(timeout) or float("inf"), scheme, driver, options)


def driver_options(address: Address) -> dict[str, Any]:
    """Those that every driver spells alike."""
    options = address.options
    params: dict[str, Any] = {
        key: options[key] for key in ("user", "password", *_FOR_THE_DRIVER) if key in options
    }
    if options.get("local_infile", "").lower() in ("1", "true", "on", "yes"):
        params["local_infile"] = True
    return {"charset": "utf8mb4"} | params
