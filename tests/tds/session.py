"""One connection's state on the scripted server. Its rows and transactions are SQLite's."""

import re
import sqlite3
import threading

from tds import tsql, wire
from tds.messages import Ends, ServerError

_LEVELS = ["", "READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE", "SNAPSHOT"]
_SQLITE_ERRORS = {"UNIQUE": 2627, "NOT NULL": 515, "no such table": 208, "locked": 1222, "user-defined": 8134}


class Session:
    def __init__(self, endpoint, number, login):
        self.endpoint = endpoint
        self.attention = threading.Event()
        self.is_killed = False
        self.depth = 0
        self.isolation = "READ COMMITTED"
        self.switches = set()
        self._savepoints = []
        self._prepared = []
        self._tokens = b""
        self._identity = None
        self._store = store = sqlite3.connect(endpoint.path, timeout=30, isolation_level=None)
        store.execute("PRAGMA synchronous = OFF")
        for name, function in {
            "at_spid": lambda: number,
            "at_trancount": lambda: self.depth,
            "at_options": lambda: 2 * ("IMPLICIT_TRANSACTIONS" in self.switches),
            "at_servername": lambda: endpoint.name,
            "xact_state": lambda: min(self.depth, 1),
            "db_name": lambda: login.database or "master",
            "schema_name": lambda: "dbo",
            "scope_identity": lambda: self._identity,
            "serverproperty": lambda name: "16.0.1000.6" if name == "ProductVersion" else endpoint.name,
            "databasepropertyex": lambda *_: "READ_ONLY" if endpoint.read_only else "READ_WRITE",
            "isolation_level": lambda: _LEVELS.index(self.isolation),
            "divide_by_zero": lambda: 1 / 0,
        }.items():
            store.create_function(name, -1, function)
        store.executescript("""
            CREATE TEMP VIEW system_views AS SELECT 'dm_exec_sessions' AS name;
            CREATE TEMP VIEW dm_exec_sessions AS
                SELECT at_spid() AS session_id, isolation_level() AS transaction_isolation_level;
        """)

    def close(self):
        self._store.close()

    def answer(self, request):
        sql = request.sql if request.handle is None else self._prepared[request.handle - 1]
        token, failed = wire.DONE_IN_PROC if request.is_call else wire.DONE, 0
        self._tokens, end = b"", None
        for condition, statement in tsql.statements(sql):
            if end:
                self._tokens += wire.done(end[0] | wire.MORE, end[1], token)
            try:
                runs = not condition or self._query(f"SELECT {condition}", request.params).fetchone()[0]
                count = self._run(statement, request.params) if runs else None
                end = (0, 0) if count is None or "NOCOUNT" in self.switches else (wire.COUNTED, count)
            except ServerError as error:
                end, failed = (wire.FAILED, 0), wire.FAILED
                if not self._goes_on_after(error):
                    break
            if self.attention.is_set():
                break
        if not request.is_call:
            return self._tokens + wire.done(*end or ())
        if end:
            self._tokens += wire.done(end[0] | wire.MORE, end[1], token)
        if request.prepares:
            self._prepared.append(request.prepares)
        handle = len(self._prepared) if request.prepares else None
        return self._tokens + wire.returned(handle) + wire.done(failed, token=wire.DONE_PROC)

    def _goes_on_after(self, error):
        self._tokens += wire.error(error.number, error.severity, error.message)
        ends = error.ends
        if "XACT_ABORT" in self.switches and ends is not Ends.CONNECTION and error.number != 102:
            ends = Ends.TRANSACTION
        if ends in (Ends.TRANSACTION, Ends.CONNECTION) and self.depth:
            self._end("ROLLBACK", wire.ROLLED_BACK)
        self.is_killed = ends is Ends.CONNECTION
        return ends is Ends.STATEMENT

    def _run(self, statement, params):
        """Returns the count of rows, where there is one."""
        self.endpoint.statements.append(statement)
        if (fault := self.endpoint.faults.take([statement])) and fault.action != "spare":
            self.endpoint.faults.fired(fault)
            number, detail = fault.details
            if fault.action == "at row":
                self._send_rows(cursor := self._query(statement, params), cursor.fetchall()[: detail - 1])
            elif fault.action == "after":
                self._interpret(statement, params)
            raise ServerError(number, detail)
        return self._interpret(statement, params)

    def _interpret(self, statement, params):
        for pattern, step in {
            r"BEGIN TRAN(?:SACTION)?": self._begin,
            r"COMMIT(?: TRAN(?:SACTION)?)?": self._commit,
            r"ROLLBACK(?: TRAN(?:SACTION)?(?: (\w+))?)?": self._roll_back,
            r"SAVE TRAN(?:SACTION)? (\w+)": self._save,
            r"SET TRANSACTION ISOLATION LEVEL (.+)": lambda level: setattr(self, "isolation", level.upper()),
            r"SET (\w+) (.+)": self._switch,
            r"EXEC (\w+)": self._call,
            r"THROW (\d+), N?'(.*)', \d+": self._throw,
            r"WAITFOR DELAY '0+:(\d+):([\d.]+)'": self._wait,
            r"sp_datatype_info\w* (-?\d+).*": self._describe_type,
        }.items():
            if found := re.fullmatch(pattern, statement, re.IGNORECASE | re.DOTALL):
                return step(*found.groups())
        return self._on_tables(statement, params)

    def _on_tables(self, statement, params):
        writes = not re.match(r"SELECT\b", statement, re.IGNORECASE)
        if "IMPLICIT_TRANSACTIONS" in self.switches and not self.depth and (writes or "FROM" in statement):
            self._begin()
        if writes and self.endpoint.read_only:
            raise ServerError(3906)
        if writes and self.depth:
            self._lock_for_writing()
        cursor = self._query(statement, params)
        rows = cursor.fetchall()
        if statement.upper().startswith("INSERT"):
            self._identity = cursor.lastrowid
        if not cursor.description:
            return cursor.rowcount if cursor.rowcount >= 0 else None
        return self._send_rows(cursor, rows)

    def _send_rows(self, cursor, rows):
        self._tokens += wire.result([column[0] for column in cursor.description], rows)
        return len(rows)

    def _describe_type(self, code):
        """pyodbc asks for the longest value of each type that it may send in one piece."""
        size = {"-9": 4000, "93": 27}.get(code, 8000)
        self._tokens += wire.result(["TYPE_NAME", "DATA_TYPE", "COLUMN_SIZE"], [("", int(code), size)])

    def _query(self, statement, params):
        used = max(map(int, re.findall(r"@P(\d+)", statement)), default=0)
        try:
            return self._store.execute(tsql.to_sqlite(statement), params[:used])
        except sqlite3.Error as error:
            number = next((number for words, number in _SQLITE_ERRORS.items() if words in str(error)), 102)
            raise ServerError(number, params[-1] if number == 2627 and params else error) from error

    def _lock_for_writing(self):
        """Not before the first write, so that reads see others' commits, as under READ COMMITTED."""
        if not self._store.in_transaction:
            self._query("BEGIN IMMEDIATE", ())

    def _begin(self):
        self.depth += 1
        if self.depth == 1:
            self._tokens += wire.transaction_change(wire.BEGAN)

    def _commit(self):
        if not self.depth:
            raise ServerError(3902)
        self.depth -= 1
        if not self.depth:
            self._end("COMMIT", wire.COMMITTED)

    def _roll_back(self, name):
        if not self.depth:
            raise ServerError(3903)
        if not name:
            self._end("ROLLBACK", wire.ROLLED_BACK)
        elif name in self._savepoints:
            self._store.execute(f"ROLLBACK TO {name}")
        else:
            raise ServerError(6401, name)

    def _end(self, how, change):
        if self._store.in_transaction:
            self._store.execute(how)
        self.depth, self._savepoints = 0, []
        self._tokens += wire.transaction_change(change)

    def _save(self, name):
        if not self.depth:
            raise ServerError(628)
        self._lock_for_writing()
        self._store.execute(f"SAVEPOINT {name}")
        self._savepoints.append(name)

    def _switch(self, name, value):
        (self.switches.add if value.upper().endswith("ON") else self.switches.discard)(name.upper())

    def _call(self, name):
        depth = self.depth
        for statement in self.endpoint.procedures[name]:
            self._run(statement, ())
        if self.depth != depth:
            raise ServerError(266)

    def _throw(self, number, message):
        raise ServerError(int(number), message)

    def _wait(self, minutes, seconds):
        self.attention.wait(60 * int(minutes) + float(seconds))
