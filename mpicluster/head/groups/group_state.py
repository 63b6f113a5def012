"""What the head knows of one group: its ranks, its workers, and what befell them."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from dask.typing import Key
from distributed.comm import Comm, CommClosedError
from distributed.scheduler import WorkerState

from ...base import records
from ...base.states import Cause, JobState, JobStatus
from ...jobs.looking import JobView
from ...net.messages import FromRank, NodeUsage, ToRank, WorkerDied, WorkerOutOfMemory
from ...store.formats import GroupReport
from ...store.record import Launch
from .placement import Node
from .policy import last_moment
from .policy_records import Phase
from .reasons import Reason

#: A worker's death is judged after this, since a job that is killed loses its ranks just after.
CRASH_SETTLES, MEMORY_SETTLES = 1.0, 0.2
#: A lost worker about which its rank says nothing has crashed.
UNEXPLAINED = 60.0
SAMPLE_SECONDS = 2.0
#: By so much a worker's count of the time left may differ from ours.
CLOCK_SLACK = 5.0


@dataclass
class Rank:
    comm: Comm
    host: str
    cpus: int
    memory: int
    workers: int
    cpu_seconds: float = 0.0
    peak_memory: int = 0


class Loss(NamedTuple):
    worker: str
    at: float
    limit: int
    #: The tasks that were probably running on it.
    tasks: list[Key]
    #: Those against which Dask has counted it.
    charged: list[Key]
    #: The seconds for which its tasks had been running.
    running: dict[Key, float]


def rank_of(worker: WorkerState) -> int:
    """Return the place of the worker's node in its job."""
    return int(str(worker.name).rsplit("-", 2)[1])


