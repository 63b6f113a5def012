"""Keeps one broken TLS connection from breaking the others.

OpenSSL has one queue of errors for each thread. With its newer versions, Python leaves a broken
pipe in there, and then raises it for every healthy connection of that thread
(https://github.com/python/cpython/issues/148594).
"""

import ssl
from functools import cache


@cache
def _context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def forget_errors() -> None:
    """Python has no call for this, but empties the queue whenever it prepares a connection."""
    _context().wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="unused")


@cache
def guard_streams() -> None:
    """Tornado closes a stream as soon as it fails, before it serves another."""
    from tornado.iostream import SSLIOStream

    _context()  # once, before the workers are forked
    close = SSLIOStream.close_fd

    def close_fd(self: SSLIOStream) -> None:
        forget_errors()
        close(self)

    SSLIOStream.close_fd = close_fd  # type: ignore[method-assign, assignment]
