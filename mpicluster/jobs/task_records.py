"""The record of each attempt of a task, from the logs of a cluster's heads."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ..base.timeouts import CANCEL_SECONDS
from ..errors import ClusterError
from ..net import control
from ..net.messages import StoreEvents
from ..store import task_log
from ..store.task_log import Attempt, AttemptState, GivenUp, Summed, TaskNeeds, Unexplained
from .looking import JobView
from .tracker import Observation

#: For a live head to store its latest events.
_STORE_SECONDS = 2.0
#: Says, from a task's key and call, whether its attempts are of interest.
Filter = Callable[[str, str], bool]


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
    #: For each record: the number of its head, and whether another attempt is to follow it.
    heads: list[int] = field(default_factory=list)
    runs_again: list[bool] = field(default_factory=list)
    #: By kind, the successes with no record: of arrays and frames, and of calls beyond the cap.
    pieces: dict[str, Total] = field(default_factory=dict)
    beyond_cap: dict[str, Total] = field(default_factory=dict)
    #: Events that could not be stored.
    lost: int = 0


def read(observation: Observation) -> History:
    """Return all that is known of a cluster's tasks at this moment."""
    ask_head_to_store(observation)
    return HistoryReader().read(observation)


def ask_head_to_store(observation: Observation) -> None:
    if observation.is_live and observation.head.beat and not observation.is_silent:
        with suppress(ClusterError):  # then its log is a few seconds behind
            control.call(observation.record, StoreEvents(), _STORE_SECONDS)


class HistoryReader:
    """Follows a cluster's logs. Each `read` costs the new events, and the records that it keeps."""

    def __init__(self, is_wanted: Filter | None = None) -> None:
        self._is_wanted = is_wanted
        self._logs: dict[int, _HeadLog] = {}

    def read(self, observation: Observation) -> History:
        history = History()
        heads = [view for view in observation.jobs if view.launch.holds_head]
        ids = {view.launch.number: view.launch.plain_id() for view in observation.jobs}
        views = {view.launch.number: view for view in observation.jobs}
        numbers: dict[str, int] = {}
        for head in sorted(heads, key=lambda view: view.launch.number):
            log = self._up_to_date(head)
            _add(history.pieces, log.pieces)
            _add(history.beyond_cap, log.beyond_cap)
            history.lost += log.lost
            for attempt in log.attempts:
                is_running = attempt.state is AttemptState.RUNNING
                if head.verdict and (is_running or attempt.error == Unexplained.HEAD_LOST):
                    error = f"{head.launch} {head.verdict.summary}"
                    attempt = replace(attempt, state=AttemptState.CUT_SHORT, error=error)
                elif attempt.state is AttemptState.CUT_SHORT and attempt.job in views:
                    attempt = _with_cause_of_job(attempt, views[attempt.job])
                number = numbers[attempt.key] = numbers.get(attempt.key, 0) + 1
                history.records.append(_record(attempt, number, ids, observation.record.folder))
                history.kinds.append(attempt.kind)
                history.tracebacks.append(attempt.traceback)
                history.heads.append(head.launch.number)
                history.runs_again.append(_runs_again(attempt))
        return history

    def _up_to_date(self, head: JobView) -> "_HeadLog":
        launch = head.launch
        if launch.number not in self._logs:
            self._logs[launch.number] = _HeadLog(launch.folder, self._is_wanted)
        log = self._logs[launch.number]
        log.read_on()
        return log


class _HeadLog:
    """What one head's events add up to."""

    def __init__(self, folder: Path, is_wanted: Filter | None) -> None:
        self._reader, self._is_wanted = task_log.Reader(folder), is_wanted
        self.attempts: list[Attempt] = []
        #: For each key, the place of its latest attempt.
        self._latest: dict[str, int] = {}
        self.pieces: dict[str, Total] = {}
        self.beyond_cap: dict[str, Total] = {}
        self.lost = 0

    def read_on(self) -> None:
        for event in self._reader.new_events():
            if isinstance(event, Summed):
                _add(self.pieces, event.pieces)
                _add(self.beyond_cap, event.beyond_cap)
                self.lost += event.lost
            elif event.key in self._latest:
                self._add_to_known_task(event)
            elif self._is_wanted is None or self._is_wanted(event.key, event.call):
                self._append(event)

    def _add_to_known_task(self, event: Attempt | GivenUp) -> None:
        place = self._latest[event.key]
        last = self.attempts[place]
        if last.state is AttemptState.RUNNING:
            self.attempts[place] = _as_attempt(event)
        elif last.state is AttemptState.CUT_SHORT and isinstance(event, GivenUp):
            last.state, last.error, last.runs_again = AttemptState.FAILED, event.error, False
        else:
            self._append(event)

    def _append(self, event: Attempt | GivenUp) -> None:
        self._latest[event.key] = len(self.attempts)
        self.attempts.append(_as_attempt(event))


def _as_attempt(event: Attempt | GivenUp) -> Attempt:
    if isinstance(event, Attempt):
        return event
    return Attempt(event.key, event.call, event.kind, AttemptState.FAILED, error=event.error)


def _with_cause_of_job(attempt: Attempt, job: JobView) -> Attempt:
    """Name the job's failure, if that is what cut the attempt short."""
    if attempt.error not in list(Unexplained) or not (job.verdict and job.verdict.cause.is_failure):
        return attempt
    if attempt.error == Unexplained.JOB_LOST or _has_ended_together(attempt, job):
        return replace(attempt, error=f"{job.launch} {job.verdict.summary}")
    return attempt


def _has_ended_together(attempt: Attempt, job: JobView) -> bool:
    """A job's workers go first, and the job only once its programs have saved their state."""
    started, exit = job.launch.started(), job.launch.exit()
    if started is None or exit is None or attempt.start is None or attempt.seconds is None:
        return False
    job_end, attempt_end = started.time + exit.seconds, attempt.start + attempt.seconds
    return job_end - attempt_end < CANCEL_SECONDS


def _runs_again(attempt: Attempt) -> bool:
    if attempt.runs_again is None:
        return attempt.state is AttemptState.CUT_SHORT
    return attempt.runs_again


def _record(attempt: Attempt, number: int, ids: dict[int, str | None], folder: Path) -> TaskRecord:
    return TaskRecord(
        key=attempt.key,
        call=attempt.call,
        state=attempt.state,
        attempt=number,
        job=None if attempt.job is None else ids.get(attempt.job),
        node=attempt.node,
        start=None if attempt.start is None else datetime.fromtimestamp(attempt.start),
        seconds=attempt.seconds,
        cpu_seconds=attempt.cpu_seconds,
        peak_memory=attempt.peak_memory,
        needs=attempt.needs,
        error=attempt.error,
        log=folder / attempt.log if attempt.log else None,
    )


def _add(totals: dict[str, Total], more: Mapping[str, tuple[int, float]]) -> None:
    for kind, (tasks, seconds) in more.items():
        before = totals.get(kind, Total())
        totals[kind] = Total(before.tasks + tasks, before.seconds + seconds)
