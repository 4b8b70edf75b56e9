"""What the addresses of all databases share. No error here quotes what may be a password."""

import ipaddress
import re
from collections.abc import Sequence
from urllib.parse import quote

from ridethrough.engine.ports import Endpoint, Wanted
from ridethrough.errors import InvalidValue

ESCAPING = "If the password has any of @ / ? % or a space, write it as %40 %2F %3F %25 or %20."
WANTED = {wanted.value: wanted for wanted in Wanted} | {"read-write": Wanted.PRIMARY}
"""By the value of target_session_attrs."""


def tidy(text: object) -> str:
    """Without what pasting leaves around an address."""
    if not isinstance(text, str):
        raise InvalidValue(
            f"The address must be text such as postgresql://user@host/database, not {type(text).__name__}."
        )
    text = text.strip("\ufeff\u200b").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # copied from a shell or a .env file
        text = text[1:-1].strip()
    if "\0" in text:
        raise InvalidValue("The address holds a NUL character. Was it read with the wrong encoding?")
    return text


def split_url(rest: str) -> tuple[str, str, str, str]:
    """The login, hosts, database and query of what follows `://`, still escaped."""
    location, _, query = rest.partition("?")
    authority, slash, database = location.partition("/")
    login, at, hosts = authority.rpartition("@")  # no host has an @ in it
    if "@" in database or (not at and not slash and "@" in query and ":" in authority and "=" not in query):
        raise InvalidValue(f"The address has an @ after a / or ?, so its parts are ambiguous. {ESCAPING}")
    hosts = "".join(hosts.split())
    if any(host.count(":") > 1 and not host.startswith("[") for host in hosts.split(",")):
        raise InvalidValue("An IPv6 address needs brackets, as in [::1]:5432.")
    return login, hosts, database, query


def public_url(scheme: str, user: str, hosts: Sequence[Endpoint], database: str) -> str:
    places = ",".join(
        f"[{end.host}]:{end.port}" if ":" in end.host else f"{quote(end.host, safe='')}:{end.port}"
        for end in hosts
    )
    return f"{scheme}://{quote(user, safe='')}{'@' if user else ''}{places}/{quote(database, safe='')}"


def endpoints(host_list: str, port_list: str, usual_port: int, address_list: str = "") -> list[Endpoint]:
    hosts, addresses, ports = (
        [item.strip() for item in each.split(",")] for each in (host_list, address_list, port_list)
    )
    count = max(len(hosts), len(addresses))
    if len(ports) not in (1, count) or (host_list and address_list and len(hosts) != len(addresses)):
        raise InvalidValue(
            "The lists of hosts, ports and hostaddr differ in length. Give each host its port."
        )
    found = []
    for index in range(count):
        host, port, address = (items[index % len(items)] for items in (hosts, ports, addresses))
        if with_port := re.fullmatch(r"(?:\[(.+)\]|([^:/][^:]*))(?::(.*))?", host):
            host, port = with_port[1] or with_port[2], with_port[3] or port
        if not re.fullmatch(r"\d{0,5}", port, re.ASCII) or not 0 < int(port or usual_port) < 65536:
            raise InvalidValue(f"The port of host {index + 1} must be a number from 1 to 65535. {ESCAPING}")
        if count > 1 and not (host or address):
            raise InvalidValue(f"Host {index + 1} in the list is empty. Remove the stray comma.")
        if not re.fullmatch(r"[/@].*|[\w.:%-]*", host):
            raise InvalidValue(
                f"Host {index + 1} is not a name, an IP address or a socket folder. {ESCAPING}"
            )
        found.append(Endpoint(host or address, int(port or usual_port), address or _literal_address(host)))
    return list(dict.fromkeys(found))


def _literal_address(host: str) -> str | None:
    """The host's address if it needs no look-up; empty for a socket."""
    if not host or host.startswith(("/", "@")):
        return ""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return None
    return host
