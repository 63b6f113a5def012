"""The record of each attempt of a task, from the logs of a cluster's heads."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ..errors import ClusterError
from ..net import control
from ..net.messages import StoreEvents
from ..store import task_log
from ..store.task_log import Attempt, AttemptState, GivenUp, Summed, TaskNeeds
from .looking import JobView
from .tracker import Observation

#: For a live head to store its latest events.
_STORE_SECONDS = 2.0


class TaskRecord(NamedTuple):
    """One attempt of a task. Times are seconds, and memory is bytes. What was not measured is None.

    Attributes:
        key: Dask's key, as text.
        call: The call as a person would know it, such as `member(7)`.
        state: `running`, `done`, `reused` (from a checkpoint), `failed` or `cut short`.
        attempt: Counts from 1 for each key.
        job: The id of the job in which it ran.
        node: Where it ran; for an MPI task, where its first rank did.
        start: When it started, in local time.
        seconds: How long it took, without any wait for cores.
        cpu_seconds: Of its own processes. An ordinary task, which shares its worker's, has none.
        peak_memory: Likewise.
        needs: What it asked for: `pool`, `ranks`, `cores`, `memory`, `gpus` and `timeout`.
        error: Why it failed or was cut short, on one line.
        log: The file with what its own processes wrote, if they wrote anything.
    """

    key: str
    call: str
    state: AttemptState
    attempt: int
    job: str | None
    node: str | None
    start: datetime | None
    seconds: float | None
    cpu_seconds: float | None
    peak_memory: int | None
    needs: TaskNeeds | None
    error: str | None
    log: Path | None


class Total(NamedTuple):
    tasks: int = 0
    seconds: float = 0


@dataclass
class History:
    """All that the logs hold."""

    #: In the order in which they were first noted.
    records: list[TaskRecord] = field(default_factory=list)
    #: For each record: the name of its function or program, and any traceback.
    kinds: list[str] = field(default_factory=list)
    tracebacks: list[str | None] = field(default_factory=list)
    #: By kind, the successes with no record: of arrays and frames, and of calls beyond the cap.
    pieces: dict[str, Total] = field(default_factory=dict)
    beyond_cap: dict[str, Total] = field(default_factory=dict)
    #: Events that could not be stored.
    lost: int = 0


def read(observation: Observation) -> History:
    record = observation.record
    if observation.is_live and observation.head.beat and not observation.is_silent:
        with suppress(ClusterError):  # then its log is a few seconds behind
            control.call(record, StoreEvents(), _STORE_SECONDS)
    history = History()
    heads = [view for view in observation.jobs if view.launch.holds_head]
    heads.sort(key=lambda view: view.launch.number)
    ids = {view.launch.number: view.launch.plain_id() for view in observation.jobs}
    numbers = Counter[str]()
    for attempt in (attempt for head in heads for attempt in _attempts(head, history)):
        numbers[attempt.key] += 1
        history.kinds.append(attempt.kind)
        history.tracebacks.append(attempt.traceback)
        history.records.append(
            TaskRecord(
                key=attempt.key,
                call=attempt.call,
                state=attempt.state,
                attempt=numbers[attempt.key],
                job=None if attempt.job is None else ids.get(attempt.job),
                node=attempt.node,
                start=None if attempt.start is None else datetime.fromtimestamp(attempt.start),
                seconds=attempt.seconds,
                cpu_seconds=attempt.cpu_seconds,
                peak_memory=attempt.peak_memory,
                needs=attempt.needs,
                error=attempt.error,
                log=record.folder / attempt.log if attempt.log else None,
            )
        )
    return history


def _attempts(head: JobView, history: History) -> list[Attempt]:
    """Also adds what is only summed to the history."""
    attempts: list[Attempt] = []
    latest: dict[str, int] = {}
    for event in task_log.read(head.launch.folder):
        if isinstance(event, Summed):
            _add(history.pieces, event.pieces)
            _add(history.beyond_cap, event.beyond_cap)
            history.lost += event.lost
            continue
        last = attempts[latest[event.key]] if event.key in latest else None
        if isinstance(event, GivenUp):
            if last and last.state is AttemptState.CUT_SHORT:
                last.state, last.error = AttemptState.FAILED, event.error
                continue
            event = Attempt(
                event.key, event.call, event.kind, AttemptState.FAILED, error=event.error
            )
        if last and last.state is AttemptState.RUNNING:
            attempts[latest[event.key]] = event
        else:
            latest[event.key] = len(attempts)
            attempts.append(event)
    if head.verdict:
        for attempt in attempts:
            if attempt.state is AttemptState.RUNNING:
                attempt.state = AttemptState.CUT_SHORT
                attempt.error = f"{head.launch} {head.verdict.summary}"
    return attempts


def _add(totals: dict[str, Total], more: dict[str, tuple[int, float]]) -> None:
    for kind, (tasks, seconds) in more.items():
        before = totals.get(kind, Total())
        totals[kind] = Total(before.tasks + tasks, before.seconds + seconds)
