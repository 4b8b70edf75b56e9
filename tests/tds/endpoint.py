"""The scripted server: logins, sessions, and the errors that a test has asked for."""

import contextlib
import itertools
import queue
import socket
import sqlite3

from tds import wire
from tds.faults import Faults
from tds.listener import Listener, start
from tds.messages import ServerError
from tds.session import Session


class Endpoint(Listener):
    """Keeps its rows in the SQLite file at `path`. Two endpoints on one file are replicas."""

    host, user, database = "127.0.0.1", "app", "shop"

    def __init__(self, path, password="secret", name="scripted"):
        self.path, self.password, self.name = path, password, name
        self.read_only = False
        """As on a readable secondary."""
        self.procedures = {}
        """The statements of each, by its name."""
        self.logins = []
        self.statements = []
        self.sessions = set()
        self.faults = Faults()
        self._login_faults = Faults()
        self._numbers = itertools.count(51)
        self.query("PRAGMA journal_mode = WAL")
        super().__init__()

    def query(self, sql):
        """What is committed, read without the driver."""
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as store:
            return store.execute(sql).fetchall()

    def fail(self, statement, number, times=1, detail=""):
        """Send the error in place of running the statement, wherever in its batch that is."""
        return self.faults.arm(statement, "before", times, number, detail)

    def fail_at_row(self, statement, number, row=1, times=1):
        """Describe the query's columns, and send the error where this row is due."""
        return self.faults.arm(statement, "at row", times, number, row)

    def fail_after(self, statement, number, times=1):
        """Run the statement, and send the error all the same."""
        return self.faults.arm(statement, "after", times, number, "")

    def let_through(self, statement, times=1):
        """Spare these from faults that are armed later."""
        return self.faults.arm(statement, "spare", times)

    def fail_login(self, *numbers, times=1):
        return self._login_faults.arm("", "login", times, *numbers)

    def serve(self, client):
        number, stream = next(self._numbers), client.makefile("rb")
        wire.read_message(stream)
        client.sendall(wire.packets(wire.prelogin(), number))
        kind, payload, _ = wire.read_message(stream)
        if kind != wire.LOGIN:  # the client wants TLS, or has fallen back to an older protocol
            return
        self.logins.append(login := wire.read_login(payload))
        if errors := self._refusals(login):
            tokens = b"".join(wire.error(each.number, each.severity, each.message) for each in errors)
            client.sendall(wire.packets(tokens + wire.done(wire.FAILED), number))
            return
        session, requests = Session(self, number, login), queue.SimpleQueue()
        self.sessions.add(session)
        try:
            client.sendall(wire.packets(wire.logged_in(login.database or "master"), number))
            start(self._listen, stream, session, requests)
            for kind, payload in iter(requests.get, None):
                if kind == wire.ATTENTION:
                    session.attention.clear()
                    tokens = wire.done(wire.CANCELLED)
                else:
                    tokens = session.answer(wire.read_request(kind, payload))
                client.sendall(wire.packets(tokens, number))
                if session.is_killed:
                    client.shutdown(socket.SHUT_RDWR)
        finally:
            session.close()
            self.sessions.discard(session)

    def _listen(self, stream, session, requests):
        """On a thread of its own, since an attention or a close arrives while a statement runs."""
        with contextlib.suppress(OSError), stream:
            while True:
                kind, payload, _ = wire.read_message(stream)
                if kind == wire.ATTENTION:
                    session.attention.set()
                requests.put((kind, payload))
        session.attention.set()
        requests.put(None)

    def _refusals(self, login):
        if fault := self._login_faults.take([""]):
            self._login_faults.fired(fault)
            return [ServerError(number, login.database) for number in fault.details]
        if login.password != self.password:
            return [ServerError(18456, login.user)]
        if login.database not in ("", "master", self.database):
            return [ServerError(4060, login.database), ServerError(18456, login.user)]
        return []
