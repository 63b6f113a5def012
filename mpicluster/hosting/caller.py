"""The side of a process from which tasks call for processes of their own.

Outside a cluster, the user's own process has one, which counts nothing.
"""

import asyncio
import os
import tempfile
import threading
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ..errors import ClusterError, Interrupted, InvalidRequest
from ..net.needs import Limit, Shape
from ..net.reservation_messages import Assignment, Part, Seat
from .host import OF_BLOCKS, Host, Unreachable, Use
from .output import OUTPUT_LIMIT, OutputFile
from .site import OWN_CORES, Site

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
                Caller(loop, Host(Site()))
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

    async def _with_room(self, shape: Shape, kind: str, key: Any, work: Work[T]) -> T:
        own = os.environ.get(OWN_CORES, "")
        if own.isdigit() and shape.cores > int(own):
            raise InvalidRequest(
                f"{kind} needs {shape}, but is called in a task's own process, which has {own}. "
                "Ask for more cores there, or call it from an ordinary task."
            )
        # Calls at the same time get other places, so that each finds its own warm world.
        copy = next(number for number in count() if number not in self._copies)
        self._copies.add(copy)
        part = Part("", cores=(copy,), seats=tuple(map(Seat, range(shape.ranks))))
        try:
            return await work(Assignment(os.urandom(8).hex(), shape, (part,)))
        except OutOfMemory:
            raise ClusterError(f"{kind} was killed, as this machine ran out of memory.") from None
        finally:
            self._copies.remove(copy)
