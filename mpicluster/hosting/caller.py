"""The side of a process from which tasks call for processes of their own.

Outside a cluster, the user's own process has one, which counts nothing.
"""

import asyncio
import math
import os
import tempfile
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from msgspec.structs import replace

from ..base import units
from ..errors import ClusterError, Interrupted, InvalidRequest
from ..net.needs import GPU_PARTS, Limit, Shape
from ..net.reservation_messages import Assignment, Part, Seat
from . import gpus
from .host import OF_BLOCKS, Host, Unreachable, Use
from .output import OUTPUT_LIMIT, OutputFile
from .site import OWN_CORES, OWN_GPUS, Site

T = TypeVar("T")
Work = Callable[[Assignment], Awaitable[T]]


class LimitPassed(Exception):
    def __init__(self, shape: Shape, limit: Limit, words: str, error: Exception) -> None:
        """`error` is raised if there is no larger value."""
        self.limit, self.words, self.error = limit, words, error
        self.next_shape = shape.climbed(limit) if len(getattr(shape, limit)) > 1 else None


class OutOfMemory(Exception):
    """A node has run out of memory. The argument is one of its workers."""


class Unlaunched(ClusterError):
    """No launcher could start a rank."""


def _own_site() -> Site:
    """In a task's own process, calls share out that task's GPUs."""
    own = int(os.environ.get(OWN_GPUS, 0))
    if not own:
        return Site()
    offer = replace(Site().offer, gpus=own)
    return Site(offer=offer, gpu_variables=partial(gpus.variables, own, dict(os.environ)))


class Caller:
    _of_process: ClassVar[dict[int, "Caller"]] = {}
    _making = threading.Lock()

    def __init__(self, loop: asyncio.AbstractEventLoop, host: Host) -> None:
        self.loop, self.host = loop, host
        self._copies: set[int] = set()
        Caller._of_process[os.getpid()] = self

    @staticmethod
    def current() -> "Caller":
        with Caller._making:
            if os.getpid() not in Caller._of_process:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="mpicluster", daemon=True).start()
                Caller(loop, Host(_own_site()))
        return Caller._of_process[os.getpid()]

    async def perform(self, shape: Shape, kind: str, key: Any, work: Work[T]) -> T:
        while True:
            try:
                return await self._with_room(shape, kind, key, work)
            except LimitPassed as passed:
                error, next_shape = passed.error, passed.next_shape
            if next_shape is None:
                raise error
            shape = next_shape

    def take_block(self, reservation: str, worker: str, rank: int) -> Any:
        """Fetch a result of `map_blocks` from the worker that looked after that rank."""
        asking = self.host.ask(worker, Host.block, Use(reservation, OF_BLOCKS), rank)
        try:
            return asyncio.run_coroutine_threadsafe(asking, self.loop).result()
        except Unreachable:  # the head has all blocks computed again
            raise Interrupted from None

    # What a worker does otherwise

    def calling_task(self) -> Any:
        """Return the key of the task that runs on this thread, if there is one."""

    def log_of(self, key: Any) -> OutputFile:
        """Return the file for a call's output. Here it is only made if that is too long."""
        name = f"mpicluster-{os.urandom(8).hex()}.log"
        return OutputFile(Path(tempfile.gettempdir(), name), least=OUTPUT_LIMIT)

    def note(self, key: Any, **facts: Any) -> None:
        """Add these facts to the task's record."""

    def learn(self, key: Any, kind: str, shape: Shape, peak_memory: int, seconds: float) -> None:
        """Report what a call has used, which decides the rungs that later calls start on."""

    def _seats(self, shape: Shape, kind: str) -> tuple[Seat, ...]:
        site = self.host.site
        if not (shape.gpus and site.counts_gpus):
            return tuple(map(Seat, range(shape.ranks)))
        if shape.ranks_on(shape.cores, [GPU_PARTS] * site.offer.gpus, math.inf) < shape.ranks:
            raise InvalidRequest(
                f"{kind} needs {shape}, but is called in a task's own process, which has "
                f"{units.count(site.offer.gpus, 'GPU')}. Ask for more there."
            )
        each, sharing = math.ceil(shape.gpus), max(1, int(1 / shape.gpus))
        firsts = (rank // sharing * each for rank in range(shape.ranks))
        return tuple(
            Seat(rank, gpus=tuple(range(first, first + each))) for rank, first in enumerate(firsts)
        )

    async def _with_room(self, shape: Shape, kind: str, key: Any, work: Work[T]) -> T:
        own = os.environ.get(OWN_CORES, "")
        if own.isdigit() and shape.cores > int(own):
            raise InvalidRequest(
                f"{kind} needs {shape}, but is called in a task's own process, which has {own}. "
                "Ask for more cores there, or call it from an ordinary task."
            )
        seats = self._seats(shape, kind)
        # Calls at the same time get other places, so that each finds its own warm world.
        copy = next(number for number in count() if number not in self._copies)
        self._copies.add(copy)
        part = Part("", cores=(copy,), seats=seats)
        try:
            return await work(Assignment(os.urandom(8).hex(), shape, (part,)))
        except OutOfMemory:
            raise ClusterError(f"{kind} was killed, as this machine ran out of memory.") from None
        finally:
            self._copies.remove(copy)
