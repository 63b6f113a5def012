"""One MPI call from start to end, as its caller leads it through the hosts of its ranks."""

import asyncio
import math
import os
import pickle
import shlex
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from ..base.units import format_clock
from ..checkpoints import tracing
from ..errors import ClusterError, ClusterTimeout
from ..net.needs import Shape
from ..net.reservation_messages import Grant, Part
from .host import Host, OutOfMemory
from .launcher_process import Ending
from .worlds import Call, Program, RankGone, RankRaised

T = TypeVar("T")
START_SECONDS = 600.0
#: For a launcher to say why a rank has gone.
_EXPLAIN_SECONDS = 10.0
#: Ranks that are killed from outside may be the first of a whole job. Its task is then retried.
_JOB_END_SECONDS = 3.0


class Unreachable(Exception):
    """Another worker is."""


class ProgramFailed(subprocess.CalledProcessError):
    #: The cause and the last lines. Like the output, not in `args`, which Dask would log.
    words = ""

    def __str__(self) -> str:
        return f"`{shlex.join(self.cmd)}` failed: {self.words}"


async def first_of(*routines: Awaitable[T]) -> T:
    """The others are cancelled, and have cleared up when this returns."""
    tasks = [asyncio.ensure_future(routine) for routine in routines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _after(seconds: float, error: Exception) -> NoReturn:
    await (asyncio.sleep(seconds) if seconds < math.inf else asyncio.Future())
    raise error


class _Attempt:
    def __init__(self, host: Host, grant: Grant, name: Hashable = None) -> None:
        """With a name, its world stays warm for the next of that name."""
        self._host, self._grant, self._name = host, grant, name
        self._was_killed = False

    async def __aenter__(self) -> "_Attempt":
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        parts, keep_as = self._grant.parts, None if error else self._name
        leaving = asyncio.gather(
            *(self._ask(part, Host.leave, keep_as, self._was_killed) for part in parts),
            return_exceptions=True,  # a lost worker has nothing to leave
        )
        for part, is_out_of_memory in zip(parts, await asyncio.shield(leaving), strict=True):
            if is_out_of_memory is True and not isinstance(error, asyncio.CancelledError):
                raise OutOfMemory(part.worker)

    def _ask(self, part: Part, method: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]:
        return self._host.ask(part.worker, method, self._grant.claim, *args)

    async def _each(self, request: Callable[[Part], Awaitable[T]]) -> list[T]:
        return await asyncio.gather(*map(request, self._grant.parts))

    async def start(self, program: Program) -> bool:
        """Whether it had to be launched."""
        parts, shape = self._grant.parts, self._grant.shape
        gpus: dict[str, list[int]] = {part.node: [] for part in parts}
        for part in parts:
            gpus[part.node] += part.gpus
        if all(await self._each(lambda p: self._ask(p, Host.hold, p, gpus[p.node], self._name))):
            return False
        places = await self._each(lambda part: self._ask(part, Host.open, part, shape, program))
        await self._ask(parts[0], Host.launch, dict(zip(parts, places, strict=True)))
        return True

    async def ending(self, patience: float | None = None) -> Ending:
        return await self._ask(self._grant.parts[0], Host.ending, patience)

    async def settled(self, ending: Ending) -> Ending:
        if ending.status:
            ending = ending.knowing(await self._each(lambda part: self._ask(part, Host.ranks)))
        self._was_killed = ending.status == -signal.SIGKILL
        if ending.status in (-signal.SIGKILL, -signal.SIGTERM):
            await asyncio.sleep(_JOB_END_SECONDS)
        return ending

    async def connect(self) -> None:
        async def gone() -> NoReturn:
            await self.ending()
            raise RankGone

        late = ClusterTimeout(f"The ranks had not started after {format_clock(START_SECONDS)}.")
        connected = self._each(lambda part: self._ask(part, Host.connect))
        await first_of(connected, gone(), _after(START_SECONDS, late))

    async def call(self, call: Call, blocks: Sequence[Any], keep: bool) -> Mapping[int, Any]:
        def request(part: Part) -> Awaitable[dict[int, Any]]:
            own = {rank: blocks[rank] for rank in part.ranks if blocks}
            return self._ask(part, Host.call, call, own, keep)

        return {rank: value for part in await self._each(request) for rank, value in part.items()}


def _perform(shape: Shape, work: Callable[[Host, Grant], Awaitable[T]]) -> T:
    host = Host.current()
    if asyncio._get_running_loop() is host.loop:
        raise ClusterError("An MPI call cannot run on a worker's event loop. Use client.submit.")
    routine = host.with_cores(shape, host.calling_task(), lambda grant: work(host, grant))
    with tracing.traced(None):  # the routine inherits this, and its files are only ours
        outcome = asyncio.run_coroutine_threadsafe(routine, host.loop)
    try:
        return outcome.result()
    finally:
        outcome.cancel()  # after Ctrl-C


def run(shape: Shape, program: Program, timeout: float, check: bool) -> Ending:
    async def work(host: Host, grant: Grant) -> Ending:
        async with _Attempt(host, grant) as attempt:
            await attempt.start(program)
            try:
                ending = await first_of(attempt.ending(), _after(timeout, ClusterTimeout()))
            except ClusterTimeout:
                ending = await attempt.ending(patience=0)
                out, err = ending.stdout, ending.stderr
                raise subprocess.TimeoutExpired(
                    program.argv, timeout, output=out, stderr=err
                ) from None
            ending = await attempt.settled(ending)
        if check and ending.status:  # here, so that the cores are free before the task has failed
            error = ProgramFailed(
                ending.status, program.argv, output=ending.stdout, stderr=ending.stderr
            )
            error.words = ending.words + ending.last_lines()
            raise error
        return ending

    return _perform(shape, work)


def call(
    shape: Shape,
    name: str,
    call: Call,
    timeout: float,
    blocks: Sequence[Any] = (),
    keep: bool = False,
) -> list[Any] | str:
    """The results by rank. With `keep` they stay with their hosts, under the name returned."""
    argv = [sys.executable, "-m", f"{__package__}.rank", str(shape.ranks)]
    late = ClusterTimeout(f"{name} timed out after {timeout:g} s, and its ranks were ended.")

    async def work(host: Host, grant: Grant) -> list[Any] | str:
        async with _Attempt(host, grant, (shape.threads, grant.parts, grant.twin)) as attempt:
            try:
                if await attempt.start(Program(argv, os.getcwd(), {}, is_server=True)):
                    await attempt.connect()
                values = await first_of(attempt.call(call, blocks, keep), _after(timeout, late))
            except RankGone:
                ending = await attempt.settled(await attempt.ending(_EXPLAIN_SECONDS))
                words = ending.words if ending.status else "a rank exited before it had returned"
                raise ClusterError(f"{name} failed: {words}{ending.last_lines()}") from None
        return grant.claim if keep else [values[rank] for rank in range(shape.ranks)]

    try:
        return _perform(shape, work)
    except RankRaised as raised:
        rank, error = raised.args[0], pickle.loads(raised.args[1])
    notes = [*getattr(error, "__notes__", ()), f"Raised on rank {rank} of {shape.ranks}."]
    vars(error).update(rank=rank, __notes__=notes)
    raise error
