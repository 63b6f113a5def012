"""One call of a program or a function in processes of its own, from start to end."""

import asyncio
import pickle
import subprocess
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..base.timeouts import STOP_SECONDS
from ..base.units import format_memory
from ..checkpoints import tracing
from ..errors import AttemptsExhausted, ClusterError, ClusterTimeout, Interrupted
from ..net.needs import Shape
from ..net.reservation_messages import Assignment
from . import output, warm
from .attempts import Attempt
from .caller import Caller, LimitPassed, OutOfMemory, Unlaunched
from .endings import Ending
from .function_messages import Reply
from .host import FailedLaunch
from .output import Output
from .programs import Program
from .servers import Call
from .wrapped_ranks import STDERR, STDOUT

T = TypeVar("T")
#: Before each further try, after a launcher has started no rank.
LAUNCH_PAUSES = (1.0, 0.0, 2.0, 10.0, 30.0)
#: Ranks that are killed from outside may be the first of a whole job. Its task is then retried.
_JOB_END_SECONDS = 3.0


class ProgramFailed(subprocess.CalledProcessError):
    #: The cause and the last lines. Like the output, not in `args`, which Dask would log.
    words = ""

    def __str__(self) -> str:
        return self.words


class KeptBlocks(NamedTuple):
    """Where the results of `map_blocks` lie."""

    reservation: str
    #: By rank.
    workers: Sequence[str]


class _Run:
    """The tries to run a call on one reservation."""

    def __init__(
        self, key: Any, assignment: Assignment, program: Program, paths: Mapping[int, str]
    ) -> None:
        self._caller, self._key, self._assignment = Caller.current(), key, assignment
        self._shape, self._program = assignment.shape, program
        log = self._caller.log_of(key)
        self.output = Output(self._shape.ranks, log, paths, is_shown=program.is_server)
        self.attempt: Attempt
        self._tries, self._began = 0, 0.0
        self._failed: list[FailedLaunch] = []

    async def perform(
        self, work: Callable[[Attempt], Awaitable[bool]], name: Hashable = None
    ) -> None:
        """Try until ranks start. `work` says whether the world may stay warm, by that name."""
        caller, parts = self._caller, self._assignment.parts
        caller.note(self._key, first_worker=parts[0].worker, shape=self._shape)
        await self.output.open()
        try:
            for pause in LAUNCH_PAUSES:
                if await self._try(work, name):
                    return
                await asyncio.sleep(pause)
            if not await self._try(work, name):
                said = output.last_lines(*dict.fromkeys(each.said for each in self._failed))
                raise Unlaunched(f"No rank of {self._program.name} could be started:{said}")
        finally:
            await self.output.close()

    async def _try(self, work: Callable[[Attempt], Awaitable[bool]], name: Hashable) -> bool:
        self._tries += 1
        self.attempt = attempt = Attempt(
            self._caller.host, self._assignment, self._tries, self.output
        )
        may_stay = False
        try:
            await attempt.start(self._program, name, self._failed)
            self._began = self._caller.loop.time()
            may_stay = await work(attempt)
        finally:
            may_save = not (self._program.is_server or attempt.passed == "memory")
            await attempt.leave(name if may_stay else None, STOP_SECONDS if may_save else 0)
        if attempt.route and attempt.launcher and not attempt.has_started:
            self._failed.append(FailedLaunch(attempt.route, attempt.launcher.said))
        return attempt.has_started

    def measure(self, used: Sequence[Any]) -> None:
        """Record the use in the ranks' replies or ends. Their peaks may be at other times."""
        attempt, peaks = self.attempt, [each.peak_memory for each in used]
        attempt.peak_memory = max(attempt.peak_memory, *peaks, 0)
        if self._caller.loop.time() - self._began < 5 and not attempt.passed:  # hardly looked at
            attempt.peak_memory = max(attempt.peak_memory, sum(peaks))
        cpu_seconds = sum(each.cpu_seconds for each in used) if used else None
        self._caller.note(
            self._key, cpu_seconds=cpu_seconds, peak_memory=attempt.peak_memory or None
        )

    def learn(self, shape: Shape) -> None:
        """Report what was used, if the `shape` that the call has asked for has a ladder."""
        if len(shape.memory) > 1 or len(shape.timeout) > 1:
            seconds = self._caller.loop.time() - self._began
            self._caller.learn(
                self._key,
                self._program.kind,
                shape,
                peak_memory=self.attempt.peak_memory,
                seconds=seconds,
            )

    def raise_if_limited(self, timed_out: Callable[[float], Exception]) -> None:
        attempt, shape = self.attempt, self._shape
        worker = attempt.worker_without_memory()
        is_over = bool(shape.memory) and attempt.peak_memory > shape.memory[0]
        if attempt.passed == "memory" or (worker is not None and is_over):
            peak, asked = format_memory(attempt.peak_memory), format_memory(shape.memory[0])
            words = f"ran out of memory: it had reached {peak}, and had asked for {asked}"
            error = AttemptsExhausted(
                f"{self._program.name} {words}. Add a larger value to memory."
            )
            raise LimitPassed(shape, "memory", f"it {words}", error)
        if attempt.passed == "timeout":
            words = f"it timed out after {shape.timeout[0]:g} s"
            raise LimitPassed(shape, "timeout", words, timed_out(shape.timeout[0]))
        if worker is not None:
            raise OutOfMemory(worker)

    async def ending(self) -> Ending:
        ending = self.attempt.ending()
        if ending.status and self.attempt.loss:  # whatever the others did then, it is no verdict
            raise self.attempt.loss
        if ending.is_from_outside:
            await asyncio.sleep(_JOB_END_SECONDS)
        return ending

    def explain(self, ending: Ending) -> str:
        lines = output.last_lines(*self.output.texts()) or output.last_lines(ending.launcher_said)
        return f"{self._program.name} failed: {ending.words}{lines}"


