"""One small adapter for each database that can be drilled."""

import re

from ridethrough.drill.databases.base import Adapter
from ridethrough.drill.databases.mysql import MySQL
from ridethrough.drill.databases.postgresql import PostgreSQL
from ridethrough.drivers.addresses import tidy
from ridethrough.errors import InvalidValue

ADAPTERS: dict[str, Adapter] = {
    "postgresql": PostgreSQL(),
    "mysql": MySQL("MariaDB or MySQL", flavor=None),
    "mariadb": MySQL("MariaDB", flavor="mariadb"),
    "oracle-mysql": MySQL("MySQL", flavor="mysql"),
}


def adapter_for(url: str) -> Adapter:
    found = re.match(r"(\w+)(\+\w+)?://", tidy(url).lower())
    scheme = found[1] if found and found[1] != "postgres" else "postgresql"  # key=value pairs have none
    if scheme not in ADAPTERS:
        raise InvalidValue("A drill needs a postgresql://, mysql:// or mariadb:// address.")
    return ADAPTERS[scheme]
