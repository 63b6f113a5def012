"""Keeps a TLS connection that breaks from breaking the others."""

import ssl
from functools import cache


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
