"""Keeps the worlds of one worker, and does for them what a task's caller asks."""

import asyncio
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Coroutine, Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import batch
from ..base.states import Cause
from ..errors import ClusterError
from ..net.needs import Shape
from ..net.reservation_messages import Part
from . import launching, programs, wrapper
from .endings import LauncherEnd
from .function_messages import Reply
from .launching import Place, Route
from .programs import Program
from .servers import Call, Servers
from .site import Site
from .warm import Warm
from .worlds import World
from .wrapped_ranks import Event

T = TypeVar("T")
#: The number of the use that only fetches what `map_blocks` has left.
OF_BLOCKS = -1


class Unreachable(Exception):
    """Another worker cannot be reached."""


class LetGo(Unreachable):
    def __str__(self) -> str:
        return "it has let go of the task"


class Use(NamedTuple):
    """One try to start ranks on what has been reserved."""

    reservation: str
    number: int = 0


class Held(NamedTuple):
    shape: Shape
    part: Part


class FailedLaunch(NamedTuple):
    route: Route
    said: str


class Host:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._warm = Warm(2 * len(site.offer.own_cores or range(site.offer.cores)) + 2, self.spawn)
        self._held: dict[Use, Held] = {}
        self._worlds: dict[Use, World] = {}
        self._routines: dict[Use | None, set[asyncio.Future[Any]]] = defaultdict(set)
        self._left: deque[Use] = deque(maxlen=1000)
        #: Those that have failed here where another then worked.
        self._poor_routes: set[tuple[Route, str | None]] = set()
        #: The results of `map_blocks`, by reservation and rank.
        self.blocks: dict[str, dict[int, Any]] = {}

    # What a worker does otherwise

    async def ask(self, worker: str, method: Any, use: Use, *args: Any) -> Any:
        """Call one of the methods below on that worker's host."""
        return await self.serve(method.__name__, use, *args)

    async def _clear_cores(self, use: Use, part: Part) -> None:
        """Wait until no ordinary task uses the part's cores."""

    def _note_change(self) -> None:
        """It has other processes, or holds other cores."""

    async def _await_step(self) -> None:
        """Wait until the batch system can bear another step."""

    def _announce(self, text: str) -> None:
        """Pass a notice on to the user."""

    def _code_stamp(self) -> object:
        """Return a value that changes when a module has been uploaded."""

    async def _fetch(self, blocks: Mapping[int, Any]) -> Mapping[int, Any]:
        return blocks

    def _origin(self) -> object:
        """A warm process stands in only for one that would start from the same."""
        undecoded = vars(os.environ)["_data"]  # as this is asked at every call
        return self._code_stamp(), frozenset(undecoded.items())

    # What a caller asks for

    async def serve(self, method: str, use: Use, *args: Any) -> Any:
        if method == "leave":
            return await asyncio.shield(self.spawn(self.leave(use, *args)))
        if use in self._left:  # it has been overtaken by its own end
            raise asyncio.CancelledError
        return await self.spawn(getattr(self, method)(use, *args), use)

    def spawn(self, routine: Coroutine[Any, Any, T], use: Use | None = None) -> "asyncio.Task[T]":
        """Start a routine, which is cancelled when that use is over."""
        task, routines = asyncio.ensure_future(routine), self._routines[use]
        routines.add(task)
        task.add_done_callback(routines.discard)
        return task

    async def hold(self, use: Use, part: Part, shape: Shape, kind: str, name: Hashable) -> bool:
        """Clear what is reserved. Returns whether it has no rank to start: that world is warm."""
        self._held[use] = Held(shape, part)
        memory = shape.memory_per_rank * len(part.seats) if shape.memory else math.inf
        world = None
        if name and part.seats:
            world = self._warm.take((name, self._origin()), kind, memory)
        if world:
            world.shape, world.part = shape, part
            world.program = world.program._replace(kind=kind)
            self._worlds[use] = world
        self._note_change()
        await self._warm.make_way_for(part)
        await self._clear_cores(use, part)
        return use in self._worlds or not part.seats

    async def open(self, use: Use, program: Program) -> Place | None:
        """Make a world, and return where its ranks connect. None if it needs no launcher."""
        if incomplete := self._worlds.pop(use, None):
            await self._warm.end(incomplete)
        shape, part = self._held[use]
        kind = Servers if program.is_server else World
        world = self._worlds[use] = kind(
            self.site, shape, part, program=program, on_change=self._note_change
        )
        world.origin = self._origin()
        if shape.ranks > 1 or program.uses_mpi:
            return world.listen()
        world.start_directly(self._warm.wrapper())
        return None

    async def launch(
        self, use: Use, places: Mapping[Part, Place], failed: Sequence[FailedLaunch]
    ) -> Route:
        """Start the launcher. A route that has failed twice gives way to the next."""
        world, site = self._worlds[use], self.site
        by_rank = {seat.rank: place for part, place in places.items() for seat in part.seats}
        in_order = [by_rank[rank] for rank in sorted(by_rank)]
        mpi = await asyncio.to_thread(programs.mpi_of, world.program, site)
        routes = await asyncio.to_thread(launching.routes, site, mpi, in_order)
        routes.sort(key=lambda route: (route, mpi.mpiexec) in self._poor_routes)
        route = routes[len(failed) // 2 % len(routes)]
        if route is Route.SRUN:
            await self._await_step()
        env: Mapping[str, str] = os.environ | dict(world.program.env)
        command, env = launching.command(
            site, route, mpi, name=world.program.name, places=in_order, env=env
        )
        launcher = world.run_launcher(list(command), env)
        launcher.end.add_done_callback(lambda end: world.tell(end.result()))
        if route is Route.MPIEXEC and len({place.host for place in in_order}) > 1:
            self.spawn(self._start_helpers(use, places, env), use)
        if failed and route is not failed[0].route:
            self.spawn(self._note_poor_route(world, failed[0], route, mpi.mpiexec), use)
        return route

    async def _note_poor_route(
        self, world: World, failed: FailedLaunch, instead: Route, mpiexec: str | None
    ) -> None:
        await world.has_all_ranks.wait()
        self._poor_routes.add((failed.route, mpiexec))
        said = " ".join(failed.said.split())[-300:]
        self._announce(
            f"{failed.route.value} cannot start the ranks of MPI tasks, so {instead.value} does. "
            f"It said: {said}"
        )

    async def _start_helpers(
        self, use: Use, places: Mapping[Part, Place], env: Mapping[str, str]
    ) -> None:
        """Start each helper that mpiexec asks for. It does not say which is the last."""
        world, began = self._worlds[use], time.monotonic()
        assert world.folder
        workers = {place.host.partition(".")[0]: part.worker for part, place in places.items()}
        settings = {name: value for name, value in env.items() if os.environ.get(name) != value}

        async def start(done: Path, host: str, line: str) -> None:
            try:
                await self.ask(workers[host.partition(".")[0]], Host.help, use, line, settings)
            except LetGo:  # it has heard of the task's end before we have
                pass
            except Exception as error:  # mpiexec would wait for ever
                world.tell(LauncherEnd(1, f"the launcher's helper on {host} failed: {error}"))
            finally:
                with suppress(OSError), open(done, "r+b", buffering=0) as agent:
                    agent.write(b"\n")

        while True:
            await asyncio.sleep(min(5.0, 0.005 + (time.monotonic() - began) / 20))
            for path in world.folder.glob(f"{launching.AGENT}-*"):
                done = path.with_name(path.name.replace("-", ".") + ".done")
                self.spawn(start(done, *os.fsdecode(path.read_bytes()).split(maxsplit=1)), use)
                path.unlink()

    async def help(self, use: Use, line: str, settings: Mapping[str, str]) -> None:
        """Run a launcher's helper."""
        world = self._worlds[use]
        # It must outlast the job's SIGTERM, while the ranks save. Unlike bash, dash unblocks that.
        outlasting = f"trap '' TERM; {line}"
        helper = world.run_launcher(["/bin/bash", "-c", outlasting], os.environ | dict(settings))
        end = await asyncio.shield(helper.end)
        if end.status and not world.ranks:
            raise ClusterError(f"status {end.status}: {end.said}")

    async def events(self, use: Use) -> list[Event]:
        return await self._worlds[use].await_events()

    async def await_ready(self, use: Use) -> None:
        world = self._worlds[use]
        assert isinstance(world, Servers)
        await world.await_ready()

    async def call(
        self, use: Use, call: Call, blocks: Mapping[int, Any], keep: bool
    ) -> dict[int, Reply]:
        """Call a function on this worker's ranks. With `keep`, the results stay here."""
        world = self._worlds[use]
        assert isinstance(world, Servers)
        replies = await world.call(world.program.kind, call, await self._fetch(blocks))
        if not keep:
            return replies
        self.blocks[use.reservation] = {rank: reply.value for rank, reply in replies.items()}
        return {rank: reply._replace(value=None) for rank, reply in replies.items()}

    async def block(self, use: Use, rank: int) -> Any:
        if use.reservation not in self.blocks:
            raise ClusterError(f"The block of rank {rank} is gone from its worker.")
        return self.blocks[use.reservation][rank]

    async def is_in_mpi(self, use: Use) -> bool:
        ranks = [rank for rank in self._worlds[use].ranks.values() if not rank.end.done()]
        if any(state.is_in_mpi for state in await asyncio.gather(*(r.state() for r in ranks))):
            return True
        return await asyncio.to_thread(any, (rank.is_connected_to_pmix() for rank in ranks))

    async def leave(self, use: Use, keep_as: Hashable = None, saving: float = 0) -> list[Event]:
        """Returns the last events. With a name, the world stays warm."""
        if use in self._left:
            return []
        self._left.append(use)
        for routine in self._routines.pop(use, ()):
            routine.cancel()
        try:
            if (world := self._worlds.get(use)) is None:
                return []
            if keep_as and isinstance(world, Servers):
                for rank in world.ranks.values():
                    rank.read_rest()
                self._warm.keep(world, (keep_as, world.origin))
            else:
                await self._warm.end(world, saving=saving)
            return world.take_events()
        finally:
            self._worlds.pop(use, None)
            self._held.pop(use, None)
            self._note_change()

    def drop(self, reservation: str) -> None:
        """Give up all that is held for a reservation whose caller is gone."""
        self.blocks.pop(reservation, None)
        self._routines.pop(Use(reservation, OF_BLOCKS), None)
        for use in self._held:
            if use.reservation == reservation:
                self.spawn(self._leave_orphans(use))

    async def _leave_orphans(self, use: Use) -> None:
        """Kill its ranks with those of the lost worker, unless the job's SIGTERM comes first."""
        await asyncio.sleep(wrapper.ORPHAN_SECONDS)
        await self.serve("leave", use)

    def says_out_of_memory(self, launcher: LauncherEnd) -> bool:
        """Return whether the launcher says so. Slurm can enforce memory without the kernel."""
        sign = batch.get(self.site.system).sign_in_log(launcher.said.splitlines())
        return bool(launcher.status and sign and sign[0] is Cause.OUT_OF_MEMORY)
