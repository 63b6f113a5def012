"""A worker's side of the wrappers of its ranks."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from ..base import memory_kills, records
from ..base.records import Fields
from . import channel, wrapper
from .endings import LauncherEnd, RankEnd

WRAPPER = (sys.executable, "-I", "-S", wrapper.__file__)
STDOUT, STDERR = 1, 2
_CHUNK = 2**20


class Started(NamedTuple):
    rank: int


class Wrote(NamedTuple):
    rank: int
    stream: int
    data: bytes


class Uses(NamedTuple):
    rank: int
    memory: int


Event = Started | Wrote | Uses | RankEnd | LauncherEnd


class Wrapper:
    """`on_message` gets None once it is gone."""

    def __init__(self, connection: socket.socket, pid: int = 0) -> None:
        self._connection, self._unread = connection, bytearray()
        self._loop = asyncio.get_running_loop()
        self.on_message: Callable[[Fields | None], None] = lambda _: None
        self.pid, self.is_closed = pid, False
        connection.setblocking(True)
        self._loop.add_reader(connection, self._read)

    @classmethod
    def start(cls) -> "Wrapper":
        ours, its = socket.socketpair()
        with its:
            process = subprocess.Popen(
                [*WRAPPER, str(its.fileno())], stdin=subprocess.DEVNULL, pass_fds=[its.fileno()]
            )
        threading.Thread(target=process.wait, name="mpicluster-wrapper", daemon=True).start()
        return cls(ours, process.pid)

    @cached_property
    def memory_kills(self) -> Callable[[], int]:
        """Counts the kills for memory in its cgroup, which under srun is not its worker's."""
        return memory_kills.counter(self.pid)

    def _read(self) -> None:
        try:
            data = self._connection.recv(65536)
        except OSError:
            data = b""
        if not data:
            self.close()
            self.on_message(None)
        self._unread += data
        while len(self._unread) >= (size := 4 + int.from_bytes(self._unread[:4], "big")):
            message = marshal.loads(self._unread[4:size])
            del self._unread[:size]
            self.on_message(message)

    def order(self, op: str, files: Sequence[int] = (), **fields: object) -> None:
        data = wrapper.packed({"op": op, **fields})
        with suppress(OSError):  # it is gone, which reading finds out
            socket.send_fds(self._connection, [data[:4]], files)
            self._connection.sendall(data[4:])

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._connection)
            with self._connection, suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)  # a fork of ours may hold it open


class Rank:
    """One program under its wrapper. With `is_server`, its last argument is a channel to us."""

    def __init__(
        self,
        number: int,
        own: Wrapper,
        order: Fields,
        tell: Callable[[Event], None],
        *,
        is_server: bool,
        pmix_server: str = "",
    ) -> None:
        self.number, self.wrapper, self._tell = number, own, tell
        self._loop, self._pmix_server = asyncio.get_running_loop(), pmix_server
        self.end: asyncio.Future[RankEnd] = self._loop.create_future()
        self._pid: int | None = None
        self._asked: list[asyncio.Future[RankEnd]] = []
        self._kills_before = own.memory_kills()
        self.channel: socket.socket | None = None
        (out, to_out), (err, to_err) = os.pipe(), os.pipe()
        self._pipes, files = {out: STDOUT, err: STDERR}, [to_out, to_err]
        if is_server:
            self.channel, its = socket.socketpair()
            for end in (self.channel, its):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, channel.BUFFER)
            files.append(its.detach())
        own.on_message = self._hear
        own.order("run", files, **order)
        for file in files:
            os.close(file)
        for pipe in self._pipes:
            os.set_blocking(pipe, False)
        self.resume_reading()
        tell(Started(number))

    # Its output

    def resume_reading(self) -> None:
        for pipe in self._pipes:
            self._loop.add_reader(pipe, self._read, pipe)

    def pause_reading(self) -> None:
        for pipe in self._pipes:
            self._loop.remove_reader(pipe)

    def _read(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(pipe, _CHUNK):
                self._tell(Wrote(self.number, self._pipes[pipe], data))
            else:
                self._close(pipe)

    def read_rest(self) -> None:
        """One read takes all that a pipe holds."""
        for pipe in list(self._pipes):
            self._read(pipe)

    def _close(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        del self._pipes[pipe]
        os.close(pipe)

    # Its end

    def _hear(self, message: Fields | None) -> None:
        if self.end.done():
            return
        if message is None:
            self.kill()
        elif message["op"] == "started":
            self._pid = message["pid"]
        elif message["op"] == "memory":
            self._tell(Uses(self.number, message["used"]))
        elif message["op"] == "state":
            self._asked.pop(0).set_result(records.check(message, RankEnd, "A wrapper's message"))
        else:
            self._note_end(records.check(message, RankEnd, "A wrapper's message"))

    def _note_end(self, end: RankEnd) -> None:
        self.read_rest()
        for pipe in list(self._pipes):
            self._close(pipe)
        was_killed = end.status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        if (
            was_killed
            and end.stopped_by != "order"
            and self.wrapper.memory_kills() > self._kills_before
        ):
            end.stopped_by = "memory"
        end.rank = self.number
        self.end.set_result(end)
        self._tell(end)

    def stop(self, seconds: float) -> None:
        """End it with SIGTERM, and after so long with SIGKILL."""
        if not self.end.done():
            self.wrapper.order("end", seconds=seconds)

    def kill(self) -> None:
        """Kill it ourselves, where its wrapper cannot."""
        if not self.end.done():
            if self._pid:
                wrapper.send_signal([self._pid, *wrapper.descendants(self._pid)], signal.SIGKILL)
            self.wrapper.close()
            self._note_end(RankEnd(stopped_by="loss"))

    async def state(self) -> RankEnd:
        """Return what its wrapper knows of it by now."""
        self._asked.append(answer := self._loop.create_future())
        self.wrapper.order("ask")
        await asyncio.wait([answer, self.end], return_when=asyncio.FIRST_COMPLETED)
        return (self.end if self.end.done() else answer).result()

    def is_connected_to_pmix(self) -> bool:
        """Return whether it is connected to PMIx, as it is from MPI_Init to MPI_Finalize."""
        address = urlsplit(self._pmix_server.partition(";")[2])
        if self.end.done() or not address.port:
            return False
        for pid in wrapper.descendants(self.wrapper.pid):
            with suppress(psutil.Error):
                peers: Any = (each.raddr for each in psutil.Process(pid).net_connections("tcp"))
                if (address.hostname, address.port) in peers:
                    return True
        return False
