import _ssl
import asyncio
import ctypes
import socket
import ssl

import pytest
from tornado.iostream import IOStream, SSLIOStream, StreamClosedError

from mpicluster import MPICluster


def test_a_closed_stream_leaves_no_error_for_the_other_streams_of_its_thread():
    library = ctypes.CDLL(getattr(_ssl, "__file__", None))
    if not hasattr(library, "ERR_peek_error"):
        pytest.skip("this Python hides its OpenSSL")
    assert MPICluster.local(submit=False).security  # as a client does

    async def errors_before_and_after():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        stream = SSLIOStream(socket.socket(), ssl_options=context)
        library.BIO_new_file(b"missing", b"r")  # leaves a system error, as a broken pipe does
        before = library.ERR_peek_error()
        stream.close()
        return bool(before), bool(library.ERR_peek_error())

    assert asyncio.run(errors_before_and_after()) == (True, False)


def test_a_peer_that_goes_just_before_the_handshake_is_a_closed_stream():
    assert MPICluster.local(submit=False).security

    async def connect():
        stream = IOStream(socket.socket())
        stream.close()
        await stream.start_tls(False)

    with pytest.raises(StreamClosedError):
        asyncio.run(connect())
