"""One try to run ranks, as a task's caller leads it through the hosts of those ranks."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from ..base.timeouts import SIGNAL_LAG_SECONDS
from ..base.units import format_clock
from ..errors import ClusterTimeout
from ..net.needs import Limit
from ..net.reservation_messages import Assignment, Part
from . import endings
from .endings import Ending, LauncherEnd, RankEnd
from .function_messages import Reply
from .host import FailedLaunch, Host, LetGo, Unreachable, Use
from .launching import Route
from .output import Output
from .programs import Program
from .servers import Call, RankGone
from .wrapped_ranks import Event, Started, Uses, Wrote

T = TypeVar("T")
START_SECONDS = 600.0
#: After a rank has failed, the others have so long to end by themselves.
_FAILURE_SECONDS = 1.0
#: MPI starts and ends collectively, so a rank that is in it so long after another's end is stuck.
_FINALIZE_SECONDS = 8.0


class Attempt:
    def __init__(self, host: Host, assignment: Assignment, number: int, output: Output) -> None:
        self._host, self._use, self._output = host, Use(assignment.reservation, number), output
        self._shape, self._all_parts = assignment.shape, assignment.parts
        #: Those with ranks. The others only give up cores or devices.
        self._parts = [part for part in assignment.parts if part.seats]
        self._changed = asyncio.Event()
        self._followers: list[asyncio.Task[None]] = []
        self._is_leaving = self._is_deserted = False
        self._fault: BaseException | None = None
        self._started: set[int] = set()
        self._memory: dict[int, int] = {}
        self._used = 0
        self.is_warm = False
        self.route: Route | None = None
        self.ends: list[RankEnd] = []
        self.launcher: LauncherEnd | None = None
        self.peak_memory = 0
        #: The limit of its own for which it is ended.
        self.passed: Limit | None = None
        #: One of its workers was gone at its end, and has taken its ranks with it.
        self.loss: Unreachable | None = None

    def _ask(self, part: Part, method: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]:
        return self._host.ask(part.worker, method, self._use, *args)

    async def _each(
        self, request: Callable[[Part], Awaitable[T]], parts: Sequence[Part] = ()
    ) -> list[T]:
        parts = parts or self._parts
        if len(parts) == 1:
            return [await request(parts[0])]
        return await asyncio.gather(*map(request, parts))

    # Hearing of the ranks

    async def _follow(self, part: Part) -> None:
        try:
            while not self._is_leaving:
                await self._hear(await self._ask(part, Host.events))
        except (Exception, asyncio.CancelledError) as error:  # as its host leaves, for one
            self._fault = error if isinstance(error, Exception) else LetGo()
            self._changed.set()

    async def _hear(self, events: Sequence[Event]) -> None:
        if written := [event for event in events if isinstance(event, Wrote)]:
            await self._output.add(written)
        for event in events:
            if isinstance(event, Started):
                self._started.add(event.rank)
            elif isinstance(event, Uses):
                self._note_memory(event)
            elif isinstance(event, RankEnd):
                self._note_memory(Uses(event.rank, 0))
                self.ends.append(event)
            elif isinstance(event, LauncherEnd) and self.launcher is None:
                self.launcher = event
        self._changed.set()

    def _note_memory(self, event: Uses) -> None:
        self._used += event.memory - self._memory.get(event.rank, 0)
        self._memory[event.rank] = event.memory
        self.peak_memory = max(self.peak_memory, self._used)
        if self._is_leaving or self.passed:
            return
        if self._shape.memory and self._used > self._shape.memory[0]:
            self.passed = "memory"

    async def _until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait for the condition. Return False if it has not come true in that time."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        timer = loop.call_at(deadline, self._changed.set) if seconds < math.inf else None
        try:
            while not condition():
                if self._fault:
                    raise self._fault
                if loop.time() >= deadline - 0.001:
                    return False
                self._changed.clear()
                await self._changed.wait()
            return True
        finally:
            if timer:
                timer.cancel()

    async def _unless_stopped(self, routine: Awaitable[T], seconds: float) -> T | None:
        """Return the routine's result, or None if a rank has ended or a limit was passed first."""
        task = asyncio.ensure_future(routine)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            await self._until(
                lambda: task.done() or self.passed or self.ends or self.launcher, seconds
            )
            return task.result() if task.done() else None
        except RankGone:
            await self._until(lambda: self.ends, _FINALIZE_SECONDS)
            return None
        finally:
            task.cancel()

    @property
    def has_started(self) -> bool:
        return self.is_warm or bool(self._started)

    @property
    def _has_failure(self) -> bool:
        return bool(self.launcher or not all(end.is_good for end in self.ends))

    @property
    def _have_all_ended(self) -> bool:
        return len(self.ends) == self._shape.ranks

    def _is_decided(self) -> bool:
        return bool(self.passed or self._has_failure or self._have_all_ended)

    # Its steps

    async def start(self, program: Program, name: Hashable, failed: Sequence[FailedLaunch]) -> None:
        """Start the ranks, or use a warm world of that name."""
        hold = self._shape, program.kind, name
        held = await self._each(lambda p: self._ask(p, Host.hold, p, *hold), self._all_parts)
        self.is_warm = all(held)
        if not self.is_warm:
            places = await self._each(lambda part: self._ask(part, Host.open, program))
            if places[0]:
                by_part = dict(zip(self._parts, places, strict=True))
                self.route = await self._ask(self._parts[0], Host.launch, by_part, failed)
        self._followers = [asyncio.ensure_future(self._follow(part)) for part in self._parts]

    def _late(self) -> ClusterTimeout:
        return ClusterTimeout(f"The ranks had not started after {format_clock(START_SECONDS)}.")

    async def await_program(self) -> None:
        def are_all_there() -> object:
            return len(self._started) == self._shape.ranks or self._is_decided()

        if not await self._until(are_all_there, START_SECONDS):
            raise self._late()
        clock = asyncio.get_running_loop().time
        deadline = clock() + (self._shape.timeout[0] if self._shape.timeout else math.inf)
        await self._until(lambda: self._is_decided() or self.ends, deadline - clock())
        while not await self._until(self._is_decided, min(_FINALIZE_SECONDS, deadline - clock())):
            if clock() >= deadline - 0.001:
                self.passed = "timeout"
            elif not all(end.has_joined for end in self.ends):
                self._is_deserted = any(await self._each(lambda p: self._ask(p, Host.is_in_mpi)))
            if self._is_deserted:
                return
        await self._await_others()

    async def _await_others(self) -> None:
        if not self.passed and self.has_started:
            await self._until(lambda: self._have_all_ended, _FAILURE_SECONDS)

    async def call(self, call: Call, blocks: Sequence[Any], keep: bool) -> dict[int, Reply] | None:
        """Return the replies by rank, up to the first error. None if it ended in another way."""
        if not self.is_warm:
            ready = self._each(lambda part: self._ask(part, Host.await_ready))
            if await self._unless_stopped(ready, START_SECONDS) is None:
                if not (self.passed or self.ends or self.launcher):
                    raise self._late()
                return None
        seconds = self._shape.timeout[0] if self._shape.timeout else math.inf
        replies = await self._unless_stopped(self._replies(call, blocks, keep), seconds)
        if replies is None and not (self.passed or self.ends or self.launcher):
            self.passed = "timeout"
        return replies

    async def _replies(self, call: Call, blocks: Sequence[Any], keep: bool) -> dict[int, Reply]:
        def request(part: Part) -> Awaitable[dict[int, Reply]]:
            own = {seat.rank: blocks[seat.rank] for seat in part.seats if blocks}
            return self._ask(part, Host.call, call, own, keep)

        if len(self._parts) == 1:
            return await request(self._parts[0])
        replies: dict[int, Reply] = {}
        pending = [asyncio.ensure_future(request(part)) for part in self._parts]
        try:
            for coming in asyncio.as_completed(pending):
                replies |= await coming
                if any(reply.error for reply in replies.values()):
                    break
        finally:
            for task in pending:
                task.cancel()
        return replies

    async def leave(self, keep_as: Hashable = None, saving: float = 0) -> None:
        """End the ranks or keep them warm. It finishes that even when it is cancelled."""
        leaving = asyncio.ensure_future(self._leave(keep_as, saving))
        try:
            await asyncio.shield(leaving)
        except asyncio.CancelledError:
            await leaving
            raise

    async def _leave(self, keep_as: Hashable, saving: float) -> None:
        if saving and len(self._parts) > 1 and self.has_started and not self._is_decided():
            await asyncio.sleep(SIGNAL_LAG_SECONDS)  # the job's SIGTERM ends this worker too
        self._is_leaving = True

        async def last_events(part: Part) -> Iterable[Event]:
            try:
                return await self._ask(part, Host.leave, keep_as, saving)
            except Unreachable as error:
                self.loss = error
                return ()

        by_part = await self._each(last_events, self._all_parts)
        for follower in self._followers:  # whose events are the earlier ones
            await follower
        await self._hear([event for events in by_part for event in events])

    # Its end

    def ending(self) -> Ending:
        return endings.judge(self.ends, self._shape.ranks, self.launcher, self._is_deserted)

    def worker_without_memory(self) -> str | None:
        killed = {end.rank for end in self.ends if end.stopped_by == "memory"}
        if self.launcher and self._host.says_out_of_memory(self.launcher):
            killed.add(0)
        parts = (part for part in self._parts if any(s.rank in killed for s in part.seats))
        return next((part.worker for part in parts), None)
