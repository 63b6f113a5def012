"""One frozen picture of a cluster. Every display is made from it."""

import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from ..base.states import Cause, JobState, JobStatus, StrEnum, Verdict
from ..base.units import count, format_clock
from ..request import Resources
from ..store.formats import GroupReport, HeadReport, PoolReport, TaskReport
from ..store.record import Record
from . import advice, causes
from .looking import JobView, lost_purpose
from .outcome import OF_THE_WORK
from .tracker import Observation


class State(StrEnum):
    """How a cluster is. It compares equal to its text, as in `info.state == "running"`.

    The states are "queued", "starting", "running", "ending", "failed" and "closed". It is "unknown"
    while the batch system does not answer, or the head is silent.
    """

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    UNKNOWN = "unknown"
    FAILED = "failed"
    CLOSED = "closed"


@dataclass(frozen=True)
class Attempt:
    """One batch job of a cluster, in `Info.jobs` and `MPICluster.attempts`.

    Attributes:
        job: Its id, or None until that is known.
        pool: The pool of its workers, or None for the head's own job.
        nodes: How many nodes it asked for.
        resources: The `Resources` that it asked for on each.
        state: Its `JobState`.
        cause: The `Cause` of its end, or None.
        reason: Why it waits, why it is kept, or why it ended.
        log: The path of its log.
    """

    job: str | None
    pool: str | None
    nodes: int
    resources: Resources
    state: JobState
    cause: Cause | None
    reason: str
    log: Path


@dataclass(frozen=True)
class PoolInfo:
    """One pool of a cluster, in `Info.pools`. Without `pools`, there is one, named "default".

    Attributes:
        name: Its name.
        nodes: The nodes that have joined.
        nodes_wanted: The nodes that are asked for.
        minimum: The fewest nodes that `scale` or `adapt` allows.
        maximum: The most.
        workers: The Dask workers that have joined.
        retries: Its retries in a row.
        max_retries: The most retries that it may have in a row.
        failure: Why it has fewer nodes than were asked for and gets no more, or None.
    """

    name: str
    nodes: int
    nodes_wanted: int
    minimum: int
    maximum: int
    workers: int
    retries: int
    max_retries: int
    failure: str | None


@dataclass(frozen=True)
class Usage:
    """What a cluster has used so far, in `Info.usage`. What was not measured is None.

    Attributes:
        node_hours: Of all its jobs.
        cpu_seconds: The CPU time that the workers' nodes have used.
        cpu_use: That, as a share of what they could have given, from 0 to 1.
        peak_memory: The most bytes in use on the fullest node.
        memory_per_node: The bytes that this node was given.
    """

    node_hours: float
    cpu_seconds: float
    cpu_use: float | None
    peak_memory: int | None
    memory_per_node: int | None


@dataclass(frozen=True)
class Tasks:
    """How far a cluster's work is, in `Info.tasks`.

    Attributes:
        done: How many tasks are done.
        running: How many are running.
        waiting: How many have yet to run.
        failed: How many have failed.
        longest: The key and the seconds of the task that has been running for longest, or None.
        errors: The key and the error on one line, for the first 20 tasks that failed.
        calls: For each key here or in `Info.failed_tasks`, the call, such as `member(7)`.
        cut_short: The keys and the seconds of the tasks that the head's walltime ended.
        checkpoints: Lines on what `checkpoint` has reused, and why it has computed again.
    """

    done: int = 0
    running: int = 0
    waiting: int = 0
    failed: int = 0
    longest: tuple[str, float] | None = None
    errors: tuple[tuple[str, str], ...] = ()
    calls: tuple[tuple[str, str], ...] = ()
    cut_short: tuple[tuple[str, float], ...] = ()
    checkpoints: tuple[str, ...] = ()

    @property
    def total(self) -> int:
        """The sum of the four numbers."""
        return self.done + self.running + self.waiting + self.failed


