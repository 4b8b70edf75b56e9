"""The ODBC drivers on this machine, and how each wants a value quoted."""

import enum
import functools
import os
import re

import pyodbc

from ridethrough.errors import InvalidValue, SetupError

_INSTALL = "Install Microsoft's msodbcsql18, or FreeTDS (tdsodbc on Debian)."


class Maker(enum.Enum):
    MICROSOFT = enum.auto()
    FREETDS = enum.auto()
    OTHER = enum.auto()


def maker_of(driver: str) -> Maker:
    if re.search(r"ODBC Driver [\d.]+ for SQL Server|msodbcsql", driver, re.IGNORECASE):
        return Maker.MICROSOFT
    return Maker.FREETDS if re.search("freetds|tdsodbc", driver, re.IGNORECASE) else Maker.OTHER


def choose_driver(named: str | None) -> str:
    """The one that the address names, or else Microsoft's newest, or else FreeTDS."""
    installed: list[str] = pyodbc.drivers()
    if named:
        if named.lower() in map(str.lower, installed) or os.path.isfile(named) or ".so" in named:
            return named
        raise SetupError(
            "The address names an ODBC driver that is not installed. "
            f"There are: {', '.join(installed) or 'none'}. Name one of those, or none. {_INSTALL}"
        )
    if not (usable := [driver for driver in installed if maker_of(driver) is not Maker.OTHER]):
        raise SetupError(f"No ODBC driver for SQL Server is installed. {_INSTALL}")
    return max(
        usable, key=lambda name: (maker_of(name) is Maker.MICROSOFT, [*map(int, re.findall(r"\d+", name))])
    )


def driver_of_source(name: str) -> str:
    sources: dict[str, str] = {source.lower(): driver for source, driver in pyodbc.dataSources().items()}
    if name.lower() not in sources:
        raise InvalidValue(
            f"No ODBC data source has this name. There are: {', '.join(sources) or 'none'}. In a URL, a name "
            "that stands alone is a data source: for a host, add /database."
        )
    return sources[name.lower()]


def quote_value(value: str, driver: str) -> str:
    if ";" not in value and not value.startswith("{") and value == value.strip():
        return value
    if "}" not in value or _undoubles_braces(driver):
        return "{" + value.replace("}", "}}") + "}"
    if "};" in value:
        raise InvalidValue("FreeTDS before 1.4 cannot be given a value that has }; in it. Upgrade FreeTDS.")
    return "{" + value + "}"


@functools.cache
def _undoubles_braces(driver: str) -> bool:
    """FreeTDS before 1.4 reads up to the next `};` and leaves `}}` as it is.

    It tells its version only once connected. So show it a brace that is not doubled, and after that two
    keywords that exclude each other, so that every version stops before it dials.
    """
    if maker_of(driver) is not Maker.FREETDS:
        return True
    try:
        pyodbc.connect(f"DRIVER={{{driver}}};APP={{}}x}};Server=127.0.0.1;Servername=none;")
    except pyodbc.Error as error:
        return "Syntax error" in str(error)
    return False
