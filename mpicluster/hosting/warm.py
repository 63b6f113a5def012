"""The processes that one worker keeps for later tasks."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from ..base.timeouts import FINALIZE_SECONDS
from ..net.needs import Shape
from ..net.reservation_messages import Part
from .servers import Servers
from .worlds import World
from .wrapped_ranks import Wrapper

#: A process ends after having no task for so long.
IDLE_SECONDS = 30.0
#: With these, OpenMP stays with the CPUs that its process had at first.
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def name_of_world(shape: Shape, parts: tuple[Part, ...], is_plain: bool) -> Hashable:
    """Worlds of one name can stand in for each other. One process can move to other cores."""
    can_move = shape.ranks == 1 and os.environ.keys().isdisjoint(_BINDING)
    place = (parts[0].worker, parts[0].gpus) if can_move else parts
    return is_plain, shape.threads, bool(shape.memory), place


def _is_in_the_way(world: World, part: Part) -> bool:
    idle = world.part
    if idle.network_slot is not None and idle.network_slot == part.network_slot:
        return True
    if not set(idle.gpus).isdisjoint(part.gpus):
        return True
    return world.shape.ranks > 1 and not set(idle.cores).isdisjoint(part.cores)


class Warm:
    def __init__(
        self, most: int, spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Future[None]"]
    ) -> None:
        self._most, self._spawn = most, spawn
        #: The oldest first.
        self.worlds: dict[Servers, tuple[Hashable, asyncio.TimerHandle]] = {}
        self.wrappers: dict[Wrapper, asyncio.TimerHandle] = {}

    def keep(self, world: Servers, name: Hashable) -> None:
        timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, world)
        world.is_idle, self.worlds[world] = True, (name, timer)
        if len(self.worlds) > self._most:
            self._retire(next(iter(self.worlds)))

    def _remove(self, world: Servers) -> None:
        self.worlds.pop(world)[1].cancel()
        world.on_change()

    def _retire(self, world: Servers) -> None:
        self._remove(world)
        self._spawn(self.end(world, patience=FINALIZE_SECONDS))

    def take(self, name: Hashable, kind: str, memory: float) -> Servers | None:
        """Take a warm world of that name: if it can be, one that last ran the same function."""
        named = [world for world in reversed(self.worlds) if self.worlds[world][0] == name]
        for world in sorted(named, key=lambda world: world.program.kind != kind):
            if world.is_alive() and world.is_fit_for(kind, memory):
                self._remove(world)
                world.is_idle = False
                return world
            self._retire(world)
        return None

    async def make_way_for(self, part: Part) -> None:
        in_the_way = [world for world in self.worlds if _is_in_the_way(world, part)]
        for world in in_the_way:
            self._remove(world)
        if in_the_way:
            await asyncio.wait([self._spawn(self.end(world)) for world in in_the_way])

    def wrapper(self) -> Wrapper:
        while self.wrappers:
            spare, timer = self.wrappers.popitem()
            timer.cancel()
            if not spare.is_closed:
                return spare
        return Wrapper.start()

    def _close(self, spare: Wrapper) -> None:
        del self.wrappers[spare]
        spare.close()

    async def end(self, world: World, *, patience: float = 0, saving: float = 0) -> None:
        """End a world, and keep each of its wrappers that can serve another."""
        await world.end(patience=patience, saving=saving)
        for rank in world.ranks.values():
            if rank.end.result().is_last or len(self.wrappers) >= self._most:
                rank.wrapper.close()
            elif not rank.wrapper.is_closed:
                later = asyncio.get_running_loop().call_later
                self.wrappers[rank.wrapper] = later(IDLE_SECONDS, self._close, rank.wrapper)
