"""Asks Linux whether a file was overwritten before anything on this node had read it. That tells a
program's old output from an input that somebody has edited while the program ran."""

import ctypes
import os
import struct
import sys
import threading
from contextlib import suppress
from functools import cache

_READ = 0x1 | 0x10  # IN_ACCESS, IN_CLOSE_NOWRITE
_OVERWRITTEN = 0x2 | 0x400 | 0x800  # IN_MODIFY, IN_DELETE_SELF, IN_MOVE_SELF
_ONCE = 0x80000000
_EVENT = struct.Struct("iIII")


class _Inotify:
    """One for the process, as a user may have only few."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._first_events: dict[int, int] = {}
        self._lock = threading.Lock()

    def watch(self, path: str) -> int:
        mask = ctypes.c_uint32(_READ | _OVERWRITTEN | _ONCE)
        return int(self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask))

    def first_event(self, watch: int) -> int:
        with self._lock:
            self._libc.inotify_rm_watch(self._descriptor, watch)
            with suppress(BlockingIOError):
                while events := os.read(self._descriptor, 2**16):
                    for number, mask, _, _ in _EVENT.iter_unpack(events):
                        if mask & _OVERWRITTEN:
                            self._first_events[number] = mask
            return self._first_events.pop(watch, 0)


@cache
def _inotify(_pid: int) -> _Inotify:
    return _Inotify()


def watch(path: str) -> int | None:
    """None where that cannot be done."""
    number = _inotify(os.getpid()).watch(path) if sys.platform == "linux" else -1
    return number if number >= 0 else None


def was_overwritten_unread(watch: int) -> bool:
    """Ends the watch."""
    return bool(_inotify(os.getpid()).first_event(watch))
