"""Guards against two faults that a TLS connection causes when it breaks."""

import ssl
from functools import cache
from typing import Any


@cache
def _context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def forget_errors() -> None:
    """OpenSSL has one queue of errors for each thread. With its newer versions, Python leaves a
    broken pipe in there, and then raises it for every healthy connection of that thread
    (https://github.com/python/cpython/issues/148594).

    Python has no call for this, but empties the queue whenever it prepares a connection.
    """
    _context().wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="unused")


@cache
def guard_streams() -> None:
    from tornado.iostream import IOStream, SSLIOStream, StreamClosedError

    _context()  # once, before the workers are forked
    close, start = SSLIOStream.close_fd, IOStream.start_tls

    def close_fd(self: SSLIOStream) -> None:
        """Tornado closes a stream as soon as it fails, before it serves another."""
        forget_errors()
        close(self)

    def start_tls(self: IOStream, *args: Any, **kwargs: Any) -> Any:
        """If the peer has just gone, Tornado raises a ValueError, after which a Dask client can
        neither reconnect nor be closed."""
        if self.closed():
            raise StreamClosedError(real_error=self.error)
        return start(self, *args, **kwargs)

    SSLIOStream.close_fd = close_fd  # type: ignore[method-assign, assignment]
    IOStream.start_tls = start_tls  # type: ignore[method-assign]
