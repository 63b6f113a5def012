"""Keeps the worlds of one worker, and does for them what a task's caller asks. Outside a cluster,
the user's own process has one, which counts no cores."""

import asyncio
import os
import sys
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from .. import batch
from ..base import files
from ..base.states import Cause
from ..errors import ClusterError
from ..net.needs import Shape
from ..net.reservation_messages import Grant, Part
from . import launching, worlds
from .launcher_process import Ending, Process, Ranks
from .launching import Site
from .worlds import Call, Program, World

T = TypeVar("T")
#: A world ends after having no call for so long.
IDLE_SECONDS = 30.0
_EXIT_SECONDS = 3.0


class Place(NamedTuple):
    """Where a part of a world is."""

    host: str
    folder: str


class OutOfMemory(Exception):
    """Holds a worker of the node."""


class Host:
    _of_process: ClassVar[dict[int, "Host"]] = {}
    _making = threading.Lock()

    def __init__(self, loop: asyncio.AbstractEventLoop, site: Site, cores: int) -> None:
        self.loop, self._site, self._cores = loop, site, cores
        #: The idle ones by their name, the oldest first; and the others by their claim.
        self._idle: dict[Hashable, tuple[World, asyncio.TimerHandle]] = {}
        self._busy: dict[str, World] = {}
        self._routines: dict[str | None, set[asyncio.Future[Any]]] = defaultdict(set)
        self._over: deque[str] = deque(maxlen=1000)
        self._twins: set[tuple[Shape, int]] = set()
        #: The results of `map_blocks`, by claim and rank.
        self.blocks: dict[str, dict[int, Any]] = {}
        Host._of_process[os.getpid()] = self

    @staticmethod
    def current() -> "Host":
        with Host._making:
            if os.getpid() not in Host._of_process:
                loop = asyncio.new_event_loop()
                threading.Thread(
                    target=loop.run_forever, name="mpicluster-mpi", daemon=True
                ).start()
                Host(loop, Site(), Site().cores)
        return Host._of_process[os.getpid()]

    # What a worker does otherwise

    def calling_task(self) -> Any:
        return None

    async def with_cores(self, shape: Shape, task: Any, work: Callable[[Grant], Awaitable[T]]) -> T:
        twin = next(number for number in count() if (shape, number) not in self._twins)
        self._twins.add((shape, twin))
        part = Part("", shape.cores, tuple(range(shape.ranks)))
        try:
            return await work(Grant(os.urandom(8).hex(), shape, (part,), twin))
        except OutOfMemory:
            raise ClusterError("The ranks of an MPI task ran out of memory.") from None
        finally:
            self._twins.remove((shape, twin))

    async def ask(
        self, worker: str, method: Callable[..., Awaitable[T]], claim: str, *args: Any
    ) -> T:
        """Call one of the methods below on that worker's host."""
        return await self._serve(method.__name__, claim, *args)  # type: ignore[no-any-return]

    async def _lend(self, claim: str, cores: int) -> None:
        pass

    async def _fetch(self, blocks: Mapping[int, Any]) -> Mapping[int, Any]:
        return blocks

    # What a caller asks for

    async def _serve(self, method: str, claim: str, *args: Any) -> Any:
        if method == "leave":
            return await self.leave(claim, *args)
        if claim in self._over:  # it has been overtaken by its own end
            raise asyncio.CancelledError
        return await self._spawn(getattr(self, method)(claim, *args), claim)

    def _spawn(
        self, routine: Coroutine[Any, Any, T], claim: str | None = None
    ) -> "asyncio.Task[T]":
        """It is cancelled when the claim is left."""
        task, routines = asyncio.ensure_future(routine), self._routines[claim]
        routines.add(task)
        task.add_done_callback(routines.discard)
        return task

    async def hold(self, claim: str, part: Part, gpus: Sequence[int], name: Hashable) -> bool:
        """Clear the cores, and these GPUs. Returns whether the world of that name is warm here."""
        if name in self._idle:
            self._busy[claim] = self._wake(name)
        busy = part.cores + sum(w.part.cores for key, w in self._busy.items() if key != claim)
        for other, (world, _) in list(self._idle.items()):
            idle = sum(world.part.cores for world, _ in self._idle.values())
            if busy + idle > self._cores or not set(gpus).isdisjoint(world.part.gpus):
                self._spawn(self._wake(other).end())
        await self._lend(claim, part.cores)
        return claim in self._busy and self._busy[claim].is_warm()

    def _wake(self, name: Hashable) -> World:
        world, timer = self._idle.pop(name)
        timer.cancel()
        (world.folder / worlds.IDLE).unlink(missing_ok=True)
        return world

    async def open(self, claim: str, part: Part, shape: Shape, program: Program) -> Place:
        if broken := self._busy.pop(claim, None):
            self._spawn(broken.end())
        world = self._busy[claim] = World(self._site, shape, part, program)
        return Place(self._site.host(), str(world.folder))

    async def launch(self, claim: str, places: Mapping[Part, Place]) -> None:
        world, site = self._busy[claim], self._site
        argv, cwd, _, is_server = world.program
        by_rank = {rank: place.host for part, place in places.items() for rank in part.ranks}
        hosts = [by_rank[rank] for rank in sorted(by_rank)]
        folders = {place.folder: part.ranks for part, place in places.items()}

        def command() -> batch.Launcher:
            env = os.environ | world.env
            mpi = launching.library_of(site, () if is_server else argv, cwd, env)
            return launching.command(site, mpi, argv, hosts, folders, env)

        words, env = await asyncio.to_thread(command)
        keep_in = None if is_server else site.job_folder or Path(tempfile.gettempdir())
        world.processes.append(Process(words, cwd, env, keep_in, _show if is_server else len))
        if (world.folder / launching.AGENT).exists():
            self._spawn(self._start_helpers(claim, places, env), claim)

    async def _start_helpers(
        self, claim: str, places: Mapping[Part, Place], env: Mapping[str, str]
    ) -> None:
        """mpiexec does not say when it has asked for the last."""
        world, began = self._busy[claim], time.monotonic()
        workers = {place.host.partition(".")[0]: part.worker for part, place in places.items()}
        settings = {name: value for name, value in env.items() if os.environ.get(name) != value}

        async def start(done: Path, host: str, line: str) -> None:
            try:
                await self.ask(
                    workers[host.partition(".")[0]], Host.run_helper, claim, line, settings
                )
            except Exception as error:  # mpiexec would wait for ever
                world.processes[0].stop(f"the launcher's helper on {host} failed: {error}")
            finally:
                with suppress(OSError), open(done, "r+b", buffering=0) as agent:
                    agent.write(b"\n")

        while True:
            await asyncio.sleep(min(5.0, 0.005 + (time.monotonic() - began) / 20))
            for path in world.folder.glob(f"{launching.AGENT}-*"):
                done = path.with_name(path.name.replace("-", ".") + ".done")
                self._spawn(start(done, *os.fsdecode(path.read_bytes()).split(maxsplit=1)), claim)
                path.unlink()

    async def run_helper(self, claim: str, line: str, settings: Mapping[str, str]) -> None:
        world = self._busy[claim]
        helper = Process(["/bin/sh", "-c", line], world.program.cwd, os.environ | dict(settings))
        world.processes.append(helper)
        ending = await asyncio.shield(helper.ended)
        if ending.status and not (world.folder / "pids").exists():
            raise ClusterError(f"status {ending.status}{ending.last_lines()}")

    async def connect(self, claim: str) -> None:
        await self._busy[claim].connect()

    async def call(
        self, claim: str, call: Call, blocks: Mapping[int, Any], keep: bool
    ) -> dict[int, Any]:
        """With `keep`, the results stay here."""
        values = await self._busy[claim].call(call, await self._fetch(blocks))
        if keep:
            self.blocks[claim] = values
        return {} if keep else values

    async def ending(self, claim: str, patience: float | None = None) -> Ending:
        """Of the launcher. After `patience` it is stopped."""
        world = self._busy[claim]
        launcher = world.processes[0]
        await asyncio.wait([launcher.ended], timeout=patience)
        launcher.stop()
        await asyncio.wait([launcher.ended], timeout=worlds.LAUNCHER_SECONDS)
        ending = launcher.ending()
        sign = batch.get(self._site.system).sign_in_log(ending.stderr.splitlines()[-200:])
        if ending.status and sign and sign[0] is Cause.OUT_OF_MEMORY:
            (world.folder / worlds.OUT_OF_MEMORY).touch()
        return ending

    async def ranks(self, claim: str) -> Ranks:
        folder = self._busy[claim].folder
        lines = (files.read_text(folder / "failed") or "").splitlines()
        failures = [(int(rank), int(status)) for rank, status in map(str.split, lines)]
        return Ranks((folder / "pids").exists(), failures)

    async def leave(self, claim: str, keep_as: Hashable = None, was_killed: bool = False) -> bool:
        """Returns whether its ranks ran out of memory. With a name, the world stays warm."""
        self._over.append(claim)
        for routine in self._routines.pop(claim, ()):
            routine.cancel()
        if not (world := self._busy.pop(claim, None)):
            return False
        if keep_as is None:
            is_out_of_memory = world.ran_out_of_memory(was_killed)
            await asyncio.shield(self._spawn(world.end()))
            return is_out_of_memory
        (world.folder / worlds.IDLE).touch()
        self._idle[keep_as] = world, self.loop.call_later(IDLE_SECONDS, self._retire, keep_as)
        return False

    def _retire(self, name: Hashable) -> None:
        self._spawn(self._wake(name).end(patience=_EXIT_SECONDS))


def _show(text: str) -> None:
    """What a function prints goes where a task's would."""
    with suppress(OSError, ValueError):
        print(text, end="", file=sys.stdout, flush=True)
