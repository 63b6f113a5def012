"""The keys as Dask takes them, and patches of Tornado's own TLS.
The protocol, the ciphers and the checks stay as they are."""

import errno
import os
import socket
import ssl
from typing import Any, ClassVar

from distributed.comm import CommClosedError
from distributed.security import Security
from tornado import tcpserver
from tornado.iostream import IOStream, SSLIOStream, StreamClosedError

from ..net import keys
from ..net.openssl import forget_errors
from ..store.record import Record
from . import local_sockets

_TCP_CLOSE = 7


def _accepted(connection: ssl.SSLSocket, **keywords: Any) -> SSLIOStream:
    """Given no context, a stream loads all the system's authorities, which it never uses."""
    return SSLIOStream(connection, ssl_options=connection.context, **keywords)


class SharedSecurity(Security):
    """Dask would read the keys and build two contexts for each worker and Nanny. These are built
    once, before the fork. A process in a job has the keys of just one cluster."""

    _arguments: ClassVar[dict[str, dict[str, Any]]] = {}

    def get_connection_args(self, role: str) -> dict[str, Any]:
        if "connect" not in self._arguments:
            self._arguments["connect"] = super().get_connection_args(role)
        return self._arguments["connect"].copy()

    def get_listen_args(self, role: str) -> dict[str, Any]:
        if "listen" not in self._arguments:
            self._arguments["listen"] = super().get_listen_args(role)
            if context := self._arguments["listen"]["ssl_context"]:
                context.num_tickets = 0  # Dask never resumes a session
        return self._arguments["listen"].copy()


def security(record: Record) -> Security:
    shared = SharedSecurity(**keys.security_settings(record))
    shared.get_connection_args("worker")
    shared.get_listen_args("worker")
    return shared


def tune() -> None:
    local_sockets.register()
    tcpserver.SSLIOStream = _accepted  # type: ignore[assignment, misc]


def _was_unanswered(connection: socket.socket) -> bool:
    """Ask Linux whether it gave up on the peer. Python's `ssl` can report that as a plain end."""
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
    except (AttributeError, OSError):
        return False
    state, _, retransmissions, probes = info
    return state == _TCP_CLOSE and bool(retransmissions or probes)


def guard_streams() -> None:
    forget_errors()  # which makes its context once, before the workers are forked
    close, start = SSLIOStream.close_fd, IOStream.start_tls

    def close_fd(self: SSLIOStream) -> None:
        """Tornado closes a stream as soon as it fails, before it serves another."""
        forget_errors()
        if self.error is None and _was_unanswered(self.socket):
            self.error = OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
        close(self)

    def start_tls(self: IOStream, *args: Any, **kwargs: Any) -> Any:
        """If the peer has just gone, Tornado raises a ValueError, after which a Dask client can
        neither reconnect nor be closed."""
        if self.closed():
            raise StreamClosedError(real_error=self.error)
        return start(self, *args, **kwargs)

    SSLIOStream.close_fd = close_fd  # type: ignore[method-assign, assignment]
    IOStream.start_tls = start_tls  # type: ignore[method-assign]


def has_timed_out(error: CommClosedError) -> bool:
    """The network stayed down. A peer that ends, even by SIGKILL, closes the connection instead."""
    origin = getattr(error.__cause__, "real_error", error.__cause__)
    return getattr(origin, "errno", 0) in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
