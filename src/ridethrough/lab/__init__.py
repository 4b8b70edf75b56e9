"""Real, throwaway database servers on loopback, and faults to put them through."""

from ridethrough.errors import SetupError

try:
    from ridethrough.lab.cluster import Cluster
    from ridethrough.lab.mysql import MySQLCluster, MySQLNode
    from ridethrough.lab.node import Node
    from ridethrough.lab.patroni import Patroni
    from ridethrough.lab.processes import MissingProgram, wait_until
    from ridethrough.lab.proxies import HAProxy, PgBouncer
    from ridethrough.lab.relay import Fault, Relay
except ModuleNotFoundError as error:
    raise SetupError(f"The lab needs {error.name}: pip install 'ridethrough[drill]'") from error

__all__ = [
    "Cluster",
    "Fault",
    "HAProxy",
    "MissingProgram",
    "MySQLCluster",
    "MySQLNode",
    "Node",
    "Patroni",
    "PgBouncer",
    "Relay",
    "wait_until",
]
