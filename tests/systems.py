"""What differs between the databases, for the tests that are written once for all of them."""

import base64
import hashlib
import hmac
import re

from support import TABLES, Direct, backends

from ridethrough.lab import Cluster, MySQLCluster, wait_until
from ridethrough.lab.mysql import query


def _quick_verifier(password):
    """SCRAM with one round of hashing. The usual 4,096 are a third of a login, and tests make many."""
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), b"salt", 1)
    client, server = (hmac.digest(salted, side, "sha256") for side in (b"Client Key", b"Server Key"))
    parts = (b"salt", hashlib.sha256(client).digest(), server)
    return "SCRAM-SHA-256$1:{}${}:{}".format(*(base64.b64encode(part).decode() for part in parts))


class PostgreSQL:
    name = "postgresql"
    tables = TABLES
    direct = Direct
    drop_database = "DROP DATABASE {} WITH (FORCE)"
    mark, seal = "SELECT ridethrough.mark", "SELECT ridethrough.seal"
    ledger_state = "SELECT s::text FROM ridethrough.slot s ORDER BY 1"
    conflict, refusal = "SELECT fail('40001')", "SELECT fail('23505')"
    is_standby = "SELECT pg_is_in_recovery()"
    usual_isolation = ("read committed",)

    def new_cluster(self, *args, **options):
        return Cluster(*args, **options)

    def new_server(self):
        server = Cluster(standbys=0, settings={"deadlock_timeout": "20ms", "wal_level": "logical"})
        server.primary.query(f"ALTER ROLE postgres PASSWORD '{_quick_verifier(server.password)}'")
        return server

    def create_database(self, server, name):
        copies_files_anyway = re.search(r" 1[34]\b", server.version)
        return f"CREATE DATABASE {name}" + ("" if copies_files_anyway else " STRATEGY FILE_COPY")

    def insert(self, item):
        return f"INSERT INTO orders (item) VALUES ('{item}') RETURNING id"

    def isolation(self, tx, direct):
        return tx.sql("SHOW transaction_isolation")[0][0]

    def kill_open_transactions(self, direct):
        pids = backends(direct, "state = 'idle in transaction'")
        kill = "SELECT bool_or(pg_terminate_backend(pid, 5000)) FROM unnest(%s::int[]) pid"
        assert direct.value(kill, (pids,))

    def ordinary_url(self, cluster):
        return cluster.url

    def make_read_only(self, node):
        node.configure(default_transaction_read_only="on")

    def revive(self, node):
        node.configure(synchronous_standby_names="")
        node.start()


class _DirectMySQL(Direct):
    def query(self, sql, params=None):
        return query(self.url, sql, params)


class MySQL:
    tables = """
CREATE TABLE orders (id int AUTO_INCREMENT PRIMARY KEY, item text NOT NULL);
CREATE TABLE accounts (id int PRIMARY KEY, balance int NOT NULL);
INSERT INTO accounts VALUES (1, 100), (2, 100);
CREATE FUNCTION place(what text) RETURNS int
    BEGIN INSERT INTO orders (item) VALUES (what); RETURN LAST_INSERT_ID(); END;
CREATE FUNCTION fail(code int) RETURNS int
    BEGIN SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = code, MESSAGE_TEXT = 'provoked'; RETURN 0; END
"""
    direct = _DirectMySQL
    drop_database = "SET lock_wait_timeout = 20; DROP DATABASE {}"
    mark = re.compile(r"ridethrough_slot (VALUES \(\S+, 1, 1|SET n)")
    seal = re.compile(r"ridethrough_slot VALUES \(\S+, 0, 0")
    ledger_state = "SELECT * FROM ridethrough_slot"
    conflict = "SELECT fail(1213)"
    refusal = "SELECT fail(1206)"  # as PostgreSQL's errors do, this one takes the transaction with it
    is_standby = "SELECT @@read_only"
    usual_isolation = ("repeatable read", "read committed")  # the second is Django's

    def __init__(self, name):
        self.name = name

    def new_cluster(self, *args, **options):
        return MySQLCluster(*args, flavor=self.name, **options)

    def new_server(self):
        return self.new_cluster(standbys=0, settings={"max_allowed_packet": 4 << 20})

    def create_database(self, server, name):
        return f"CREATE DATABASE {name}"

    def insert(self, item):
        return f"INSERT INTO orders (item) VALUES ('{item}')"

    def isolation(self, tx, direct):
        """The session's variable does not show a level that was set for one transaction."""
        tx.sql("SELECT count(*) FROM accounts")
        ((own,),) = tx.sql("SELECT CONNECTION_ID()")
        find = "SELECT trx_isolation_level FROM information_schema.innodb_trx WHERE trx_mysql_thread_id = %s"
        return self._poll(direct, find, (own,))[0][0].lower()

    def kill_open_transactions(self, direct):
        find = "SELECT trx_mysql_thread_id FROM information_schema.innodb_trx WHERE trx_rows_modified > 0"
        for (thread,) in self._poll(direct, find):
            direct.query(f"KILL {thread}")

    def ordinary_url(self, cluster):
        """Of an account that read_only applies to, and that cannot see replication."""
        cluster.primary.query("CREATE USER app IDENTIFIED BY 'x'; GRANT ALL ON lab.* TO app")
        cluster.wait_for_standbys()
        return cluster.url.replace(f"root:{cluster.password}", "app:x")

    def make_read_only(self, node):
        node.configure(read_only=True)

    def revive(self, node):
        node.start()

    def _poll(self, direct, sql, params=None):
        """innodb_trx is refreshed only when nobody has read it for a tenth of a second."""
        return wait_until(lambda: direct.query("DO SLEEP(0.11)") or direct.query(sql, params))


SYSTEMS = {"postgresql": PostgreSQL(), "mariadb": MySQL("mariadb"), "mysql": MySQL("mysql")}
