"""Changes to the scheduler's tasks for which Dask has no public call."""

import pickle
from collections.abc import Iterable
from itertools import islice
from typing import Any

from dask.typing import Key
from distributed import Scheduler, shuffle
from distributed.scheduler import TaskState, WorkerState

from ..request import pool_resource

_BEFORE_SHUFFLE = "shuffle_original_restrictions"


def is_receiving_graph(scheduler: Scheduler) -> bool:
    return bool(getattr(scheduler, "_active_graph_updates", 0))


def users_restriction(task: TaskState) -> set[str] | None:
    """A shuffle puts its own in that place, and names a worker that may be gone by the retry."""
    noted: dict[str, set[str] | None] = task.annotations or {}
    return noted.get(_BEFORE_SHUFFLE, task.worker_restrictions)


def restrict(task: TaskState, workers: set[str] | None) -> None:
    """A shuffle pins its output task only once. Moved off that worker, the task would reschedule
    itself for ever; so ours takes effect when the shuffle lets go."""
    if task.annotations and _BEFORE_SHUFFLE in task.annotations:
        task.annotations[_BEFORE_SHUFFLE] = workers
    else:
        task.worker_restrictions = workers


def restart_shuffle(scheduler: Scheduler, barrier: Key, stimulus_id: str) -> None:
    plugin: Any = scheduler.plugins["shuffle"]
    plugin._restart_shuffle(shuffle._core.id_from_key(barrier), scheduler, stimulus_id=stimulus_id)


def is_shuffle_barrier(key: Key) -> bool:
    return shuffle._core.id_from_key(key) is not None


def reschedule(scheduler: Scheduler, key: Key, worker: str | None = None) -> None:
    if key in scheduler.tasks:
        scheduler._reschedule(key, worker, stimulus_id="mpicluster-reschedule")


def fail_task(scheduler: Scheduler, key: Key, error: Exception) -> None:
    """For a task that is queued, has no worker, or is on a worker that has just died."""
    stimulus = "mpicluster-fail"
    follow_ups = scheduler.transition(
        key,
        "erred",
        stimulus,
        cause=key,
        exception=pickle.dumps(error),
        exception_text=repr(error),
    )
    scheduler.transitions(follow_ups, stimulus)


def is_free_to_move(task: TaskState, ours: set[str]) -> bool:
    is_pinned = task.worker_restrictions and task.worker_restrictions is not ours
    return not (is_pinned or task.host_restrictions or task.loose_restrictions or task.actor)


def offer_waiting_tasks(scheduler: Scheduler, workers: Iterable[WorkerState]) -> None:
    for worker in islice((w for w in workers if w in scheduler.running), 1):
        runnable = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
        scheduler.transitions(runnable, "mpicluster-offer")


def keep_shuffles_in_their_pool(scheduler: Scheduler) -> None:
    """Dask spreads a shuffle's outputs over all workers, whatever resources they need."""
    plugin: Any = scheduler.plugins["shuffle"]
    spread = plugin._calculate_worker_for

    def spread_over_able(spec: Any) -> Any:
        barrier = scheduler.tasks[shuffle._core.barrier_key(spec.id)]
        able = {worker.address for worker in scheduler.running} or set(scheduler.workers)
        needs = {name for task in barrier.dependents for name in task.resource_restrictions or ()}
        having = able.intersection(*(scheduler.resources.get(name, ()) for name in needs))
        for task in () if having else barrier.dependents:  # pinned, they could never run
            task.resource_restrictions = {
                name: amount
                for name, amount in (task.resource_restrictions or {}).items()
                if not name.startswith(pool_resource(""))
            }
        own = barrier.worker_restrictions
        barrier.worker_restrictions = (own and own & (having or able)) or having or able
        try:
            return spread(spec)
        finally:
            barrier.worker_restrictions = own

    plugin._calculate_worker_for = spread_over_able
