"""Makes room for MPI tasks in Dask's graphs, scheduler and workers."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any, NamedTuple, Protocol

from dask._task_spec import DataNode, Task
from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import TaskState, WorkerState
from distributed.worker_state_machine import (
    ComputeTaskEvent,
    ExecuteSuccessEvent,
    StateMachineEvent,
    UnpauseEvent,
)

from ..net.cores import ADMITTED

#: Beyond its cores, so many of a worker's tasks may wait inside an MPI call, each on a thread.
WAITING_CALLS = 32
#: So many tasks are moved off a full worker at a time.
_MOVES = 100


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


class Placer(Protocol):
    #: Workers whose cores are all held by MPI tasks.
    full: set[WorkerState]

    def is_placed(self, task: TaskState) -> bool: ...
    def narrow(
        self, task: TaskState, valid: set[WorkerState] | None
    ) -> set[WorkerState] | None: ...
    def admission(self, task: TaskState) -> object: ...


class PlacingScheduler(Scheduler):
    placer: Placer

    def is_rootish(self, ts: TaskState) -> bool:
        return super().is_rootish(ts) and not self.placer.is_placed(ts)

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        return self.placer.narrow(ts, super().valid_workers(ts))

    def decide_worker_non_rootish(self, ts: TaskState) -> WorkerState | None:
        is_held = ts.loose_restrictions and self.placer.is_placed(ts) and not self.valid_workers(ts)
        return None if is_held else super().decide_worker_non_rootish(ts)

    def check_idle_saturated(self, ws: WorkerState, occ: float = -1.0) -> None:
        super().check_idle_saturated(ws, occ)
        if ws in self.placer.full:
            self.idle.pop(ws.address, None)
            self.idle_task_count.discard(ws)

    def _add_to_processing(self, ts: TaskState, ws: WorkerState, stimulus_id: str) -> Any:
        if (admission := self.placer.admission(ts)) is None:
            return super()._add_to_processing(ts, ws, stimulus_id)
        # Dask would refuse a task whose inputs are more than its one worker can hold.
        limit, is_collective = ws.memory_limit, isinstance(ts.run_spec, Collective)
        ws.memory_limit = 0 if is_collective else limit
        outcome = super()._add_to_processing(ts, ws, stimulus_id)
        ws.memory_limit = limit
        for order in outcome[2].get(ws.address, ()):
            if order["op"] == "compute-task":
                order["annotations"] = order["annotations"] | {ADMITTED: admission}
                order["priority"] = (-math.inf, *order["priority"])
            if isinstance(ts.run_spec, Collective):
                keys: Any = {key: DataNode(key, BlockKey(key)) for key in order["who_has"]}
                order.update(who_has={}, nbytes={}, run_spec=ToPickle(ts.run_spec.substitute(keys)))
        return outcome


def allowed_workers(scheduler: Scheduler, task: TaskState) -> set[WorkerState]:
    """By the restrictions of its user, its pool and its ladder."""
    valid = Scheduler.valid_workers(scheduler, task)
    return scheduler.running if valid is None or (task.loose_restrictions and not valid) else valid


def move_unstarted(scheduler: Scheduler, full: Iterable[WorkerState]) -> None:
    """To idle workers. Dask sees no need, as it does not know that the threads are taken."""
    stealing: Any = scheduler.extensions.get("stealing")
    idle = {
        worker for worker in scheduler.idle.values() if len(worker.processing) < worker.nthreads
    }
    turns = cycle(idle)
    for victim in full if stealing and idle else ():
        for task in list(islice(victim.processing, _MOVES)):
            has_started = task in victim.executing or task in victim.long_running
            if not has_started and (able := idle & (scheduler.valid_workers(task) or set())):
                stealing.move_task_request(task, victim, next(w for w in turns if w in able))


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
