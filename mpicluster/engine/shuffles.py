"""Sees Dask's shuffles through pools, and through a change of workers."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState
from distributed.shuffle._core import barrier_key, id_from_key

RESTARTS = 3
#: Where a shuffle notes a task's own restrictions, as it pins the task to one worker.
PINNED = "shuffle_original_restrictions"
#: How the error begins that a barrier raises for an input from before a restart.
STALE_ERROR = "P2PConsistencyError"


def has_pinned(task: TaskState) -> bool:
    return bool(task.annotations) and PINNED in (task.annotations or ())


def keep_in_their_pool(
    scheduler: Scheduler, in_pool_of: Callable[[TaskState], set[WorkerState] | None]
) -> None:
    """Dask spreads a shuffle's outputs over all workers, whatever those tasks need."""
    plugin: Any = scheduler.plugins["shuffle"]
    spread = plugin._calculate_worker_for

    def spread_over_able(spec: Any) -> Any:
        barrier = scheduler.tasks[barrier_key(spec.id)]
        able = scheduler.running or set(scheduler.workers.values())
        if output := next(iter(barrier.dependents), None):
            able = able & (in_pool_of(output) or set()) or able
            for name in output.resource_restrictions or ():
                able = {worker for worker in able if name in worker.resources} or able
        addresses, own = {worker.address for worker in able}, barrier.worker_restrictions
        barrier.worker_restrictions = addresses & (own or set()) or addresses
        try:
            return spread(spec)
        finally:
            barrier.worker_restrictions = own

    plugin._calculate_worker_for = spread_over_able


class Restarts:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._counts: Counter[Key] = Counter()

    def takes_over_error(self, key: Key, stimulus_id: str, report: Mapping[str, Any]) -> bool:
        """Dask restarts a shuffle when a worker leaves. An input that was just then on its way to
        a successor survives that, and the barrier fails on it. Another restart clears it away."""
        if not str(report.get("exception_text")).startswith(STALE_ERROR):
            return False
        shuffle_id, task = id_from_key(key), self._scheduler.tasks.get(key)
        if shuffle_id is None or self._counts[key] >= RESTARTS:
            return False
        if task is None or task.state != "processing" or task.run_id != report.get("run_id"):
            return False
        self._counts[key] += 1
        plugin: Any = self._scheduler.plugins["shuffle"]
        plugin._restart_shuffle(shuffle_id, self._scheduler, stimulus_id=stimulus_id)
        return True
