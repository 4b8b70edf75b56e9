"""Clusters of MariaDB and MySQL."""

from ridethrough.lab.mysql.cluster import MySQLCluster
from ridethrough.lab.mysql.node import MySQLNode, query

__all__ = ["MySQLCluster", "MySQLNode", "query"]
