"""URLs, and ODBC, ADO and JDBC strings, each read by its own rules into ODBC's keywords.

A badly quoted password spills into whatever follows it, so no error here repeats any of the text.
"""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from ridethrough.errors import InvalidValue

EXAMPLE = "mssql://user:password@host:1433/database"
ESCAPING = "In a URL, write a password's @ as %40 and its % as %25."

Keywords = dict[str, str]

# Each ODBC keyword, then what ADO, JDBC and SQLAlchemy call it. The last line's are ours, not the driver's.
_SYNONYMS = """
    Driver | DSN | FileDSN | Servername | Server, Data Source, Address, Addr, Network Address, host
    Port, portNumber | Database, Initial Catalog, databaseName | UID, User ID, user, userName | PWD, Password
    APP, Application Name | WSID, Workstation ID | Language, Current Language | ApplicationIntent
    Trusted_Connection, Integrated Security | Authentication | ServerSPN | MultiSubnetFailover
    Failover_Partner | MARS_Connection, MultipleActiveResultSets | ConnectRetryCount | ConnectRetryInterval
    Encrypt | Encryption | TrustServerCertificate | HostNameInCertificate | ServerCertificate
    ColumnEncryption, Column Encryption Setting | AttachDbFilename | AutoTranslate, odbc_autotranslate
    IpAddressPreference | TransparentNetworkIPResolution | KeepAlive | KeepAliveInterval | PacketSize
    ClientCertificate | ClientKey | ClientCharset | TDS_Version | Timeout | TextSize | LongAsMax
    Instance, instanceName | LoginTimeout, Connect Timeout, Connection Timeout | target_session_attrs
"""
# Settings of the pool, or of a driver, that ridethrough and pyodbc take the place of.
_SUPERSEDED = """
    Pooling, Max Pool Size, Min Pool Size, Connection Lifetime, Load Balance Timeout, Pool Blocking Period,
    Persist Security Info, Enlist, Provider, sendStringParametersAsUnicode, selectMethod, responseBuffering,
    autocommit, ansi, unicode_results
"""
_SWITCHES = {
    "Trusted_Connection",
    "MultiSubnetFailover",
    "MARS_Connection",
    "Encrypt",
    "TrustServerCertificate",
}
_YES_OR_NO = dict.fromkeys(("yes", "true", "sspi", "mandatory"), "Yes") | dict.fromkeys(
    ("no", "false", "optional"), "No"
)


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name).lower()


_KEYWORDS = {
    _plain(name): names.split(",")[0].strip()
    for names in re.split(r"[|\n]", _SYNONYMS.strip())
    for name in names.split(",")
} | {_plain(name): "" for name in _SUPERSEDED.split(",")}

_BRACED = r"\{(?:[^}]|\}\})*\}"
_QUOTED = r""""(?:[^"]|"")*"|'(?:[^']|'')*'"""


class _Style(NamedTuple):
    name: str
    quoted: str
    openers: str
    advice: str

    def pairs(self, text: str) -> list[tuple[str, str]]:
        pair = re.compile(rf"([^=;]+)=\s*+(?:({self.quoted})\s*|(?![{self.openers}])([^;]*))(?:;[\s;]*|\Z)")
        found: list[tuple[str, str]] = []
        at, text = 0, text.lstrip("; \t\r\n")
        while at < len(text):
            if not (match := pair.match(text, at)):
                raise InvalidValue(
                    f"Setting {len(found) + 1} of this {self.name} string is not key=value. {self.advice}"
                )
            key, quoted, bare = match.groups()
            value = quoted[1:-1].replace(quoted[-1] * 2, quoted[-1]) if quoted else bare.strip()
            found.append((key.strip(), value))
            at = match.end()
        return found


_IN_BRACES = "Put a value that has a ; in braces, and double each } inside: "
_ODBC = _Style("ODBC", _BRACED, "{", _IN_BRACES + "PWD={x;y}}z}.")
_JDBC = _Style("JDBC", _BRACED, "{", _IN_BRACES + "password={x;y}}z}.")
_ADO = _Style(
    "ADO", _QUOTED, "\"'", 'Put a value that has a ; in quotes, and double each " inside: Password="x;y}z".'
)

_URL = re.compile(
    r"mssql(?:\+\w+)?://(?:(?P<UID>[^:/?]*)(?::(?P<PWD>[^@]*))?@)?(?P<Server>[^/?@]*)"
    r"(?:/(?P<Database>[^?@;]*))?(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_JDBC_URL = re.compile(
    r"jdbc:(?:jtds:)?sqlserver://(?P<Server>[^;/]*)(?:/(?P<Database>[^;?&=]*))?(?:;(?P<properties>.*))?",
    re.IGNORECASE | re.DOTALL,
)


