"""Dask's `tls://` inside a job. It is the same TLS, from the same `ssl` contexts, but OpenSSL works
on buffers in memory: on a socket it makes system calls for each record of 16 KiB, which can cost
more than the cipher. The processes of one node meet over Unix sockets instead."""

import asyncio
import logging
import ssl
import threading
from typing import Any, ClassVar

from distributed.comm import tcp
from distributed.comm.registry import backends
from tornado.iostream import IOStream, StreamClosedError
from tornado.tcpserver import TCPServer

from . import local_sockets

#: Moved by one system call. From 128 KiB on, malloc would map new pages for each.
CHUNK = 7 * 2**14
#: Moved in one turn of the event loop.
RUN = 2**22


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.landing = memoryview(bytearray(CHUNK))


_buffers = _Buffers()


class TLSStream(IOStream):
    """Takes over a connected stream. To Tornado it reads and writes plain text."""

    def __init__(self, raw: IOStream, context: ssl.SSLContext, **side: Any) -> None:
        super().__init__(raw.socket.dup(), max_buffer_size=raw.max_buffer_size)
        raw.close()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, **side)
        #: Encrypted, and the length of its plain text, which counts as written once all is sent.
        self._unsent, self._encrypted = memoryview(b""), 0

    async def shake_hands(self) -> "TLSStream":
        loop, is_done = asyncio.get_running_loop(), False
        self.set_nodelay(True)
        try:
            while not is_done:
                try:
                    self.tls.do_handshake()
                    is_done = True
                except ssl.SSLWantReadError:
                    pass
                finally:  # also the alert that tells a stranger why it is refused
                    await loop.sock_sendall(self.socket, self._outgoing.read())
                if not is_done and not self._incoming.write(
                    await loop.sock_recv(self.socket, 2**14)
                ):
                    raise ConnectionResetError("closed during the TLS handshake")
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
                raise StreamClosedError(real_error=error) from error
            raise
        return self

    def read_from_fd(self, buf: Any) -> int | None:
        done = 0
        with memoryview(buf)[:RUN] as view:
            size, decrypt, incoming = len(view), self.tls.read, self._incoming
            landing = _buffers.landing[: CHUNK if size > 2**16 else 2**15]
            while done < size:
                try:
                    if not (incoming.pending or self.tls.pending()):
                        raise ssl.SSLWantReadError
                    moved: Any = decrypt(size - done, view[done:])
                    if not moved:
                        break
                    done += moved
                except ssl.SSLWantReadError:
                    try:
                        if not incoming.write(landing[: self.socket.recv_into(landing)]):
                            break
                    except BlockingIOError:
                        return done or None
                    except OSError:
                        if not done:  # else the next call finds the connection closed
                            raise
                        break
        return done

    def write_to_fd(self, data: memoryview) -> int:
        done = 0
        with data:
            while done < min(len(data), RUN):
                if not self._encrypted:
                    chunk = data[done : done + CHUNK]
                    while self._encrypted < len(chunk):
                        self._encrypted += self.tls.write(chunk[self._encrypted :])
                    self._unsent = memoryview(self._outgoing.read())
                    chunk.release()
                try:
                    self._unsent = self._unsent[self.socket.send(self._unsent) :]
                except BlockingIOError:
                    break
                if self._unsent:
                    break
                done, self._encrypted = done + self._encrypted, 0
        return done


class _Comm(tcp.TLS):
    def _read_extra(self) -> None:
        assert isinstance(self.stream, TLSStream)
        self._extra.update(peercert=self.stream.tls.getpeercert(), cipher=self.stream.tls.cipher())


class _Client:
    async def connect(self, *address: Any, context: Any, hostname: Any, **options: Any) -> IOStream:
        raw = await tcp.BaseTCPConnector.client.connect(*address, **options)
        if raw.closed():
            raise StreamClosedError(real_error=raw.error)
        return await TLSStream(raw, context, server_hostname=hostname).shake_hands()


class _Connector(tcp.TLSConnector):
    comm_class: Any = _Comm
    client: ClassVar[Any] = _Client()

    def _get_connect_args(self, **arguments: Any) -> dict[str, Any]:
        stock = super()._get_connect_args(**arguments)
        return {"context": stock["ssl_options"], "hostname": stock.get("server_hostname")}

    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Any:
        nearby = local_sockets.connect(self.prefix, address, deserialize)
        return nearby or await super().connect(address, deserialize, **arguments)


class _Listener(tcp.TLSListener):
    comm_class: Any = _Comm
    _nearby: TCPServer | None = None

    async def start(self) -> None:
        await super().start()
        self._nearby = local_sockets.listen(self)

    def stop(self) -> None:
        super().stop()
        if self._nearby:
            self._nearby.stop()

    def _get_server_args(self, **arguments: Any) -> dict[str, Any]:
        self._context = super()._get_server_args(**arguments)["ssl_options"]
        return {}

    async def _prepare_stream(self, stream: IOStream, address: str) -> IOStream | None:
        try:
            return await TLSStream(stream, self._context, server_side=True).shake_hands()
        except OSError as error:
            why = getattr(error, "real_error", None) or error
            logging.getLogger(tcp.__name__).warning(
                f"Listener on {self.listen_address!r}: TLS handshake failed with remote "
                f"{address!r}: {why}"
            )
        return None


class _Backend(tcp.TLSBackend):
    _connector_class = _Connector
    _listener_class = _Listener


def register() -> None:
    backends["tls"] = _Backend()
