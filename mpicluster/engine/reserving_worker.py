"""A worker that starts fewer tasks while the processes of other tasks hold its cores."""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from dask.utils import key_split
from distributed.utils import thread_state
from distributed.worker_state_machine import (
    ComputeTaskEvent,
    ExecuteFailureEvent,
    ExecuteSuccessEvent,
    RescheduleEvent,
    StateMachineEvent,
    UnpauseEvent,
)

from ..errors import Interrupted
from ..net.reservation_messages import ADMITTED, GPU_RESOURCE
from .dask_worker import QuietWorker

#: Beyond its threads, so many of a worker's tasks may be inside such a call, each on a thread.
EXTRA_CALLERS = 32


def _random_name() -> str:
    return os.urandom(4).hex()


@dataclass
class Execution:
    """One run of a task that has called for processes of its own."""

    name: str = field(default_factory=_random_name)
    #: Not part of its duration, by which the head judges it.
    uncounted_seconds: float = 0
    has_called: bool = False
    must_run_again: bool = False

    def begin_again(self, seconds_lost: float) -> None:
        self.name = _random_name()
        self.uncounted_seconds += seconds_lost


class ReservingWorker(QuietWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        #: For each holder: its share of our threads, and whether it has any of our GPUs.
        self._set_aside: dict[Hashable, tuple[float, bool]] = {}
        #: The calls of each task, and those of them that wait. None is any thread of a task's own.
        self._calls: Counter[Key | None] = Counter()
        self._waits: Counter[Key | None] = Counter()
        self._executions: dict[Key, Execution] = {}
        self._admitted: set[Key] = set()
        self._withheld_gpus = 0.0
        self._changed = asyncio.Event()
        super().__init__(*args, **kwargs)
        self._threads = self.state.nthreads
        logging.getLogger("distributed.worker").addFilter(self._is_no_interruption)

    # For the processes that it hosts

    async def set_aside(self, holder: Hashable, share: float, takes_gpus: bool) -> None:
        """Returns once the tasks that were using them have finished. An ordinary task sees all of
        its worker's GPUs, so it has to do without any."""
        if takes_gpus:  # those that were first have their turn
            earlier = [task for task in self.state.constrained if _wants_gpu(task)][:1]
            await self._until(lambda: all(task.state != "constrained" for task in earlier))
        self._set_aside[holder] = share, takes_gpus
        self._adjust()
        if share:
            await self._until(lambda: self._ordinary() <= self._free())
        if takes_gpus:
            await self._until(lambda: not any(map(_wants_gpu, self._not_calling())))

    def take_back(self, holder: Hashable) -> None:
        self._set_aside.pop(holder, None)
        self._adjust()

    async def _until(self, condition: Any) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    # For its own tasks

    @staticmethod
    def key_of_this_thread() -> Any:
        return getattr(thread_state, "key", None)

    def execution(self, key: Any) -> Execution:
        return Execution() if key is None else self._executions.setdefault(key, Execution())

    def admission(self, key: Any) -> Any:
        task = self.state.tasks.get(key)
        if task is None or not task.annotations:
            return None
        return task.annotations.get(ADMITTED)

    @contextmanager
    def _counted(self, counter: "Counter[Key | None]", key: Any) -> Iterator[None]:
        counter[key] += 1
        self._adjust()
        try:
            yield
        finally:
            counter -= Counter([key])
            self._adjust()

    def calling(self, key: Any) -> Any:
        """Return a context in which the task needs no core."""
        return self._counted(self._calls, key)

    @contextmanager
    def waiting(self, key: Any) -> Iterator[None]:
        """Stop counting the task as running, for the length of the block."""
        began, was_active = time.monotonic(), key in self.active_keys
        self.active_keys.discard(key)
        try:
            with self._counted(self._waits, key):
                yield
        finally:
            if was_active and (task := self.state.tasks.get(key)) and task.start_time:
                self.active_keys.add(key)
                task.start_time += time.monotonic() - began
                self.execution(key).uncounted_seconds += time.monotonic() - began

    # Dask's side

    async def _execute(self, key: Key, stimulus_id: str) -> Any:
        outcome = await super()._execute(key, stimulus_id)
        execution = self._executions.pop(key, None)
        is_failure = isinstance(outcome, ExecuteFailureEvent)
        if (execution and execution.must_run_again) or (
            is_failure and isinstance(self.error_of(outcome), Interrupted)
        ):
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)
        if execution and (is_failure or isinstance(outcome, ExecuteSuccessEvent)) and outcome.start:
            outcome.start += execution.uncounted_seconds
        return outcome

    def _is_no_interruption(self, entry: logging.LogRecord) -> bool:
        """Filter out the error of a task that is to run again, which Dask logs as a failure."""
        key = entry.args[0] if isinstance(entry.args, tuple) and entry.args else None
        return not any(key is own and e.must_run_again for own, e in self._executions.items())

    def handle_stimulus(self, *stims: StateMachineEvent) -> None:
        for stim in stims:
            if isinstance(stim, ComputeTaskEvent) and ADMITTED in stim.annotations:
                self._admitted.add(stim.key)
        super().handle_stimulus(*stims)
        if self._admitted or self._calls or self._set_aside:
            self._adjust()

    def _free(self) -> int:
        share = sum(share for share, _ in self._set_aside.values())
        return self._threads - math.ceil(round(share * self._threads, 6))

    def _not_calling(self) -> list[Any]:
        return [task for task in self.state.executing if task.key not in self._calls]

    def _ordinary(self) -> int:
        """Count the tasks that need a core. One is taken to wait for each call from a thread."""
        return max(0, len(self._not_calling()) - self._calls[None])

    def _limit(self) -> int:
        """A task that would only wait behind others of its kind had better not start, as it can
        then still go to another worker."""
        state = self.state
        callers = len(state.executing) - self._ordinary()
        if self._waits and state.ready:
            kind = key_split(state.ready.peek().key)
            callers -= sum(key_split(key) == kind for key in self._waits if key is not None)
        return self._free() + min(callers, self._threads + EXTRA_CALLERS)

    def _withhold_gpus(self) -> None:
        state, are_taken = self.state, any(gpus for _, gpus in self._set_aside.values())
        withheld = state.total_resources.get(GPU_RESOURCE, 0) if are_taken else 0
        if withheld != self._withheld_gpus:
            state.available_resources[GPU_RESOURCE] += self._withheld_gpus - withheld
            self._withheld_gpus = withheld

    def _adjust(self) -> None:
        state, limit = self.state, self._limit()
        self._changed.set()
        self._withhold_gpus()
        stages = {key: task.state for key in self._admitted if (task := state.tasks.get(key))}
        self._admitted = {key for key, stage in stages.items() if stage == "waiting"}
        ready = sum(stage in ("ready", "constrained") for stage in stages.values())
        state.nthreads = max(limit, len(state.executing) + ready)  # they are first in line
        has_room = state.nthreads > len(state.executing)
        if state.running and has_room and (state.ready or state.constrained):
            super().handle_stimulus(UnpauseEvent(stimulus_id="mpicluster-cores"))
        state.nthreads = limit
        pool: Any = self.executors["default"]
        pool._max_workers = max(pool._max_workers, len(state.executing))


def _wants_gpu(task: Any) -> bool:
    return GPU_RESOURCE in (task.resource_restrictions or ())
