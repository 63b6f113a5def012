"""Turns what happens to tasks into the events of their log."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState
from msgspec.structs import replace

from ...base import call_text, records
from ...base.records import Fields
from ...checkpoints.outcomes import MARK
from ...engine import task_specs
from ...net.messages import TaskNote
from ...net.needs import POOL, Shape
from ...store import task_log
from ...store.record import Launch
from ...store.task_log import Attempt, AttemptState, Event, GivenUp, Summed, TaskNeeds, Unexplained
from ..groups.background import Background

#: Beyond so many events of one head, successes that took less than so long are only counted.
CAP, QUICK_SECONDS = 200_000, 10.0
#: Between writes, and between those of the sums.
STORE_SECONDS, SUM_SECONDS = 1.0, 5.0
#: So many events wait in memory while they cannot be stored.
_BACKLOG = 50_000
#: So many characters of a traceback's end are kept, for so many failures.
_TRACEBACK, _TRACEBACKS = 8000, 10_000
_LONGEST_ERROR = 300


class Place(NamedTuple):
    job: int | None = None
    node: str | None = None


def error_line(task: TaskState) -> str:
    text = task.exception_text or "the workers that ran it died"
    return call_text.shortened(call_text.one_line(text), _LONGEST_ERROR)


def _compute_times(startstops: Sequence[Mapping[str, Any]]) -> tuple[float | None, float | None]:
    for step in reversed(startstops):
        if step["action"] == "compute":
            return round(step["start"], 3), round(step["stop"] - step["start"], 6)
    return None, None


class TaskHistory:
    def __init__(self, scheduler: Scheduler, launch: Launch, background: Background) -> None:
        self._scheduler, self._background = scheduler, background
        self._writer, self._storing = task_log.Writer(launch.folder), asyncio.Lock()
        #: Of each worker, by its address.
        self.places: dict[str, Place] = {}
        #: The attempts that are known to have started. Most end before anybody has looked.
        self._running: dict[TaskState, Attempt] = {}
        #: What the log says of them so far.
        self._logged: dict[TaskState, Attempt] = {}
        #: When an attempt last went wrong. Word of that one may still be on its way.
        self._stopped_at: WeakKeyDictionary[TaskState, float] = WeakKeyDictionary()
        #: Called for a task that has passed a limit of its own, and is to run again.
        self.on_limit_passed: Callable[[TaskState], None] = lambda task: None
        self._unstored: list[Event] = []
        self._sums, self._summed_at = Summed(), time.monotonic()
        self._events = self._failures = 0
        self._is_failing = self._is_closed = False

    # What happens

    def transition(self, task: TaskState, start: str, finish: str, told: Mapping[str, Any]) -> None:
        """Record a task's change of state. `told` is what the worker has sent with it."""
        if finish == "memory" and start == "processing":
            self._succeed(task, told)
        elif finish != "processing" and task in self._running:
            is_wanted = self._running[task].runs_again = bool(task.who_wants or task.waiters)
            self.cut_short(task, Unexplained.RESTARTED if is_wanted else "it was cancelled")
        if finish == "erred" and task.exception_blame is task and "startstops" not in told:
            kind = _kind(task, task_specs.users_call_of(task))
            self._add(GivenUp(str(task.key), task_specs.name(task), kind, error_line(task)))

    def _succeed(self, task: TaskState, told: Mapping[str, Any]) -> None:
        start, seconds = _compute_times(told.get("startstops", ()))
        call = task_specs.users_call_of(task)
        if call is None and task not in self._running:
            _count(self._sums.pieces, task.prefix.name, seconds)
        elif self._events >= CAP and (seconds or 0) < QUICK_SECONDS and task not in self._logged:
            self._running.pop(task, None)
            _count(self._sums.beyond_cap, _kind(task, call), seconds)
        else:
            attempt = self._running.get(task) or self._new_attempt(task, told.get("worker"), call)
            if attempt.state is not AttemptState.REUSED:
                attempt.state = AttemptState.DONE
            self._end(task, attempt, start, seconds)

    def fail(self, task: TaskState, told: Mapping[str, Any]) -> None:
        """Record an attempt that has raised an error. Dask may retry it."""
        attempt = self._attempt_of(task)
        attempt.state, attempt.runs_again = AttemptState.FAILED, task.retries > 0
        attempt.error = call_text.shortened(told["exception_text"], _LONGEST_ERROR)
        self._failures += 1
        call = task_specs.users_call_of(task)
        is_all_ours = call is not None and call_text.runs_command(call.function)
        if self._failures <= _TRACEBACKS and not is_all_ours:
            attempt.traceback = told.get("traceback_text", "")[-_TRACEBACK:] or None
        self._end(task, attempt, *_compute_times(told.get("startstops", ())))

    def cut_short(self, task: TaskState, why: str) -> None:
        if attempt := self._running.get(task):
            attempt.state, attempt.error = AttemptState.CUT_SHORT, why
            seconds = None if attempt.start is None else round(time.time() - attempt.start, 3)
            self._end(task, attempt, attempt.start, seconds)

    def lose_worker(self, worker: WorkerState, running: Iterable[TaskState], why: str) -> None:
        """Record its tasks as cut short, with `running`, which no heartbeat may have shown."""
        if self._is_closed:
            return
        self._note_heartbeat(worker)
        for task in running:
            if task.processing_on and task_specs.users_call_of(task):
                self._attempt_of(task)
        for task in {*running, *worker.processing}:
            self.cut_short(task, why)

    def hear(self, note: Fields, worker: str) -> None:
        said: TaskNote = records.check(note, TaskNote, "A worker's message")
        task = self._scheduler.tasks.get(said.key)
        if not (task and task.processing_on and task.processing_on.address == worker):
            return
        if said.is_reused:
            call = task_specs.users_call_of(task)
            if call and getattr(call.function, MARK, None) is True:
                self._attempt_of(task).state = AttemptState.REUSED
            return
        if task in self._stopped_at and task not in self._running and not said.first_worker:
            return
        attempt = self._attempt_of(task)
        if said.first_worker and said.shape:
            attempt.job, attempt.node = self.places.get(said.first_worker, Place())
            attempt.needs = _needs(task, said.shape)
            attempt.start = attempt.start or round(time.time(), 3)
        if said.cpu_seconds is not None:
            attempt.cpu_seconds = round((attempt.cpu_seconds or 0) + said.cpu_seconds, 3)
        if said.peak_memory is not None:
            attempt.peak_memory = max(attempt.peak_memory or 0, said.peak_memory)
        attempt.log = said.log or attempt.log
        if said.cut_short_by:
            self.cut_short(task, said.cut_short_by)
            self.on_limit_passed(task)

    def end_all(self, why: str) -> None:
        self._note_running()
        for task in list(self._running):
            self.cut_short(task, why)

    def close(self, why: str) -> None:
        self.end_all(why)
        self._is_closed = True

    # The events

    def _new_attempt(
        self, task: TaskState, worker: str | None, call: task_specs.Call | None
    ) -> Attempt:
        name = task_specs.name_of_call(task, call) if call else task_specs.name(task)
        job, node = self.places.get(worker or "", (None, None))
        attempt = Attempt(
            key=str(task.key),
            call=name,
            kind=_kind(task, call),
            state=AttemptState.RUNNING,
            job=job,
            node=node,
        )
        if task.annotations and POOL in task.annotations:
            attempt.needs = TaskNeeds(task.annotations[POOL])
        return attempt

    def _attempt_of(self, task: TaskState) -> Attempt:
        if task not in self._running:
            worker = task.processing_on.address if task.processing_on else None
            self._running[task] = self._new_attempt(task, worker, task_specs.users_call_of(task))
        return self._running[task]

    def _end(
        self, task: TaskState, attempt: Attempt, start: float | None, seconds: float | None
    ) -> None:
        if self._running.pop(task, None):
            self._logged.pop(task, None)
        if attempt.state in (AttemptState.CUT_SHORT, AttemptState.FAILED):
            self._stopped_at[task] = time.time()
        # Its worker moves the start by the time for which it has waited between its calls.
        has_called = attempt.needs is not None and attempt.needs.ranks
        if not (has_called and attempt.start and start and attempt.start < start):
            attempt.start = start
        attempt.seconds = seconds
        self._add(attempt)

    def _add(self, event: Event) -> None:
        if len(self._unstored) < _BACKLOG or not self._is_failing:
            self._events += 1
            self._unstored.append(event)
        else:
            self._sums.lost += 1

    def _note_heartbeat(self, worker: WorkerState) -> None:
        if self._is_closed:
            return
        for task, seconds in worker.executing.items():
            start = worker.last_seen - seconds
            is_current = task.processing_on is worker and start > self._stopped_at.get(task, 0)
            if is_current and task_specs.users_call_of(task):
                attempt = self._attempt_of(task)
                attempt.start = attempt.start or round(start, 3)

    def _note_running(self) -> None:
        for worker in self._scheduler.workers.values():
            self._note_heartbeat(worker)

    # Storing

    async def keep_storing(self) -> None:
        while True:
            await asyncio.sleep(STORE_SECONDS)
            await self.store(with_sums=time.monotonic() - self._summed_at > SUM_SECONDS)

    async def store(self, *, with_sums: bool = True) -> None:
        async with self._storing:
            self._note_running()
            for task, attempt in self._running.items():
                if attempt.state is AttemptState.RUNNING and attempt != self._logged.get(task):
                    self._logged[task] = replace(attempt)
                    self._add(self._logged[task])
            if with_sums and self._sums != Summed() and not self._is_failing:
                self._unstored.append(self._sums)
                self._sums, self._summed_at = Summed(), time.monotonic()
            if events := self._unstored.copy():
                await self._write(events)

    async def _write(self, events: list[Event]) -> None:
        try:
            await self._background.in_thread(self._writer.append, events)
        except OSError as error:
            if not self._is_failing:
                self._background.announce(
                    f"The record of tasks cannot be written just now ({error.strerror}). The work "
                    "goes on, and the head keeps trying."
                )
            self._is_failing = True
        else:
            self._is_failing = False
            del self._unstored[: len(events)]


def _count(sums: dict[str, tuple[int, float]], kind: str, seconds: float | None) -> None:
    tasks, total = sums.get(kind, (0, 0.0))
    sums[kind] = tasks + 1, total + (seconds or 0)


def _kind(task: TaskState, call: task_specs.Call | None) -> str:
    return call_text.kind_of(call.function, call.args) if call else str(task.prefix.name)


def _needs(task: TaskState, shape: Shape) -> TaskNeeds:
    return TaskNeeds(
        pool=(task.annotations or {}).get(POOL),
        ranks=shape.ranks,
        cores=shape.cores,
        memory=shape.memory[0] if shape.memory else None,
        gpus=shape.ranks * shape.gpus,
        timeout=shape.timeout[0] if shape.timeout else None,
    )
