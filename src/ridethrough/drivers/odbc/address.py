"""Addresses as people paste them, checked and then written out again for the driver that is installed."""

import re
from dataclasses import dataclass, field

from ridethrough.drivers.addresses import WANTED, public_url, tidy
from ridethrough.drivers.odbc.installed import Maker, choose_driver, driver_of_source, maker_of, quote_value
from ridethrough.drivers.odbc.spellings import ESCAPING, EXAMPLE, Keywords, read_keywords
from ridethrough.engine.ports import Endpoint, Wanted
from ridethrough.errors import InvalidValue

_PORT = 1433
_CONNECT_TIMEOUT = 15
_SOURCES = ("DSN", "FileDSN", "Servername")
PLACES = ("Server", *_SOURCES)

_SERVER = re.compile(
    r"(?:tcp:)?(?:\[(?P<bracketed>[\da-f:.]+)]|(?P<bare>[\da-f.]*:[\da-f.]*:[\da-f:.]*)|(?P<name>[\w.-]+|\(local\)))"
    r"(?:\\(?P<instance>[\w$#-]+))?(?:\s*[,:]\s*(?P<port>\d+))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Address:
    endpoint: Endpoint
    """For messages: it is never looked up."""
    wanted: Wanted = Wanted.PRIMARY
    connect_timeout: int = _CONNECT_TIMEOUT
    keywords: Keywords = field(default_factory=dict, repr=False, compare=False)
    connection_string: str = field(default="", repr=False)

    @property
    def hosts(self) -> list[Endpoint]:
        return [self.endpoint._replace(address="")]

    def url(self, user: str = "") -> str:
        return public_url("mssql", user, self.hosts, self.keywords.get("Database", ""))

    def __str__(self) -> str:
        return self.url(self.keywords.get("UID", ""))


def parse_address(text: str) -> Address:
    return address_from(read_keywords(tidy(text)))


def wanted_by(target: str) -> Wanted:
    if target not in WANTED:
        raise InvalidValue(f"target_session_attrs must be one of: {', '.join(WANTED)}.")
    return WANTED[target]


def address_from(given: Keywords) -> Address:
    keywords = {key: value for key, value in given.items() if value or key == "PWD"}
    _refuse_spills(keywords)
    timeout = _number("The connect timeout", keywords.pop("LoginTimeout", "0"), 0) or _CONNECT_TIMEOUT
    intent = "any" if keywords.get("ApplicationIntent") == "ReadOnly" else "primary"
    wanted = wanted_by(keywords.pop("target_session_attrs", intent))
    source = next((keywords[key] for key in _SOURCES if key in keywords), None)
    if "DSN" in keywords:
        driver = keywords.get("Driver") or driver_of_source(keywords["DSN"])
    elif "FileDSN" in keywords:
        driver = keywords.get("Driver", "")
    else:
        driver = choose_driver(keywords.pop("Driver", None))
        keywords = {"Driver": driver} | keywords
    maker = maker_of(driver)
    endpoint = Endpoint(source, _PORT) if source and "Server" not in keywords else _place(keywords, maker)
    if maker is Maker.MICROSOFT:
        keywords.setdefault("ConnectRetryCount", "0")  # its own reconnecting would multiply ours
        if not source and "Failover_Partner" not in keywords:  # it refuses the two together
            keywords.setdefault("MultiSubnetFailover", "Yes")
    elif maker is Maker.FREETDS:
        _suit_freetds(keywords, bool(source))
    return Address(
        endpoint,
        wanted,
        timeout,
        keywords,
        # The last ; matters: an older FreeTDS ends a value in braces only at };
        "".join(f"{key}={quote_value(value, driver)};" for key, value in keywords.items()),
    )


def _refuse_spills(keywords: Keywords) -> None:
    if any("\0" in value for value in keywords.values()):
        raise InvalidValue("The address holds a NUL character. Was it read with the wrong encoding?")
    for key, value in keywords.items():
        if key != "PWD" and re.search(r"\b(pwd|password|database)\s*=", value, re.IGNORECASE):
            raise InvalidValue(
                "One setting has ended up inside another. In a URL, they follow a ? and are joined with &. "
                "In an ODBC, ADO or JDBC string, they are separated by semicolons."
            )


def _place(keywords: Keywords, maker: Maker) -> Endpoint:
    """Rewrite the host, instance and port as one Server keyword."""
    if not (match := _SERVER.fullmatch(keywords.get("Server", ""))):
        raise InvalidValue(
            f"The server must be one host, host,port or host\\instance, reached over TCP, as in {EXAMPLE}. "
            f"For an availability group, give its listener. {ESCAPING}"
        )
    host = match["bracketed"] or match["bare"] or match["name"]
    host = "localhost" if host.lower() in (".", "(local)") else host
    instance = keywords.pop("Instance", match["instance"])
    ports = {_number("The port", port, 1) for port in (match["port"], keywords.pop("Port", None)) if port}
    if len(ports) > 1:
        raise InvalidValue("The address gives two different ports. Keep one.")
    # With a port, the instance is not looked up. With neither, the driver's own settings may give one.
    tail = f",{min(ports)}" if ports else f"\\{instance}" if instance else ""
    keywords["Server"] = f"tcp:{host}{tail}" if maker is Maker.MICROSOFT else host + tail
    return Endpoint(host if ports else host + tail, min(ports, default=_PORT))


def _suit_freetds(keywords: Keywords, has_source: bool) -> None:
    if keywords.get("Authentication", "SqlPassword").lower() != "sqlpassword":
        raise InvalidValue("FreeTDS cannot sign in through Microsoft Entra ID. Install Microsoft's driver.")
    # Before 1.5 it ignores Encrypt, and would send everything in the clear.
    if (encrypt := keywords.pop("Encrypt", "No")) != "No":
        keywords.setdefault("Encryption", "strict" if encrypt == "Strict" else "require")
    # Left to guess, it follows a failed login with Sybase's, which has the password in the clear
    # and does not keep to the timeout.
    if not has_source and keywords.get("Encryption") != "strict":
        keywords.setdefault("TDS_Version", "7.4")


def _number(what: str, text: str, least: int) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not least <= int(text) <= 65535:
        raise InvalidValue(f"{what} must be a whole number from {least} to 65535. {ESCAPING}")
    return int(text)
