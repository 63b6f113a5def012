"""Makes room for MPI tasks in Dask's graphs, scheduler and workers."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dask._task_spec import Task
from dask.typing import Key
from distributed import Worker
from distributed.worker_state_machine import (
    ComputeTaskEvent,
    ExecuteSuccessEvent,
    StateMachineEvent,
    UnpauseEvent,
)

from ..net.reservation_messages import ADMITTED

#: Beyond its cores, so many of a worker's tasks may wait inside an MPI call, each on a thread.
WAITING_CALLS = 32


class _Unfused(Task):
    """The head must be able to recognise it."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


class Collective(_Unfused):
    """Its arguments are blocks, one for each rank. In a cluster it gets only their keys."""

    __slots__ = ()


class TakeBlock(_Unfused):
    """Its arguments are a Collective and a rank. In a cluster it runs where that rank did."""

    __slots__ = ()


class BlockKey(NamedTuple):
    key: Key


class LendingWorker(Worker):
    """Starts fewer tasks while ranks hold its cores. A task that waits for ranks needs none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._lent: dict[str, int] = {}
        self._callers: Counter[Key | None] = Counter()
        self._admitted: set[Key] = set()
        self._waited: dict[Key, float] = {}
        self._changed = asyncio.Event()
        super().__init__(*args, **kwargs)
        self.cores = self.state.nthreads

    async def lend(self, claim: str, cores: int) -> None:
        """Returns once the tasks that were using them have finished."""
        self._lent[claim] = cores
        self._adjust()
        while cores and len(self.state.executing) - self._waiting() > self._free():
            self._changed.clear()
            await self._changed.wait()

    def take_back(self, claim: str) -> None:
        self._lent.pop(claim, None)
        self._adjust()

    def count_caller(self, key: Key | None, change: int) -> None:
        self._callers += Counter({key: change})
        self._adjust()

    @contextmanager
    def uncounted(self, key: Any) -> Iterator[None]:
        """The wait for cores is not part of a task's duration, by which the head judges it."""
        began, was_active = time.monotonic(), key in self.active_keys
        self.active_keys.discard(key)
        try:
            yield
        finally:
            if was_active and (task := self.state.tasks.get(key)) and task.start_time:
                self.active_keys.add(key)
                task.start_time += time.monotonic() - began
                self._waited[key] = self._waited.get(key, 0) + time.monotonic() - began

    async def execute(self, key: Key, *, stimulus_id: str) -> Any:
        outcome = await super().execute(key, stimulus_id=stimulus_id)
        if (waited := self._waited.pop(key, 0)) and isinstance(outcome, ExecuteSuccessEvent):
            outcome.start += waited
        return outcome

    def admission(self, key: Key | None) -> Any:
        task = self.state.tasks.get(key)  # type: ignore[arg-type]
        return task and (task.annotations or {}).get(ADMITTED)

    def handle_stimulus(self, *stims: StateMachineEvent) -> None:
        for stim in stims:
            if isinstance(stim, ComputeTaskEvent) and ADMITTED in stim.annotations:
                self._admitted.add(stim.key)
        super().handle_stimulus(*stims)
        if self._admitted or self._callers or self._lent:
            self._adjust()

    def _free(self) -> int:
        return self.cores - sum(self._lent.values())

    def _waiting(self) -> int:
        """For a caller that is no task's own thread, one task is taken to be waiting."""
        return sum(task.key in self._callers for task in self.state.executing) + (
            None in self._callers
        )

    def _adjust(self) -> None:
        state = self.state
        self._changed.set()
        limit = self._free() + min(self._waiting(), self.cores + WAITING_CALLS)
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
