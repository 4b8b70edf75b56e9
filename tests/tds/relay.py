"""Network faults at one statement, under the names of `ridethrough.lab.Relay`. It needs plain text."""

import contextlib
import socket
import threading

from tds import tsql, wire
from tds.faults import Faults
from tds.listener import Listener, hang_up, start


class Relay(Listener):
    def __init__(self, target, host="127.0.0.1"):
        self.target, self._host = target, host
        """The port that new connections go to. Change it to move an availability group's listener."""
        self.round_trips = 0
        self._faults = Faults()
        self._refusals = Faults()
        self._flowing = threading.Event()
        self._flowing.set()
        super().__init__()

    def drop_reply_to(self, statement, times=1):
        return self._faults.arm(statement, "drop reply", times)

    def drop_request(self, statement, times=1):
        return self._faults.arm(statement, "drop request", times)

    def hold_reply_to(self, statement, times=1):
        return self._faults.arm(statement, "hold reply", times)

    def hold_request(self, statement, times=1):
        return self._faults.arm(statement, "hold request", times)

    def refuse_connections(self, times=1):
        """Close them as they arrive. After `stop()` the port itself is closed, but nothing can be counted."""
        return self._refusals.arm("", "refuse", times)

    def silence(self):
        """Stop forwarding, and close nothing."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def __exit__(self, *exception):
        super().__exit__()
        self.resume()
        for fault in self._faults:
            fault.release()

    def serve(self, client):
        if fault := self._refusals.take([""]):
            self._refusals.fired(fault)
            return
        server, due = socket.create_connection((self._host, self.target)), []
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        start(self._forward_replies, server, client, due)
        try:
            for kind, payload, raw in self._messages(client):
                self.round_trips += 1
                if kind in (wire.BATCH, wire.RPC, wire.TRANSACTION):
                    batch = wire.read_request(kind, payload).sql
                    fault = self._faults.take([statement for _, statement in tsql.statements(batch)])
                    if fault and fault.action.endswith("request"):
                        self._fire(fault)
                    elif fault:
                        due.append(fault)
                server.sendall(raw)
        finally:
            hang_up(server)

    def _forward_replies(self, server, client, due):
        with contextlib.suppress(OSError):
            for _, _, raw in self._messages(server):
                if due:
                    self._fire(due.pop())
                client.sendall(raw)
        hang_up(client)

    def _messages(self, source):
        with source.makefile("rb") as stream:
            while True:
                try:
                    message = wire.read_message(stream)
                finally:
                    self._flowing.wait()  # a silent network does not pass on a close, either
                yield message

    def _fire(self, fault):
        self._faults.fired(fault)
        if fault.action.startswith("drop"):
            raise ConnectionAbortedError
        fault.released.wait()
