"""One small adapter for each database that can be drilled."""

from ridethrough.drill.databases.base import Adapter
from ridethrough.drill.databases.postgresql import PostgreSQL

ADAPTERS: dict[str, Adapter] = {"postgresql": PostgreSQL()}


def adapter_for(url: str) -> Adapter:
    return ADAPTERS["postgresql"]
