"""Stands in for a head: listens where it would, and lets in only those who hold its key."""

import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..errors import Unanswered
from ..net import control, keys, network
from ..store.formats import Endpoint
from ..store.record import Launch, Record


class Listener:
    def __init__(self, launch: Launch) -> None:
        self._record = launch.record
        self._sockets: list[socket.socket] = []
        self.endpoints: list[Endpoint] = []
        places = network.LOOPBACK
        if launch.system.remote:
            places = network.to_listen_on(network.interfaces(), launch.group.interface)
        for name, host in places.items():
            with suppress(OSError):  # the address is then missing from the report
                server = socket.create_server((host, 0))
                self._sockets.append(server)
                port = server.getsockname()[1]
                self.endpoints.append(Endpoint(name, host, port))
                threading.Thread(target=self._accept, args=(server,), daemon=True).start()

    def _accept(self, server: socket.socket) -> None:
        with suppress(OSError):  # closed
            while True:
                connection, _ = server.accept()
                threading.Thread(target=self._greet, args=(connection,), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # the caller reports a failed handshake
            connection.settimeout(control.CONNECT_TIMEOUT)
            keys.context(self._record, server=True).wrap_socket(
                connection, server_side=True
            ).close()

    def close(self) -> None:
        for server in self._sockets:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
            server.close()


def try_each(record: Record, endpoints: Sequence[Endpoint]) -> dict[str, str | None]:
    """Return for each interface why it cannot be reached from here, or None if it can."""

    def problem(endpoint: Endpoint) -> str | None:
        try:
            control.reachable(record, [endpoint])
        except Unanswered as error:
            return str(error).partition(": ")[2]
        return None

    with ThreadPoolExecutor(8) as threads:
        problems = threads.map(problem, endpoints)
        return dict(zip((endpoint.interface for endpoint in endpoints), problems, strict=True))
