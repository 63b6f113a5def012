"""Objects over the Unix socket between a rank and its worker."""

import ctypes
import fcntl
import mmap
import os
import pickle
import socket
import struct
import sys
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
                channel.sendall(_lend_pages(channel, memoryview(frame)))
    channel.sendall(small)


def _lend_pages(channel: socket.socket, data: memoryview) -> memoryview:
    """Linux lets the other side read our own pages, which halves the time. Returns the rest to be
    sent: more than a socket holds, so that the pages have been read before they can change."""
    sent, size = 0, len(data) - 4 * BUFFER
    if sys.platform != "linux" or data.readonly or size <= 0:
        return data
    start = ctypes.addressof(ctypes.c_char.from_buffer(data))
    vmsplice, (read, write) = ctypes.CDLL(None).vmsplice, os.pipe()
    with open(read, "rb"), open(write, "wb"):
        with suppress(PermissionError):
            fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, BUFFER)
        while (
            piped := vmsplice(write, (ctypes.c_size_t * 2)(start + sent, size - sent), 1, 0)
        ) > 0:
            sent += piped
            while piped:
                piped -= os.splice(read, channel.fileno(), piped)
    return data[sent:]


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