def read_keywords(text: str) -> Keywords:
    if text.lower().startswith("jdbc:"):
        return _read_jdbc(text)
    if re.match(r"[\w+.-]+://", text):
        return _read_url(text)
    if "=" not in text:
        raise InvalidValue(f"This is neither a URL such as {EXAMPLE}, nor an ODBC, ADO or JDBC string.")
    if _style(text) is _ODBC:
        return read_odbc(text)
    return _translate(_ADO.pairs(text), "ADO")


def read_odbc(text: str) -> Keywords:
    # Of a repeated keyword, ODBC takes the first and the others take the last.
    return _translate(_ODBC.pairs(text), None, first_wins=True)


def _style(text: str) -> _Style:
    """The two share most of their look, and disagree on what braces and quotes mean."""
    pairs = re.findall(rf"([^=;]+)=\s*({_BRACED}|{_QUOTED}|[^;]*)", text)
    keys = {_plain(key) for key, _ in pairs}
    if keys & {"driver", "dsn", "filedsn"}:
        return _ODBC
    if keys & {"datasource", "initialcatalog", "userid", "password"}:
        return _ADO
    return _ODBC if any(value.startswith("{") for _, value in pairs) else _ADO


def _read_url(text: str) -> Keywords:
    if not (match := _URL.fullmatch(text)):
        raise InvalidValue(f"The URL must look like {EXAMPLE}?key=value&key=value. {ESCAPING}")
    parts = {key: unquote(value) for key, value in match.groupdict().items() if value and key != "query"}
    query = parse_qsl(match["query"] or "", keep_blank_values=True)
    if whole := dict(query).get("odbc_connect"):
        if parts or len(query) > 1:
            raise InvalidValue("odbc_connect is the whole address. Move the URL's other parts into it.")
        return read_odbc(whole)
    keywords = _merge(parts, _translate(query, None))
    if re.fullmatch(r"[^:,\\]+", keywords.get("Server", "")) and not keywords.keys() & {
        "Database",
        "Driver",
        "Port",
    }:
        keywords["DSN"] = keywords.pop("Server")  # as SQLAlchemy reads a name that stands alone
    if not keywords.keys() & {"UID", "Authentication", "DSN"}:
        keywords.setdefault("Trusted_Connection", "Yes")
    return keywords


def _read_jdbc(text: str) -> Keywords:
    if not (match := _JDBC_URL.fullmatch(text)):
        raise InvalidValue(
            f"A JDBC address must look like jdbc:sqlserver://host:1433;databaseName=database, or {EXAMPLE}."
        )
    properties = _translate(_JDBC.pairs(match["properties"] or ""), "JDBC")
    if "Servername" in properties:  # FreeTDS has a keyword of this name, with another meaning
        properties["Server"] = properties.pop("Servername")
    return _merge({key: match[key] for key in ("Server", "Database") if match[key]}, properties)


def _merge(parts: Keywords, options: Keywords) -> Keywords:
    for key, value in parts.items():
        if options.get(key, value) != value:
            raise InvalidValue(f"The address gives {key} twice, with different values. Keep one.")
    return parts | options


def _translate(pairs: Iterable[tuple[str, str]], foreign: str | None, first_wins: bool = False) -> Keywords:
    """A keyword that we do not know goes to the driver, unless it is a slip or from a `foreign` style."""
    keywords: Keywords = {}
    for number, (name, value) in enumerate(pairs, 1):
        if (key := _KEYWORDS.get(_plain(name))) is None:
            _refuse_unknown(name, number, foreign)
            key = name
        if key and not (first_wins and key in keywords):
            keywords[key] = _translate_value(key, value)
    return keywords


def _refuse_unknown(name: str, number: int, foreign: str | None) -> None:
    # Drivers ignore a keyword that they do not know, so "Databse" would land in the default database.
    if close := difflib.get_close_matches(_plain(name), filter(_KEYWORDS.get, _KEYWORDS), 1, 0.85):
        raise InvalidValue(f"Setting {number} has an unknown key. Did you mean {_KEYWORDS[close[0]]}?")
    if foreign or not re.fullmatch(r"\w[\w ]*", name):
        raise InvalidValue(
            f"Setting {number} of this {foreign or 'ODBC'} address has no ODBC equivalent. Remove it, or "
            f"write {EXAMPLE}?key=value with the driver's own keywords. A password with a ; needs quoting."
        )


def _translate_value(key: str, value: str) -> str:
    if key == "Authentication":
        return re.sub("(?i)ManagedIdentity|MSI", "Msi", value.replace(" ", ""))
    if key == "ApplicationIntent":
        return _choose(key, value, {"readonly": "ReadOnly", "readwrite": "ReadWrite"})
    if key in _SWITCHES:
        return _choose(key, value, _YES_OR_NO | ({"strict": "Strict"} if key == "Encrypt" else {}))
    return value


def _choose(key: str, value: str, choices: dict[str, str]) -> str:
    if value.lower() not in choices:
        raise InvalidValue(f"{key} must be one of: {', '.join(dict.fromkeys(choices.values()))}.")
    return choices[value.lower()]
