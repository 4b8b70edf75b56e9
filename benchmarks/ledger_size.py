"""The ledger's size after a million commits, the last 5,000 on a Django connection each."""

from support import django_connection

from ridethrough import Database
from ridethrough.lab import Cluster

SIZE = "SELECT count(*), pg_size_pretty(pg_total_relation_size('ridethrough.slot')) FROM ridethrough.slot"
WRITE = "UPDATE counter SET n = n + 1"

if __name__ == "__main__":
    with Cluster(standbys=0) as cluster, Database(cluster.url) as db:
        db.execute("CREATE TABLE counter AS SELECT 0 AS n")
        for _ in range(995_000):
            db.execute(WRITE)
        print("995,000 commits, pooled:", cluster.primary.query(SIZE))
        for _ in range(5_000):
            django_connection(cluster.url).cursor().execute(WRITE)
            django_connection(cluster.url).close()
        print("5,000 more, a connection each:", cluster.primary.query(SIZE))
