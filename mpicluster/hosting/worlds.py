"""The ranks of one world that one worker looks after."""

import asyncio
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..base.records import Fields
from ..base.timeouts import SLACK_SECONDS
from ..errors import ClusterError
from ..net.needs import Shape
from ..net.reservation_messages import Part, Seat
from . import programs
from .endings import RankEnd
from .launcher_process import LauncherProcess
from .launching import Place
from .programs import Program
from .site import Site
from .wrapped_ranks import Event, Rank, Uses, Wrapper, Wrote

#: Between two looks at a rank's memory: if it has a limit, and otherwise.
_STRICT_PERIOD, _LAX_PERIOD = 0.1, 2.0
#: So much output waits for its task's caller before the ranks have to.
_BACKLOG_BYTES = 2**22


def _make_folder(parent: str | None) -> Path:
    if parent:
        os.makedirs(parent, 0o700, exist_ok=True)
        if os.lstat(parent).st_uid != os.getuid():
            raise ClusterError(f"{parent}, the folder of this node's MPI tasks, is another user's.")
    return Path(tempfile.mkdtemp(prefix="mpi-", dir=parent))


class World:
    def __init__(
        self, site: Site, shape: Shape, part: Part, program: Program, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when it has other processes."""
        self.shape, self.part, self.program, self._site = shape, part, program, site
        self.on_change = on_change
        self.ranks: dict[int, Rank] = {}
        self.launchers: list[LauncherProcess] = []
        self.folder: Path | None = None
        self._remove_folder: Callable[[], object] = list
        self._listener: socket.socket | None = None
        self._unknown: set[Wrapper] = set()
        self._events: list[Event] = []
        self._backlog, self._has_news = 0, asyncio.Event()
        self.has_all_ranks = asyncio.Event()
        #: What each rank used when it last said so.
        self.memory: dict[int, int] = {}
        #: What its worker's uploaded modules and environment were like when it was started.
        self.origin: object = None
        #: Nobody reads its events.
        self.is_idle = False

    # Starting

    def _order(self, seat: Seat, *, is_launched: bool) -> Fields:
        program, job_folder = self.program, self._site.job_folder
        env = programs.variables(self._site, self.shape, seat, program)
        if not is_launched:
            as_launchers_do = {} if program.is_plain else {"PMI_RANK": "0"}
            if "SLURM_PROCID" in os.environ:
                as_launchers_do["SLURM_PROCID"] = "0"
            env = {**os.environ, **as_launchers_do, **env}
        return {
            "path": program.path,
            "argv": list(program.argv),
            "cwd": program.cwd,
            "stdin": os.devnull if seat.rank else program.stdin,
            "env": env,
            "inherits_env": is_launched,
            "cpus": self._site.cpus_of(seat.cores),
            "period": _STRICT_PERIOD if self.shape.memory else _LAX_PERIOD,
            "sign_of_job_end": str(job_folder / "signalled") if job_folder else "",
        }

    def _add(self, seat: Seat, own: Wrapper, *, is_launched: bool, pmix_server: str = "") -> None:
        self.ranks[seat.rank] = Rank(
            seat.rank,
            own,
            self._order(seat, is_launched=is_launched),
            self.tell,
            is_server=self.program.is_server,
            pmix_server=pmix_server,
        )
        if len(self.ranks) == len(self.part.seats):
            self.has_all_ranks.set()
        self.on_change()

    def start_directly(self, own: Wrapper) -> None:
        (seat,) = self.part.seats
        self._add(seat, own, is_launched=False)

    def listen(self) -> Place:
        """For the wrappers that a launcher is about to start."""
        self.folder = _make_folder(self._site.folder)
        self._remove_folder = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._listener = listener = socket.socket(socket.AF_UNIX)
        path = str(self.folder / "socket")
        listener.bind(path)
        listener.listen(len(self.part.seats))
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)
        host, steps = os.uname().nodename, self._site.steps
        return Place(host, steps.node if steps else host, self.part.node, path)

    def _accept(self, listener: socket.socket) -> None:
        own = Wrapper(listener.accept()[0])
        own.on_message = partial(self._greet, own)
        self._unknown.add(own)

    def _greet(self, own: Wrapper, hello: Fields | None) -> None:
        self._unknown.discard(own)
        seats = [seat for seat in self.part.seats if hello and seat.rank == hello["rank"]]
        if hello and seats and hello["rank"] not in self.ranks:
            own.pid = hello["pid"]
            self._add(seats[0], own, is_launched=True, pmix_server=hello["pmix_server"])
        else:
            own.close()

    def run_launcher(self, argv: list[str], env: Mapping[str, str]) -> LauncherProcess:
        assert self.folder
        is_apart = self._site.job_folder is not None  # a job's nodes signal its ranks themselves
        self.launchers.append(
            LauncherProcess(argv, self.program.cwd, env, self.folder, is_apart=is_apart)
        )
        self.on_change()
        return self.launchers[-1]

    # Its events

    def tell(self, event: Event) -> None:
        if isinstance(event, Uses):
            self.memory[event.rank] = event.memory
        elif isinstance(event, RankEnd) and event.is_good and self.folder:
            self.ranks[event.rank].wrapper.close()  # its launcher judges the end of that
        if self.is_idle:
            return
        self._events.append(event)
        self._has_news.set()
        if isinstance(event, Wrote):
            self._backlog += len(event.data)
            if self._backlog > _BACKLOG_BYTES:
                self.ranks[event.rank].pause_reading()

    def take_events(self) -> list[Event]:
        if self._backlog > _BACKLOG_BYTES:
            for rank in self.ranks.values():
                rank.resume_reading()
        events, self._events, self._backlog = self._events, [], 0
        self._has_news.clear()
        return events

    async def await_events(self) -> list[Event]:
        await self._has_news.wait()
        return self.take_events()

    # Ending

    async def _await_ranks(self, seconds: float) -> None:
        if running := [rank.end for rank in self.ranks.values() if not rank.end.done()]:
            await asyncio.wait(running, timeout=seconds)

    def _stop_listening(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        for own in self._unknown:
            own.close()

    async def end(self, *, patience: float = 0, saving: float = 0) -> None:
        """Servers leave by themselves within `patience`. Then the ranks get SIGTERM, and after
        `saving` SIGKILL. A wrapper that the worker has started itself is left open."""
        self._stop_listening()
        for rank in self.ranks.values():
            if not patience:
                rank.stop(saving)
            if rank.channel:
                with rank.channel, suppress(OSError):
                    rank.channel.shutdown(socket.SHUT_RDWR)  # which wakes a thread that waits on it
        if patience:
            await self._await_ranks(patience)
            for rank in self.ranks.values():
                rank.stop(saving)
        await self._await_ranks(saving + SLACK_SECONDS)
        for rank in self.ranks.values():
            rank.kill()
            if self.folder:
                rank.wrapper.close()
        if self.launchers:  # the ranks on other nodes would go with them
            seconds = saving + SLACK_SECONDS if self.has_all_ranks.is_set() else 0
            await asyncio.gather(*(launcher.stop(seconds) for launcher in self.launchers))
        self._remove_folder()
