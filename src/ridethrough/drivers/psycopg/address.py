"""Addresses as people paste them. libpq does the parsing; no error here quotes what may be a password."""

import configparser
import difflib
import ipaddress
import os
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from ridethrough.engine.ports import Endpoint, Wanted
from ridethrough.errors import InvalidValue

LIBPQ_KEYWORDS = {option.keyword.decode() for option in pq.Conninfo.parse(b"")}

_EXAMPLE = "postgresql://user:password@host1:5432,host2:5432/database"
_ESCAPING = "If the password has any of @ / ? % or a space, write it as %40 %2F %3F %25 or %20."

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
_WANTED = {wanted.value: wanted for wanted in Wanted} | {"read-write": Wanted.PRIMARY}
_CHOICES = {
    "target_session_attrs": list(_WANTED),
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
        hosts = ",".join(
            f"[{end.host}]:{end.port}" if ":" in end.host else f"{quote(end.host, safe='')}:{end.port}"
            for end in self.hosts
        )
        user, database = quote(user, safe=""), quote(self.options.get("dbname", ""), safe="")
        return f"postgresql://{user}{'@' if user else ''}{hosts}/{database}"


def parse_address(text: object) -> Address:
    if not isinstance(text, str):
        raise InvalidValue(f"The address must be text such as {_EXAMPLE}, not {type(text).__name__}.")
    text = text.strip("\ufeff\u200b").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # copied from a shell or a .env file
        text = text[1:-1].strip()
    if not text and not any(os.environ.get(name) for name in ("PGHOST", "PGDATABASE", "PGSERVICE")):
        raise InvalidValue(f"The address is empty, and no PGHOST is set. Give one such as {_EXAMPLE}.")
    if "\0" in text:
        raise InvalidValue("The address holds a NUL character. Was it read with the wrong encoding?")
    options = _parse_url(text) if re.match(r"[\w+:.=-]+://", text) else _parse(text)
    return address_from(options)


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
    hosts = _endpoints(ours["host"], ours["hostaddr"], ours["port"])
    if ours["load_balance_hosts"] == "random":
        random.shuffle(hosts)
    if not re.fullmatch(r"-?\d*", ours["connect_timeout"], re.ASCII):
        raise InvalidValue("connect_timeout must be a whole number of seconds.")
    timeout = int(ours["connect_timeout"] or _CONNECT_TIMEOUT)
    wanted = _WANTED[ours["target_session_attrs"] or "primary"]
    return Address(hosts, wanted, timeout if timeout > 0 else float("inf"), options)


def _parse_url(url: str) -> dict[str, str]:
    scheme, rest = url.split("://", 1)
    if "=" in scheme:
        raise InvalidValue("The address begins with a variable's name. Give only the part after the '='.")
    if scheme.lower().startswith("jdbc:"):
        raise InvalidValue(f"That is a JDBC address. Leave out 'jdbc:', as in {_EXAMPLE}.")
    if scheme.lower().partition("+")[0] not in ("postgresql", "postgres"):
        raise InvalidValue(f"The scheme {scheme.partition(':')[0]!r} is not supported. Use {_EXAMPLE}.")
    location, _, query = rest.partition("?")
    authority, slash, database = location.partition("/")
    login, at, hosts = authority.rpartition("@")
    if "@" in database or (not at and not slash and "@" in query and ":" in authority and "=" not in query):
        raise InvalidValue(f"The address has an @ after a / or ?, so its parts are ambiguous. {_ESCAPING}")
    # No host has an @ in it, so all but the last belong to the login.
    login = login.replace("@", "%40").replace(" ", "%20")
    hosts = "".join(hosts.split())
    if any(host.count(":") > 1 and not host.startswith("[") for host in hosts.split(",")):
        raise InvalidValue("An IPv6 address needs brackets, as in postgresql://[::1]:5432/database.")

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
        remedy = _ESCAPING if "://" in text else f"Quote values that have spaces, or use {_EXAMPLE}."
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


def _endpoints(host_list: str, address_list: str, port_list: str) -> list[Endpoint]:
    hosts, addresses, ports = (
        [item.strip() for item in each.split(",")] for each in (host_list, address_list, port_list)
    )
    count = max(len(hosts), len(addresses))
    if len(ports) not in (1, count) or (host_list and address_list and len(hosts) != len(addresses)):
        raise InvalidValue(
            "The lists of hosts, ports and hostaddr differ in length. Give each host its port."
        )
    endpoints = []
    for index in range(count):
        host, port, address = (items[index % len(items)] for items in (hosts, ports, addresses))
        if with_port := re.fullmatch(r"(?:\[(.+)\]|([^:/][^:]*))(?::(.*))?", host):
            host, port = with_port[1] or with_port[2], with_port[3] or port
        if not re.fullmatch(r"\d{0,5}", port, re.ASCII) or not 0 < int(port or 5432) < 65536:
            raise InvalidValue(f"The port of host {index + 1} must be a number from 1 to 65535. {_ESCAPING}")
        if count > 1 and not (host or address):
            raise InvalidValue(f"Host {index + 1} in the list is empty. Remove the stray comma.")
        if not re.fullmatch(r"[/@].*|[\w.:%-]*", host):
            raise InvalidValue(
                f"Host {index + 1} is not a name, an IP address or a socket folder. {_ESCAPING}"
            )
        endpoints.append(Endpoint(host or address, int(port or 5432), address or _literal_address(host)))
    return list(dict.fromkeys(endpoints))


def _literal_address(host: str) -> str | None:
    """The host's address if it needs no look-up; empty for a socket."""
    if not host or host.startswith(("/", "@")):
        return ""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return None
    return host