@dataclass(frozen=True)
class Info:
    """A frozen snapshot of a cluster, from `MPICluster.info`.

    Times are seconds, and memory is bytes. What does not apply, or is not known, is None.
    `mpicluster status --json` prints the same fields.

    Attributes:
        name: The cluster's name.
        system: Its batch system, such as "slurm".
        workdir: The folder of its records and logs.
        state: Its `State`, such as "queued".
        id: Unique, unlike the name.
        tags: Its labels.
        status: "Q", "R", "F" or None, as `MPICluster.status`.
        reason: One line: why it waits, or who or what ended it.
        cause: The `Cause` of its end, such as "out of memory".
        error: After a failure: what happened, the log lines that show it, and what to do.
        log_lines: Those log lines alone.
        job_id: The id of the head's job.
        jobs: An `Attempt` for each of its jobs.
        pools: A `PoolInfo` for each pool.
        nodes: The nodes that have joined.
        nodes_wanted: The nodes that are asked for.
        workers: The Dask workers that have joined.
        workers_wanted: Those asked for. None until a node has shown how many it takes.
        cores: Of the workers that have joined, in all.
        memory: Of the workers that have joined, in all.
        submit_time: When it was submitted.
        expected_start: The queue's estimate, as text.
        time_used: Of the head's job.
        time_left: Of the head's job.
        ends_in: When it will end if nothing changes.
        ends_because: Why it will end then.
        notices: The head's latest announcements, such as retries.
        failed_tasks: The keys of the tasks that failed, and whose errors nobody has fetched.
        usage: Its `Usage`.
        tasks: Its `Tasks`.
        advice: At most two lines on what the request has wasted.
        notice_times: For each of `notices`, when it was given.
        submit_host: The host from which it was started.
        submit_folder: The folder from which it was started.
        end_time: When it ended.

    Example:
        >>> info = cluster.info()
        >>> print(f"{info.tasks.done} of {info.tasks.total} tasks, on {info.nodes} nodes")
        120 of 300 tasks, on 2 nodes
    """

    name: str
    system: str
    workdir: Path
    state: State
    id: str = ""
    tags: tuple[str, ...] = ()
    status: str | None = None
    reason: str = ""
    cause: Cause | None = None
    error: str | None = None
    log_lines: tuple[str, ...] = ()
    job_id: str | None = None
    jobs: tuple[Attempt, ...] = ()
    pools: tuple[PoolInfo, ...] = ()
    nodes: int = 0
    nodes_wanted: int = 0
    workers: int = 0
    workers_wanted: int | None = None
    cores: int = 0
    memory: int = 0
    submit_time: datetime | None = None
    expected_start: str | None = None
    time_used: float | None = None
    time_left: float | None = None
    ends_in: float | None = None
    ends_because: str | None = None
    notices: tuple[str, ...] = ()
    failed_tasks: tuple[str, ...] = ()
    usage: Usage | None = None
    tasks: Tasks = Tasks()
    advice: tuple[str, ...] = ()
    notice_times: tuple[datetime | None, ...] = ()
    submit_host: str | None = None
    submit_folder: Path | None = None
    end_time: datetime | None = None

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """`jobs`, without the head's own."""
        return tuple(job for job in self.jobs if job.pool is not None)


