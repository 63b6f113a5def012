"""Makes Tornado's TLS streams cheaper. The protocol, ciphers and checks stay as they are."""

import ssl
from typing import Any

from tornado import tcpserver
from tornado.iostream import SSLIOStream

#: OpenSSL handles one record of 16 KiB per call, and Tornado goes round its whole loop for each.
#: A large buffer is moved in runs of this size instead.
RUN_BYTES = 2**22
LARGE = 2**17

_read_record, _write_record = SSLIOStream.read_from_fd, SSLIOStream.write_to_fd


def _rest_of_run(move: Any, buffer: bytearray | memoryview, done: int) -> int:
    with memoryview(buffer)[:RUN_BYTES] as view:
        size = len(view)
        try:
            while done < size and (moved := move(view[done:])):
                done += moved
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass  # Tornado calls again when the socket is ready
    return done


def _read(stream: SSLIOStream, buf: bytearray | memoryview) -> int | None:
    done = _read_record(stream, buf)
    return _rest_of_run(stream.socket.recv_into, buf, done) if done and len(buf) > LARGE else done


def _write(stream: SSLIOStream, data: memoryview) -> int:
    done = _write_record(stream, data)
    return _rest_of_run(stream.socket.send, data, done) if done and len(data) > LARGE else done


def _accepted(socket: ssl.SSLSocket, **keywords: Any) -> SSLIOStream:
    """Given no context, a stream loads all the system's authorities, which it never uses."""
    return SSLIOStream(socket, ssl_options=socket.context, **keywords)


def tune() -> None:
    replacements = [(SSLIOStream, "read_from_fd", _read), (SSLIOStream, "write_to_fd", _write)]
    for owner, name, replacement in [*replacements, (tcpserver, "SSLIOStream", _accepted)]:
        setattr(owner, name, replacement)
