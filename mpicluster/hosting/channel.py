"""Objects over the Unix socket between a rank and its worker."""

import mmap
import pickle
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

Frames = Sequence[Any]
#: What a socket is asked to hold. The kernel doubles it.
BUFFER = 2**20
#: Smaller buffers travel inside the pickle.
_LARGE = 2**20


def dump(value: object) -> Frames:
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LARGE:
            large.append(raw)
        return raw.nbytes < _LARGE

    return [cloudpickle.dumps(value, protocol=5, buffer_callback=is_small), *large]


def load(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


def send(channel: socket.socket, *messages: Frames) -> None:
    """What is small goes in one piece, as each piece wakes the other side."""
    small = bytearray()
    for frames in messages:
        small += struct.pack(f"{1 + len(frames)}Q", len(frames), *map(len, frames))
        for frame in frames:
            if len(frame) < _LARGE:
                small += frame
            else:
                channel.sendall(small)
                small.clear()
                channel.sendall(frame)
    channel.sendall(small)


def receive(channel: socket.socket) -> Frames:
    """Raises EOFError if the other end has gone."""
    (number,) = struct.unpack("Q", _read(channel, 8))
    return [
        _read(channel, size) for size in struct.unpack(f"{number}Q", _read(channel, 8 * number))
    ]


def _read(channel: socket.socket, size: int) -> memoryview:
    rest = whole = memoryview(bytearray(size) if size < _LARGE else _untouched(size))
    while rest:
        if not (received := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return whole


def _untouched(size: int) -> mmap.mmap:
    """Faults of small pages would take longer than the copy."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and not always
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
