"""The ranks of one world that one worker looks after."""

import asyncio
import fcntl
import os
import shlex
import shutil
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..base.processes import identity
from ..batch.runner import GPU_VARIABLES
from ..checkpoints import installation
from ..errors import ClusterError
from ..net.messages import STOP_SECONDS
from ..net.needs import Shape
from ..net.reservation_messages import Part
from . import channel, launcher_process, launching
from .launcher_process import Process
from .launching import Site

#: Files in a world's folder, by which its worker and the node's watch tell each other.
IDLE, OUT_OF_MEMORY, TERMINATED = "idle", "out-of-memory", "terminated"
#: How long a launcher is waited for, once it has been told to stop.
LAUNCHER_SECONDS = 5.0


class Program(NamedTuple):
    argv: Sequence[str]
    cwd: str
    #: Beyond the worker's own.
    env: Mapping[str, str]
    #: Its ranks connect to their workers, and serve calls.
    is_server: bool = False


class Call(NamedTuple):
    #: Pickled, so that only the ranks import what it needs.
    function: bytes
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class RankRaised(Exception):
    """Holds the rank, and its pickled exception."""


class RankGone(Exception):
    """Its launcher knows why."""


def _make_folder(parent: str | None) -> Path:
    """Its name tells the node's watch whose it is."""
    if parent:
        os.makedirs(parent, 0o700, exist_ok=True)
        if os.lstat(parent).st_uid != os.getuid():
            raise ClusterError(f"{parent}, the folder of this node's MPI tasks, is another user's.")
    return Path(tempfile.mkdtemp(prefix=f"mpi-{os.getpid()}-", dir=parent))


@contextmanager
def turn_to_terminate(folder: Path) -> Iterator[bool]:
    """Whether it is the first. The node waits for it, or it might freeze a worker halfway."""
    with open(folder / TERMINATED, "ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(b".")
        yield file.tell() == 1


class World:
    def __init__(self, site: Site, shape: Shape, part: Part, program: Program) -> None:
        self.part, self.program, self._site = part, program, site
        self.folder = _make_folder(site.folder)
        self._remove_folder = weakref.finalize(self, shutil.rmtree, self.folder, True)
        self.env = launching.thread_variables(shape.threads) | dict(program.env)
        self.processes: list[Process] = []
        self._memory_kills = site.memory_kills()
        self._listeners: dict[int, socket.socket] = {}
        self._channels: dict[int, socket.socket] = {}
        self._threads = ThreadPoolExecutor(len(part.ranks) or 1, "mpicluster-rank")
        self._is_finalized = False
        #: Of the user's modules, as its ranks have imported them.
        self._module_stamps: dict[str, int | None] = {}
        for index, rank in enumerate(part.ranks):
            self._prepare(rank, part.gpus[index * shape.gpus : (index + 1) * shape.gpus])

    def _prepare(self, rank: int, gpus: Sequence[int]) -> None:
        """In a file, as other users can read a command line, and each rank has its own."""
        site, lines = self._site, []
        own = {name: os.environ[name] for name in ("PATH", *GPU_VARIABLES) if name in os.environ}
        if gpus and site.gpu_variables:
            lines.append(f"unset {' '.join(GPU_VARIABLES)}")
            own = {"PATH": os.environ["PATH"], **site.gpu_variables(gpus)}
        if self.program.is_server:
            own["MPICLUSTER_RANK_SOCKET"] = path = str(self.folder / str(rank))
            listener = self._listeners[rank] = socket.socket(socket.AF_UNIX)
            listener.setblocking(False)
            listener.bind(path)
            listener.listen()
        lines += [f"export {name}={shlex.quote(value)}" for name, value in (own | self.env).items()]
        lines.append(f"cd {shlex.quote(self.program.cwd)}\n")
        (self.folder / f"rank-{rank}").write_bytes(os.fsencode("\n".join(lines)))

    async def connect(self) -> None:
        for rank, listener in self._listeners.items():
            self._channels[rank], _ = await asyncio.get_running_loop().sock_accept(listener)
            self._channels[rank].setblocking(True)
            self._channels[rank].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, channel.BUFFER)
            listener.close()

    def is_warm(self) -> bool:
        """An idle rank says nothing, so whatever can be read is its end."""
        for connection in self._channels.values():
            with suppress(BlockingIOError):
                with suppress(ConnectionError):
                    connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                return False
        return not (self._is_finalized or installation.edited(self._module_stamps))

    async def call(self, call: Call, blocks: Mapping[int, Any]) -> dict[int, Any]:
        """Raises as soon as one rank does, since the others may be waiting for it."""
        loop = asyncio.get_running_loop()
        shared = [
            channel.dump((sys.path, os.getcwd(), call.function)),
            await loop.run_in_executor(self._threads, channel.dump, (call.args, call.kwargs)),
        ]

        def exchange(rank: int) -> Any:
            own = channel.dump([blocks[rank]] if blocks else [])
            try:
                channel.send(self._channels[rank], *shared, own)
                reply = channel.receive(self._channels[rank])
            except (EOFError, OSError):
                raise RankGone from None
            error, value, is_finalized, stamps = channel.load(reply)
            self._module_stamps |= stamps
            self._is_finalized |= is_finalized
            if error:
                raise RankRaised(rank, error)
            return value

        ranks = self.part.ranks
        values = await asyncio.gather(
            *(loop.run_in_executor(self._threads, exchange, r) for r in ranks)
        )
        return dict(zip(ranks, values, strict=True))

    def ran_out_of_memory(self, was_killed: bool) -> bool:
        by_kernel = was_killed and self._site.memory_kills() > self._memory_kills
        return by_kernel or (self.folder / OUT_OF_MEMORY).exists()

    def _ranks(self) -> list[psutil.Process]:
        return launcher_process.ranks_in([self.folder])[self.folder]

    async def _let_save(self) -> None:
        """Closing a cluster cancels its tasks first, and a second signal could spoil the saving."""
        ranks, deadline = self._ranks(), time.monotonic() + STOP_SECONDS
        if ranks:
            with turn_to_terminate(self.folder) as is_first:
                for rank in ranks if is_first else ():
                    with suppress(psutil.Error):
                        rank.terminate()
        while time.monotonic() < deadline and (
            any(identity(rank.pid) for rank in ranks)
            # The ranks on other nodes would go with it.
            or not all(process.ended.done() for process in self.processes)
        ):
            await asyncio.sleep(0.02)

    async def end(self, patience: float = 0) -> None:
        """Ranks that serve calls leave by themselves, if they are given time."""
        for connection in (*self._channels.values(), *self._listeners.values()):
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # which wakes a thread that waits on it
        self._threads.shutdown(wait=False)
        if patience:
            await asyncio.sleep(patience)
        for rank in self.part.ranks:  # one that has not started yet now cannot
            (self.folder / f"rank-{rank}").unlink(missing_ok=True)
        if not self.program.is_server:
            await self._let_save()
        launcher_process.kill(self._ranks())
        for process in self.processes:
            process.stop()
        if self.processes:
            await asyncio.wait(
                [process.ended for process in self.processes], timeout=LAUNCHER_SECONDS
            )
        self._remove_folder()
