"""Addresses as people paste them. libpq does the parsing; no error here quotes what may be a password."""

import configparser
import difflib
import os
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from ridethrough.drivers.addresses import ESCAPING, WANTED, endpoints, public_url, split_url, tidy
from ridethrough.engine.ports import Endpoint, Wanted
from ridethrough.errors import InvalidValue

LIBPQ_KEYWORDS = {option.keyword.decode() for option in pq.Conninfo.parse(b"")}

_EXAMPLE = "postgresql://user:password@host1:5432,host2:5432/database"

# Found dead within about 30 s, where the operating system would take from 15 minutes to 2 hours.
_DEFAULTS = {
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_CONNECT_TIMEOUT = 5

# We choose the host, so these never reach libpq as the user wrote them.
_OURS = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "load_balance_hosts": "PGLOADBALANCEHOSTS",
    "connect_timeout": "PGCONNECT_TIMEOUT",
}
_CHOICES = {
    "target_session_attrs": list(WANTED),
    "load_balance_hosts": ["disable", "random"],
    "sslmode": ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"],
}


@dataclass(frozen=True)
class Address:
    hosts: list[Endpoint]
    wanted: Wanted
    connect_timeout: float
    options: Mapping[str, str] = field(repr=False)

    @property
    def keepalives(self) -> dict[str, str]:
        return {key: self.options[key] for key in _DEFAULTS}

    def __str__(self) -> str:
        """As a URL, without the password."""
        return self.url(self.options.get("user", ""))

    def url(self, user: str = "") -> str:
        return public_url("postgresql", user, self.hosts, self.options.get("dbname", ""))


def parse_address(text: object) -> Address:
    text = tidy(text)
    if not text and not any(os.environ.get(name) for name in ("PGHOST", "PGDATABASE", "PGSERVICE")):
        raise InvalidValue(f"The address is empty, and no PGHOST is set. Give one such as {_EXAMPLE}.")
    options = _parse_url(text) if re.match(r"[\w+:.=-]+://", text) else _parse(text)
    return address_from(options)


def libpq_options(params: Mapping[str, Any]) -> dict[str, str]:
    """Those of a framework's connect parameters that are libpq's, as text."""
    return {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for key, value in params.items()
        if key in LIBPQ_KEYWORDS and value is not None
    }


def address_from(options: Mapping[str, str]) -> Address:
    """From libpq's keywords, with the service file and the environment behind them."""
    from_environment = {key: value for key, name in _OURS.items() if (value := os.environ.get(name))}
    options = _DEFAULTS | from_environment | _service(options) | dict(options)
    if any(
        key not in ("password", "sslpassword") and "password=" in value.lower()
        for key, value in options.items()
    ):
        raise InvalidValue(
            "A password has ended up inside another value. In a URL, options follow a ? and are joined "
            "with &. As key=value pairs, they are separated by spaces."
        )
    for key, choices in _CHOICES.items():
        if options.get(key, choices[0]) not in choices:
            raise InvalidValue(f"{key} must be one of: {', '.join(choices)}.")
    ours = {key: options.pop(key, "") for key in _OURS}
    hosts = endpoints(ours["host"], ours["port"], 5432, ours["hostaddr"])
    if ours["load_balance_hosts"] == "random":
        random.shuffle(hosts)
    if not re.fullmatch(r"-?\d*", ours["connect_timeout"], re.ASCII):
        raise InvalidValue("connect_timeout must be a whole number of seconds.")
    timeout = int(ours["connect_timeout"] or _CONNECT_TIMEOUT)
    wanted = WANTED[ours["target_session_attrs"] or "primary"]
    return Address(hosts, wanted, timeout if timeout > 0 else float("inf"), options)


def _parse_url(url: str) -> dict[str, str]:
    scheme, rest = url.split("://", 1)
    if "=" in scheme:
        raise InvalidValue("The address begins with a variable's name. Give only the part after the '='.")
    if scheme.lower().startswith("jdbc:"):
        raise InvalidValue(f"That is a JDBC address. Leave out 'jdbc:', as in {_EXAMPLE}.")
    if scheme.lower().partition("+")[0] not in ("postgresql", "postgres"):
        raise InvalidValue(
            f"The scheme {scheme.partition(':')[0]!r} is not supported. Use mysql, mariadb, mssql, sqlite "
            f"or {_EXAMPLE}."
        )
    login, hosts, database, query = split_url(rest)
    at, login = "@" * bool(login), login.replace("@", "%40").replace(" ", "%20")
    pairs = [pair.strip().partition("=") for pair in query.split("&") if pair.strip()]
    listed = {key: [unquote(value) for name, _, value in pairs if name == key] for key in ("host", "port")}
    others = "&".join("".join(pair).replace(" ", "%20") for pair in pairs if pair[0] not in listed)
    options = _parse(f"postgresql://{login}{at}{hosts}/{database.strip().replace(' ', '%20')}?{others}")
    return options | {key: ",".join(values) for key, values in listed.items() if values}


def _parse(text: str) -> dict[str, str]:
    try:
        return {key: str(value) for key, value in conninfo_to_dict(text).items()}
    except (psycopg.ProgrammingError, UnicodeError) as error:
        complaint = str(error) if isinstance(error, psycopg.Error) else "it is not valid UTF-8"
    # Raised out here, so that libpq's own error, which quotes the address, is not attached.
    problem = re.sub(
        r'(?<!missing )(?<!separator )"(?!=").*', "", complaint.replace('"="', "'='"), flags=re.DOTALL
    )
    unknown = re.search(r'(?:option|parameter):? "(\w+)"', complaint)
    similar = difflib.get_close_matches(unknown[1].lower(), LIBPQ_KEYWORDS, n=1) if unknown else []
    if similar:
        remedy = f"Did you mean {similar[0]}?"
    elif unknown:
        remedy = "Only libpq's connection parameters are understood."
    else:
        remedy = ESCAPING if "://" in text else f"Quote values that have spaces, or use {_EXAMPLE}."
    raise InvalidValue(
        f"The address cannot be read: {problem.strip().removesuffix(' after').rstrip(':')}. {remedy}"
    )


def _service(options: Mapping[str, str]) -> dict[str, str]:
    """The hosts that a service file gives. libpq reads the rest of it, and reports a missing service."""
    if not (name := options.get("service") or os.environ.get("PGSERVICE")):
        return {}
    system_file = os.path.join(os.environ.get("PGSYSCONFDIR", "/etc/postgresql-common"), "pg_service.conf")
    for path in (os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"), system_file):
        services = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
        services.read(path)
        if services.has_section(name):
            return {key: value for key, value in services[name].items() if key in _OURS}
    raise InvalidValue(f"The service {name!r} is not in PGSERVICEFILE, ~/.pg_service.conf or {system_file}.")
