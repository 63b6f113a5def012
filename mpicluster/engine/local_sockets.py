"""Dask's connections between the processes of one node. They need no TLS, as their Unix sockets lie
in a folder that only the user can enter. Each is named as the address that it stands for."""

import os
import socket
from contextlib import suppress
from typing import Any

from distributed.comm import CommClosedError, tcp
from distributed.comm.registry import backends
from tornado.iostream import IOStream
from tornado.netutil import bind_unix_socket
from tornado.tcpserver import TCPServer

#: Set before the workers are forked.
folder: str | None = None


class _Socket(socket.socket):
    def setsockopt(self, *_: Any) -> None:
        """Dask would set TCP's options."""


def _comm(connected: socket.socket, address: str, deserialize: bool) -> tcp.TCP:
    stream = IOStream(_Socket(fileno=connected.detach()), max_buffer_size=int(tcp.MAX_BUFFER_SIZE))
    return tcp.TCP(stream, address, address, deserialize)


def _connect(prefix: str, place: str, deserialize: bool) -> tcp.TCP | None:
    """None if that listener is on another node, or is gone."""
    if folder is None:
        return None
    with suppress(OSError), socket.socket(socket.AF_UNIX) as own:
        own.setblocking(False)
        own.connect(os.path.join(folder, place))
        return _comm(own, prefix + place, deserialize)
    return None


def _listen(listener: tcp.BaseTCPListener) -> TCPServer | None:
    async def serve(stream: IOStream, _: object) -> None:
        comm = _comm(stream.socket, address, listener.deserialize)
        comm.allow_offload = listener.allow_offload
        try:
            await listener.on_connection(comm)
        except CommClosedError:
            return
        await listener.comm_handler(comm)

    if folder is None:
        return None
    address = listener.listen_address
    server: Any = TCPServer()
    server.handle_stream = serve
    with suppress(OSError):  # it is then reached over TCP
        path = os.path.join(folder, address.partition("://")[2])
        server.add_socket(bind_unix_socket(path, backlog=2048))
    return server  # type: ignore[no-any-return]


class _Connector(tcp.TLSConnector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Any:
        nearby = _connect(self.prefix, address, deserialize)
        return nearby or await super().connect(address, deserialize, **arguments)


class _Listener(tcp.TLSListener):
    _nearby: TCPServer | None = None

    async def start(self) -> None:
        await super().start()
        self._nearby = _listen(self)

    def stop(self) -> None:
        super().stop()
        if self._nearby:
            self._nearby.stop()


class _Backend(tcp.TLSBackend):
    _connector_class = _Connector
    _listener_class = _Listener


def register() -> None:
    backends["tls"] = _Backend()