@dataclass(eq=False)
class GroupState:
    launch: Launch
    #: Moves on from the launch's rung when a retry needs no new job.
    rung: int
    view: JobView | None = None
    ranks: dict[int, Rank] = field(default_factory=dict)
    workers: dict[str, WorkerState] = field(default_factory=dict)
    #: What they have for the tasks' own processes, by their place in the job.
    nodes: dict[int, Node] = field(default_factory=dict)
    #: When its job started, when it will reach its time limit, and when a rank last spoke.
    started_at: float = math.inf
    deadline: float = math.inf
    heard_at: float = -math.inf
    #: The batch system does not take its job yet.
    is_deferred: bool = False
    up_at: float = math.inf
    #: The seconds of the longest task that a successor could finish.
    successors_longest: float = 0
    #: Its programs have been told to end.
    is_cut: bool = False
    #: When it lost a rank, and when we let it go.
    silent_since: float | None = None
    released_at: float | None = None
    ended_at: float | None = None
    active_at: float = field(default_factory=lambda: time.monotonic())
    #: Tasks given to it, against its `tasks_max`.
    assigned: int = 0
    is_spent: bool = False
    is_draining: bool = False
    #: It works on past its `tasks_max`, until its successor runs.
    stands_in: bool = False
    #: If it was bought for tasks that ask for much: when one last needed it.
    needed_for_size_at: float | None = None
    #: It has started ranks through a launcher; and a notice has said that one fails.
    has_launched: bool = False
    has_told_of_launcher: bool = False
    losses: list[Loss] = field(default_factory=list)
    killed_for_memory: set[str] = field(default_factory=set)
    exit_statuses: dict[str, int] = field(default_factory=dict)
    #: Why it was replaced while its job was still well.
    cause: Cause | None = None
    #: Why it is kept, since when, and in words; and what a notice has said so for.
    reason: Reason | None = None
    reason_since: float = 0
    kept_for: str = ""
    told_of: object = None
    peak_spill: int = 0
    gil_seconds: float = 0
    _sampled_at: float = 0

    @property
    def number(self) -> int:
        return self.launch.number

    @property
    def is_up(self) -> bool:
        return self.up_at < math.inf

    @property
    def tasks_max(self) -> int | None:
        is_exempt = self.launch.holds_head or self.stands_in
        return None if is_exempt else self.launch.group.rung(self.rung).tasks_max

    @property
    def has_ended(self) -> bool:
        return self.view is not None and self.view.state is JobState.ENDED

    @property
    def phase(self) -> Phase:
        if self.has_ended:
            return Phase.ENDED
        if self.silent_since or (self.view and self.view.state is JobState.ENDING):
            return Phase.SILENT
        if self.is_up:
            return Phase.RUNNING
        has_started = self.ranks or (self.view and self.view.state is JobState.RUNNING)
        return Phase.STARTING if has_started else Phase.QUEUED

    @property
    def is_over_quota(self) -> bool:
        return bool(self.view and self.view.seen and self.view.seen.is_over_quota)

    @property
    def is_fenced(self) -> bool:
        """Whether it gets no tasks. Until all have joined, one would get all of `tasks_max`."""
        return self.is_spent or self.is_draining or (not self.is_up and bool(self.tasks_max))

    @property
    def workers_wanted(self) -> int:
        return sum(rank.workers for rank in self.ranks.values())

    @property
    def is_complete(self) -> bool:
        return len(self.ranks) == self.launch.nodes and len(self.workers) >= self.workers_wanted

    @property
    def is_suspended(self) -> bool:
        return bool(self.view and self.view.seen and self.view.seen.is_suspended)

    @property
    def works_until(self) -> float:
        return self.deadline - last_moment(self.launch.job.walltime)

    def host_of(self, worker: WorkerState) -> str | None:
        rank = self.ranks.get(rank_of(worker))
        return rank.host if rank else None

    def memory_of_workers(self, worker: WorkerState) -> int:
        """Return the memory of all workers on its node, since any of them may take it."""
        rank = self.ranks.get(rank_of(worker))
        return int(worker.memory_limit * (rank.workers if rank else 1))

    def has_time_for(self, seconds: float) -> bool:
        """Return whether a task of that length may start: it fits, or fits no successor."""
        if not seconds or seconds > self.successors_longest:
            return True
        return seconds + CLOCK_SLACK < self.works_until - time.monotonic()

    def began(self, time_left: float) -> None:
        self.heard_at = time.monotonic()
        self.deadline = self.heard_at + time_left
        self.started_at = self.deadline - self.launch.job.walltime

    def follow_limit(self, seen: JobStatus | None) -> None:
        now = time.monotonic()
        if seen and seen.state is JobState.RUNNING and seen.time_limit and self.started_at <= now:
            self.deadline = now + seen.time_left(self.launch.job.walltime, now - self.started_at)

    def check_interval(self) -> float:
        """Return the most seconds between two looks. Near its time limit, that may change."""
        left = self.deadline - time.monotonic()
        return max(5.0, left / 4) if -60 < left < 300 else math.inf

    def sample(self, now: float) -> None:
        """Note the workers' spill and CPU use, for the advice on what a request has wasted."""
        seconds, workers = now - self._sampled_at, self.workers.values()
        if seconds < SAMPLE_SECONDS or not workers:
            return
        self._sampled_at = now
        spilled = sum(w.metrics.get("spilled_bytes", {}).get("disk", 0) for w in workers)
        self.peak_spill = max(self.peak_spill, spilled // self.launch.nodes)
        held = [w for w in workers if len(w.executing) >= 4 and 70 < w.metrics.get("cpu", 0) < 150]
        self.gil_seconds += min(seconds, 2 * SAMPLE_SECONDS) * len(held) / len(workers)

    def receive(self, rank: Rank, message: FromRank) -> None:
        self.heard_at = time.monotonic()
        match message:
            case NodeUsage(cpu, peak):
                rank.cpu_seconds, rank.peak_memory = cpu, max(rank.peak_memory, peak)
            case WorkerOutOfMemory(str(worker), used):
                self.killed_for_memory.add(worker)
                rank.peak_memory = max(rank.peak_memory, used)
            case WorkerDied(str(worker), int(status)):
                self.exit_statuses[worker] = status

    def trouble(self, now: float) -> tuple[bool, Cause | None]:
        """Whether its losses, or its end, can be judged now, and their cause."""
        for_memory = any(loss.worker in self.killed_for_memory for loss in self.losses)
        if self.has_ended:
            assert self.view and self.view.verdict
            cause = self.view.verdict.cause
            if cause is Cause.WALLTIME and not self.is_up:
                cause = Cause.COULD_NOT_START
            if cause is Cause.HEAD_LOST and self.ranks:  # the head is here, so it was the network
                self.cause = cause = Cause.NODE_FAILURE
            return True, Cause.OUT_OF_MEMORY if for_memory and cause is Cause.CRASH else cause
        if not self.losses or self.phase is Phase.SILENT:
            return False, None
        age = now - self.losses[0].at
        if for_memory:
            return age > MEMORY_SETTLES, Cause.OUT_OF_MEMORY
        statuses = [self.exit_statuses.get(loss.worker) for loss in self.losses]
        if age < (UNEXPLAINED if None in statuses else CRASH_SETTLES):
            return False, None
        return True, Cause.CRASH if any(loss.tasks for loss in self.losses) else None

    async def send(self, message: ToRank) -> None:
        async def write(comm: Comm) -> None:
            with suppress(CommClosedError):
                await comm.write(records.plain(message))

        await asyncio.gather(*(write(rank.comm) for rank in self.ranks.values()))

    def report(self) -> GroupReport:
        ranks = self.ranks.values()
        fullest = max(ranks, key=lambda rank: rank.peak_memory, default=None)
        seen = self.view.seen if self.view and self.phase is Phase.QUEUED else None
        return GroupReport(
            reason=seen.reason if seen else None,
            expected_start=seen.expected_start if seen else None,
            cause=self.cause,
            ended_at=self.ended_at,
            cpus=sum(rank.cpus for rank in ranks),
            cpu_seconds=sum(rank.cpu_seconds for rank in ranks),
            peak_memory=fullest.peak_memory if fullest else 0,
            memory=fullest.memory if fullest else 0,
            peak_spill=self.peak_spill,
            gil_seconds=self.gil_seconds,
            kept_for="it is being given back" if self.released_at else self.kept_for,
        )