def to_plain(value: Any) -> Any:
    """For JSON."""
    if is_dataclass(value):
        return {item.name: to_plain(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, Resources):
        return value._asdict()
    if isinstance(value, tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat()
    return str(value) if isinstance(value, Path) else value


def submit_time(record: Record) -> datetime | None:
    if record.stored.submitted:
        return datetime.fromtimestamp(record.stored.submitted)
    with suppress(ValueError):
        return datetime.fromisoformat(record.stored.datetime)
    return None


def in_order(views: Iterable[JobView]) -> list[JobView]:
    """Return each head's job and then its groups, from the first head to the last."""
    return sorted(views, key=lambda view: (view.launch.plan.head, view.launch.number))


def _local_time(moment: float | None) -> datetime | None:
    return None if moment is None else datetime.fromtimestamp(moment)


def _reported(view: JobView, head: HeadReport) -> GroupReport:
    return head.groups.get(view.launch.number) or GroupReport()


def _kept_for(view: JobView, head: HeadReport) -> str:
    if view.state is not JobState.RUNNING:
        return ""
    return "it holds the head" if view.launch.pool is None else _reported(view, head).kept_for


def _attempt(view: JobView, head: HeadReport) -> Attempt:
    launch, verdict, reported = view.launch, view.verdict, _reported(view, head)
    waits = view.state in (JobState.QUEUED, JobState.UNKNOWN)
    reason = (waits and reported.reason) or (view.seen.reason if view.seen else "")
    reason = f"{launch.system.name} no longer lists it" if view.is_missing else reason
    cause = verdict.cause if verdict else None
    if reported.cause and not (cause and cause.is_failure):
        cause = reported.cause  # replaced for a fault that the batch system never saw
    return Attempt(
        launch.plain_id(),
        launch.pool,
        launch.nodes,
        launch.resources,
        view.state,
        cause,
        verdict.summary if verdict else reason or _kept_for(view, head),
        launch.log,
    )


def _pools(observation: Observation, is_over: bool) -> Iterator[PoolInfo]:
    record, views, head, _ = observation
    live = [view.launch for view in views if view.state is not JobState.ENDED]
    for name, group in record.request.pools.items():
        if (report := head.pools.get(name)) is None:
            size = record.size_order(name)
            least, most = (size.minimum, size.maximum) if size else (group.nworkers,) * 2
            report = PoolReport(least, most, nodes_wanted=least)
        pool = PoolInfo(name=name, max_retries=group.max_retries, **asdict(report))
        held = sum(launch.nodes for launch in live if launch.pool == name)
        pool = replace(pool, nodes=min(pool.nodes, held))  # a job can end before the head reports
        if is_over:
            pool = replace(pool, nodes=0, nodes_wanted=0, workers=0)
        elif record.request.head == "shared":  # that group always stays
            pool = replace(pool, nodes_wanted=max(pool.nodes_wanted, group.nworkers))
        yield pool


def _tasks(head: HeadReport, is_over: bool) -> Tasks:
    report = head.tasks or TaskReport()
    calls = head.unheard.calls | report.calls
    tasks = replace(Tasks(**asdict(report)), calls=tuple(calls.items()))
    unfinished = tasks.waiting + tasks.running
    return replace(tasks, running=0, waiting=unfinished, longest=None) if is_over else tasks


def seconds_run(view: JobView, head: HeadReport) -> float | None:
    """Return for how long a job has run, or None if it has not started."""
    if exit := view.launch.exit():
        return exit.seconds
    if started := view.launch.started():
        until = _last_heard(view, head) if view.state is JobState.ENDED else time.time()
        return max(0.0, (_reported(view, head).ended_at or until) - started.time)
    return None


def _last_heard(view: JobView, head: HeadReport) -> float:
    """Return the latest time at which a job that left no exit record may have run."""
    record, next_head = view.launch.record, view.launch.plan.head + 1
    if next_head > record.stored.resubmit:
        return head.time
    # The report is then a later head's.
    starts = [launch.started() for launch in record.launches() if launch.number == next_head]
    return min([head.time, *(started.time for started in starts if started)])


def end_of(view: JobView, head: HeadReport) -> float | None:
    """Return when a job ended, if it has and that is known."""
    if not (view.verdict or view.state is JobState.ENDED):
        return None
    if started := view.launch.started():
        return started.time + (seconds_run(view, head) or 0)
    with suppress(OSError):  # it was ended while it was queued
        return (view.launch.folder / "outcome.json").stat().st_mtime
    return None


def usage_of(views: Iterable[JobView], observation: Observation) -> Usage | None:
    """Return what these jobs of the cluster have used together."""
    node_seconds = cpu_seconds = offered = 0.0
    fullest = (0, 0)
    for view in views:
        seconds = seconds_run(view, observation.head) or 0
        if view.launch.plan.system == observation.record.request.system:
            node_seconds += seconds * view.launch.nodes
        used = _reported(view, observation.head)
        cpu_seconds += used.cpu_seconds
        offered += used.cpus * seconds
        fullest = max(fullest, (used.peak_memory, used.memory))
    if not node_seconds and not cpu_seconds:
        return None
    share = min(1.0, cpu_seconds / offered) if offered else None
    return Usage(node_seconds / 3600, cpu_seconds, share, fullest[0] or None, fullest[1] or None)


def _advice(observation: Observation) -> tuple[str, ...]:
    """None before any work is done, or after a failure, which has a remedy of its own."""
    record, views, head, _ = observation
    verdict = views[0].verdict if views else None
    if not (head.tasks and head.tasks.done) or (verdict and verdict.cause is Cause.OUT_OF_MEMORY):
        return ()
    pools = {name: (pool, list[advice.Run]()) for name, pool in record.request.pools.items()}
    for view in views:
        if view.launch.pool is not None:
            run = advice.Run(_reported(view, head), seconds_run(view, head) or 0, view.launch.nodes)
            pools[view.launch.pool][1].append(run)
    return advice.lines(pools)


def _ended(info: Info, observation: Observation, verdict: Verdict) -> Info:
    """A cluster that failed and was then closed is closed, but keeps its cause."""
    launch, failed = observation.jobs[0].launch, verdict.cause.is_failure
    order = observation.record.stop_order()
    was_closed = order and not order.inside and not observation.record.order("drain")
    if verdict.cause in OF_THE_WORK or (failed and not was_closed):
        info = replace(info, state=State.FAILED, status="F", job_id=info.jobs[0].job)
    error = causes.explain(launch, verdict) if failed else None
    reason = f"{launch} {verdict.summary}"
    if info.tasks.failed and verdict.cause is not Cause.TASKS_FAILED:
        reason += f"; {info.tasks.failed} of {count(info.tasks.total, 'task')} failed"
    return replace(
        info, cause=verdict.cause, reason=reason, error=error, log_lines=verdict.evidence
    )


def _why_ending(view: JobView) -> str | None:
    launch = view.launch
    if outcome := launch.outcome():
        return outcome.summary
    if order := launch.record.stop_order():
        return f"was stopped by {order.by}"
    if launch.exit():
        return causes.judge(launch, view.seen, ask=False).summary
    return None


def _progress(
    observation: Observation, attempts: tuple[Attempt, ...]
) -> tuple[State, str, str | None]:
    """A live cluster's state, the reason for it, and when the job that it waits for may start."""
    view, head = observation.jobs[0], observation.head
    if view.state is JobState.ENDING or not observation.is_live:
        return State.ENDING, _why_ending(view) or attempts[0].reason, None
    if view.state is not JobState.RUNNING:
        start = view.seen.expected_start if view.seen else None
        return State(view.state), attempts[0].reason, start

    if observation.is_silent:
        return (
            State.UNKNOWN,
            f"its head has been silent for {format_clock(observation.silence or 0)}",
            None,
        )

    is_ready, said = head.ready, view.seen.reason if view.seen else ""
    state, reason, start = State.RUNNING if is_ready else State.STARTING, said, None
    for other, attempt in zip(observation.jobs, attempts, strict=True):
        is_own_group = other.launch.plan.head == view.launch.number
        if is_own_group and other.state in (JobState.QUEUED, JobState.UNKNOWN):
            state = State.RUNNING if is_ready else State.QUEUED
            reason = f"{other.launch} for {count(attempt.nodes, 'node')} is queued"
            reason += f": {attempt.reason}" if attempt.reason else ""
            start = _reported(other, head).expected_start
    if observation.record.order("drain"):
        reason = "it is draining: the running tasks finish, and no more start"
    failures = [pool.failure for pool in head.pools.values() if pool.failure]
    reason = reason or (failures[0].splitlines()[0] if failures else head.trouble or "")
    return state, reason, start


def _live(info: Info, observation: Observation) -> Info:
    head = observation.head
    state, reason, start = _progress(observation, info.jobs)
    is_up = state is State.RUNNING or (state in (State.ENDING, State.UNKNOWN) and head.ready)
    info = replace(info, state=state, reason=reason, expected_start=start, job_id=info.jobs[0].job)
    info = replace(info, workers=head.workers, cores=head.cores, memory=head.memory)
    if info.time_used is not None:
        launch, seen = observation.jobs[0].launch, observation.jobs[0].seen
        seen = seen or JobStatus(JobState.UNKNOWN)
        left = max(0.0, seen.time_left(launch.job.walltime, info.time_used))
        at, why = head.ends or (None, "")
        ends = [(left, "walltime"), *([(max(0.0, at - time.time()), why)] if at else [])]
        info = replace(info, time_left=left, ends_in=min(ends)[0], ends_because=min(ends)[1])
    wanted = head.workers_wanted or _workers_wanted(observation.record, info.pools)
    return replace(info, status="R" if is_up else "Q", workers_wanted=wanted)


def take(observation: Observation) -> Info:
    record, views, head, _ = observation
    verdict = views[0].verdict if views else None
    pools = tuple(_pools(observation, is_over=bool(verdict or not views)))
    info = Info(
        name=record.request.name,
        system=record.request.system,
        workdir=record.workdir,
        state=State.CLOSED,
        id=record.id,
        tags=record.request.tags,
        jobs=tuple(_attempt(view, head) for view in views),
        pools=pools,
        nodes=sum(pool.nodes for pool in pools),
        nodes_wanted=sum(pool.nodes_wanted for pool in pools),
        submit_time=submit_time(record),
        time_used=seconds_run(views[0], head) if views else None,
        notices=tuple(text for _, text in head.notices),
        notice_times=tuple(_local_time(head.notice_times.get(n)) for n, _ in head.notices),
        submit_host=_submit_host(views),
        submit_folder=Path(record.stored.cwd) if record.stored.cwd else None,
        end_time=_local_time(end_of(views[0], head)) if verdict else None,
        failed_tasks=tuple(head.failed_tasks),
        usage=usage_of(views, observation),
        advice=_advice(observation),
        tasks=_tasks(head, is_over=bool(verdict) or not head.beat),
    )
    if views:
        info = _ended(info, observation, verdict) if verdict else _live(info, observation)
    for view in views:
        if why := lost_purpose(view, views):
            command = shlex.join(["mpicluster", "stop", str(record.workdir)])
            return replace(info, reason=f"{view.launch} {why.summary}; end it with `{command}`")
    return info


def _submit_host(views: Iterable[JobView]) -> str | None:
    for view in views:
        if view.launch.number == 0:
            return view.launch.plan.host or None
    return None


def _workers_wanted(record: Record, pools: tuple[PoolInfo, ...]) -> int | None:
    total = 0
    for pool in pools:
        processes = record.request.pools[pool.name].known_processes
        if processes is None:
            return None
        total += pool.nodes_wanted * processes
    return total