def _perform(shape: Shape, kind: str, work: Callable[[Any, Assignment], Awaitable[T]]) -> T:
    caller, trace = Caller.current(), tracing.current()
    if asyncio._get_running_loop() is caller.loop:
        raise ClusterError(f"{kind} cannot run on a worker's event loop. Use client.submit.")
    key = caller.calling_task()
    routine = caller.perform(shape, kind, key, lambda assignment: work(key, assignment))
    with tracing.traced(None):  # the routine inherits this, and its files are only ours
        outcome = asyncio.run_coroutine_threadsafe(routine, caller.loop)
    try:
        return outcome.result()
    except (ClusterError, subprocess.SubprocessError) as error:
        raise error.with_traceback(None) from None  # our own frames would only hide the cause
    except Interrupted:
        if trace:
            trace.is_interrupted = True
        raise
    finally:
        outcome.cancel()  # after Ctrl-C


def run(
    shape: Shape, program: Program, paths: Mapping[int, str], check: bool
) -> "subprocess.CompletedProcess[str]":
    async def await_end(attempt: Attempt) -> bool:
        await attempt.await_program()
        return False

    async def work(key: Any, assignment: Assignment) -> "subprocess.CompletedProcess[str]":
        own = _Run(key, assignment, program, paths)
        await own.perform(await_end)
        own.measure(own.attempt.ends)
        stdout, stderr = own.output.texts()
        own.raise_if_limited(
            lambda seconds: subprocess.TimeoutExpired(program.argv, seconds, stdout, stderr)
        )
        ending = await own.ending()
        if check and ending.status:  # here, so that the cores are free before the task has failed
            error = ProgramFailed(ending.status, program.argv, stdout, stderr)
            error.words = own.explain(ending)
            raise error
        own.output.raise_if_lost()
        own.learn(shape)
        kept: list[Any] = [None if STDOUT in paths else stdout, None if STDERR in paths else stderr]
        return subprocess.CompletedProcess(list(program.argv), ending.status, *kept)

    return _perform(shape, program.kind, work)


class _RankRaised(Exception):
    """Holds the rank, and its pickled exception, which is not loaded on the event loop."""


def call(
    shape: Shape, program: Program, call: Call, blocks: Sequence[Any] = (), keep: bool = False
) -> list[Any] | KeptBlocks:
    """Call a function on each rank, and return the results; with `keep`, where they lie."""

    def timed_out(seconds: float) -> Exception:
        return ClusterTimeout(f"{program.name} timed out after {seconds:g} s, and was ended.")

    async def work(key: Any, assignment: Assignment) -> list[Any] | KeptBlocks:
        replies: dict[int, Reply] = {}

        async def exchange(attempt: Attempt) -> bool:
            replies.clear()
            replies.update(await attempt.call(call, blocks, keep) or {})
            has_failed = not replies or any(reply.error for reply in replies.values())
            return not has_failed or (bool(replies) and program.is_plain)

        own = _Run(key, assignment, program, {})
        name = warm.name_of_world(assignment.shape, assignment.parts, program.is_plain)
        await own.perform(exchange, name)
        while any(reply.is_stale for reply in replies.values()):
            await own.perform(exchange, name)
        own.measure(list(replies.values()))
        if not replies:
            own.raise_if_limited(timed_out)
            ending = await own.ending()
            if not ending.status:
                ending = ending._replace(words="its process exited before it had returned")
            raise ClusterError(own.explain(ending))
        for rank, reply in replies.items():
            if reply.error:
                raise _RankRaised(rank, reply.error)
        own.learn(shape)
        if keep:
            by_rank = {seat.rank: part.worker for part in assignment.parts for seat in part.seats}
            return KeptBlocks(assignment.reservation, [by_rank[k] for k in range(shape.ranks)])
        return [replies[rank].value for rank in range(shape.ranks)]

    try:
        return _perform(shape, program.kind, work)
    except _RankRaised as raised:
        rank, error = raised.args[0], pickle.loads(raised.args[1])
    if not program.is_plain:
        notes = [*getattr(error, "__notes__", ()), f"Raised on rank {rank} of {shape.ranks}."]
        vars(error).update(rank=rank, __notes__=notes)
    raise error
