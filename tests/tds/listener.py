"""A port on loopback, with a thread for each connection."""

import contextlib
import socket
import threading

from ridethrough.lab.processes import free_port, release_port


class Listener:
    def __init__(self):
        self.port = free_port()
        self.connections = 0
        self._clients = set()
        self.start()

    def serve(self, client):
        raise NotImplementedError

    def start(self):
        self._socket = socket.create_server(("127.0.0.1", self.port))
        start(self._accept, self._socket)

    def stop(self):
        """Close every connection, and the port until `start()`."""
        hang_up(self._socket)
        self.disconnect()

    def disconnect(self):
        """Close every connection, and return how many there were."""
        clients = list(self._clients)
        for client in clients:
            hang_up(client)
        return len(clients)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        release_port(self.port)

    def _accept(self, listening):
        with contextlib.suppress(OSError):
            while True:
                client = listening.accept()[0]
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections += 1
                self._clients.add(client)
                start(self._serve, client)

    def _serve(self, client):
        try:
            with contextlib.suppress(OSError):
                self.serve(client)
        finally:
            self._clients.discard(client)
            hang_up(client)


def start(work, *args):
    threading.Thread(target=work, args=args, name="tds", daemon=True).start()


def hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading it
    end.close()
