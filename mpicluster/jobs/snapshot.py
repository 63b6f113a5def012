"""One frozen picture of a cluster. Every display is made from it."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ..base import files
from ..base.states import Cause, JobState, StrEnum
from ..base.units import count
from ..request import Resources
from ..store.record import SCHEDULER_FILE, Record
from . import causes
from .looking import JobView
from .tracker import Observation


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    UNKNOWN = "unknown"
    FAILED = "failed"
    CLOSED = "closed"


@dataclass(frozen=True)
class Attempt:
    """One job. `pool` is None for a head in a job of its own."""

    job: str | None
    pool: str | None
    nodes: int
    resources: Resources
    state: JobState
    cause: Cause | None
    #: Why it waits, or why it ended.
    reason: str
    log: Path


@dataclass(frozen=True)
class PoolInfo:
    name: str
    nodes: int
    nodes_wanted: int
    minimum: int
    maximum: int
    workers: int
    #: Retries in a row, of at most `max_retries`.
    retries: int
    max_retries: int
    #: Why it has fewer nodes than were asked for, and gets no more.
    failure: str | None


@dataclass(frozen=True)
class Usage:
    node_hours: float
    cpu_seconds: float
    #: Of the CPU time that the workers' nodes could have given, from 0 to 1.
    cpu_use: float | None
    #: Bytes on the fullest node, and what that node was given.
    peak_memory: int | None
    memory_per_node: int | None


@dataclass(frozen=True)
class Info:
    """Times are seconds, and memory is bytes."""

    name: str
    system: str
    workdir: Path
    state: State
    id: str = ""
    tags: tuple[str, ...] = ()
    #: "Q", "R", "F" or None, as `MPICluster.status`.
    status: str | None = None
    #: One line: why it waits, or who or what ended it.
    reason: str = ""
    cause: Cause | None = None
    #: After a failure: what happened, the log lines that show it, and what to do.
    error: str | None = None
    log_lines: tuple[str, ...] = ()
    job_id: str | None = None
    jobs: tuple[Attempt, ...] = ()
    pools: tuple[PoolInfo, ...] = ()
    nodes: int = 0
    nodes_wanted: int = 0
    workers: int = 0
    #: None while processes="auto" has not met its node.
    workers_wanted: int | None = None
    cores: int = 0
    memory: int = 0
    submit_time: datetime | None = None
    expected_start: str | None = None
    time_used: float | None = None
    time_left: float | None = None
    #: When and why it will end if nothing changes.
    ends_in: float | None = None
    ends_because: str | None = None
    #: The head's latest announcements, such as retries.
    notices: tuple[str, ...] = ()
    failed_tasks: tuple[str, ...] = ()
    usage: Usage | None = field(default=None)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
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
    if "submitted" in record.stored:
        return datetime.fromtimestamp(record.stored["submitted"])
    with suppress(ValueError):
        return datetime.fromisoformat(str(record.stored["datetime"]))
    return None


def _attempt(view: JobView, reported: Mapping[str, Any]) -> Attempt:
    launch, verdict = view.launch, view.verdict
    waits = view.state in (JobState.QUEUED, JobState.UNKNOWN)
    reason = (waits and reported.get("reason")) or (view.seen.reason if view.seen else "")
    cause = verdict.cause if verdict else None
    if reported.get("cause") and not (cause and cause.is_failure):
        cause = Cause(reported["cause"])  # replaced for a fault that the batch system never saw
    return Attempt(
        launch.plain_id(),
        launch.pool,
        launch.nodes,
        launch.resources,
        view.state,
        cause,
        verdict.summary if verdict else reason,
        launch.log,
    )


def _pools(record: Record, head: Mapping[str, Any], is_over: bool) -> tuple[PoolInfo, ...]:
    pools = []
    for name, group in record.request.pools.items():
        order = (None if head else record.order(f"size-{name}")) or {}
        values: dict[str, Any] = {
            key: order.get(key, group.nworkers) for key in ("minimum", "maximum")
        }
        values |= {"nodes": 0, "nodes_wanted": values["minimum"], "workers": 0, "retries": 0}
        values |= {"failure": None, **head.get("pools", {}).get(name, {})}
        if is_over:
            values |= {"nodes": 0, "nodes_wanted": 0, "workers": 0}
        elif record.request.head == "shared":  # that group always stays
            values["nodes_wanted"] = max(values["nodes_wanted"], group.nworkers)
        pools.append(PoolInfo(name=name, max_retries=group.max_retries, **values))
    return tuple(pools)


def _seconds_run(view: JobView, head: Mapping[str, Any]) -> float | None:
    if exit := view.launch.exit():
        return exit.seconds
    if started := view.launch.started():
        until = head.get("time", started.time) if view.state is JobState.ENDED else time.time()
        until = head.get("groups", {}).get(str(view.launch.number), {}).get("ended_at") or until
        return max(0.0, float(until) - started.time)
    return None


def _usage(observation: Observation) -> Usage | None:
    node_seconds = cpu_seconds = offered = 0.0
    fullest = (0, 0)
    for view in observation.jobs:
        seconds = _seconds_run(view, observation.head) or 0
        if view.launch.plan["system"] == observation.record.request.system:
            node_seconds += seconds * view.launch.nodes
        used = observation.head.get("groups", {}).get(str(view.launch.number), {})
        cpu_seconds += used.get("cpu_seconds", 0)
        offered += used.get("cpus", 0) * seconds
        fullest = max(fullest, (used.get("peak_memory", 0), used.get("memory", 0)))
    if not node_seconds and not cpu_seconds:
        return None
    share = min(1.0, cpu_seconds / offered) if offered else None
    return Usage(node_seconds / 3600, cpu_seconds, share, fullest[0] or None, fullest[1] or None)


def _ended(observation: Observation) -> dict[str, Any] | None:
    """A cluster that failed and was then closed is closed, but keeps its cause."""
    if not observation.jobs:
        return {"state": State.CLOSED}
    view = observation.jobs[0]
    if view.verdict is None:
        return None
    verdict, failed = view.verdict, view.verdict.cause.is_failure
    told = {"cause": verdict.cause, "reason": f"{view.launch} {verdict.summary}"}
    if failed:
        told |= {"error": causes.explain(view.launch, verdict)}
    is_failed = failed and not observation.record.order("stop")
    state = State.FAILED if is_failed else State.CLOSED
    return {**told, "state": state, "log_lines": verdict.evidence}


def _live(observation: Observation, attempts: tuple[Attempt, ...]) -> dict[str, Any]:
    view, head = observation.jobs[0], observation.head
    if view.state is JobState.ENDING or not observation.is_live:
        outcome = view.launch.outcome()
        return {"state": State.ENDING, "reason": outcome.summary if outcome else attempts[0].reason}
    if view.state is not JobState.RUNNING:
        start = view.seen.expected_start if view.seen else None
        return {"state": State(view.state), "reason": attempts[0].reason, "expected_start": start}

    is_ready = head.get("ready") or (
        observation.record.is_legacy and SCHEDULER_FILE in files.names(observation.record.workdir)
    )
    state, reason, start = State.RUNNING if is_ready else State.STARTING, attempts[0].reason, None
    for other, attempt in zip(observation.jobs, attempts, strict=True):
        if other.state in (JobState.QUEUED, JobState.UNKNOWN):
            state = State.RUNNING if is_ready else State.QUEUED
            reason = f"{other.launch} for {count(attempt.nodes, 'node')} is queued"
            reason += f": {attempt.reason}" if attempt.reason else ""
            start = head.get("groups", {}).get(str(other.launch.number), {}).get("expected_start")
    failures = [pool["failure"] for pool in head.get("pools", {}).values() if pool["failure"]]
    reason = reason or (failures[0].splitlines()[0] if failures else "")
    return {"state": state, "reason": reason, "expected_start": start}


def _clocks(observation: Observation, is_over: bool) -> dict[str, Any]:
    used = _seconds_run(observation.jobs[0], observation.head) if observation.jobs else None
    if used is None or is_over:
        return {"time_used": used}
    left = max(0.0, observation.jobs[0].launch.job.walltime - used)
    at, because = observation.head.get("ends") or (None, None)
    ends = (max(0.0, at - time.time()), because) if at else (left, "walltime")
    ends_in, because = min(ends, (left, "walltime"))
    return {"time_used": used, "time_left": left, "ends_in": ends_in, "ends_because": because}


def take(observation: Observation) -> Info:
    record, head = observation.record, observation.head
    request = record.request
    reported = head.get("groups", {})
    attempts = tuple(_attempt(v, reported.get(str(v.launch.number), {})) for v in observation.jobs)
    ended = _ended(observation)
    values = ended or _live(observation, attempts)
    state, pools = values["state"], _pools(record, head, bool(ended))

    status = {State.FAILED: "F", State.CLOSED: None, State.RUNNING: "R"}.get(state, "Q")
    if state in (State.ENDING, State.UNKNOWN) and head.get("ready"):
        status = "R"
    if not ended:
        values |= {key: head.get(key, 0) for key in ("workers", "cores", "memory")}
        values["workers_wanted"] = head.get("workers_wanted") or _workers_wanted(record, pools)
    return Info(
        name=request.name,
        system=request.system,
        workdir=record.workdir,
        id=record.id,
        tags=request.tags,
        status=status,
        job_id=attempts[0].job if attempts and state is not State.CLOSED else None,
        jobs=attempts,
        pools=pools,
        nodes=sum(pool.nodes for pool in pools),
        nodes_wanted=sum(pool.nodes_wanted for pool in pools),
        submit_time=submit_time(record),
        notices=tuple(text for _, text in head.get("notices", ())),
        failed_tasks=tuple(head.get("failed_tasks", ())),
        usage=_usage(observation),
        **_clocks(observation, bool(ended)),
        **values,
    )


def _workers_wanted(record: Record, pools: tuple[PoolInfo, ...]) -> int | None:
    total = 0
    for pool in pools:
        processes = record.request.pools[pool.name].processes
        if isinstance(processes, str):
            return None
        total += pool.nodes_wanted * processes
    return total
