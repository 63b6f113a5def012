"""The tasks that were running when one pool lost workers. They wait for the larger rung, and run
first on it. On the last attempt they run one at a time, so that only the guilty one fails."""

import heapq
from collections.abc import Iterable

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from ...engine import scheduling
from .needs_table import NeedsTable, asked_by


def probably_started(worker: WorkerState, number: int) -> list[TaskState]:
    """Heartbeats come too seldom for a task that kills its worker at once. A worker takes its
    tasks by priority."""
    ordinary = (task for task in worker.processing if task not in worker.long_running)
    return heapq.nsmallest(number, ordinary, key=lambda task: task.priority or ())


def running_on(worker: WorkerState) -> list[TaskState]:
    """Return the tasks that may be running: one more than it has threads, as news lags."""
    first = probably_started(worker, worker.nthreads + 1)
    heard = [
        task for task in (*worker.executing, *worker.long_running) if task in worker.processing
    ]
    return list(dict.fromkeys([*heard, *first]))


def in_workers_memory(tasks: Iterable[TaskState]) -> list[TaskState]:
    """Leave out those that have processes of their own."""
    return [task for task in tasks if not asked_by(task).shape]


class RetriedTasks:
    def __init__(self, scheduler: Scheduler, table: NeedsTable, pool: str) -> None:
        self._scheduler, self._table, self._pool = scheduler, table, pool
        #: In the order in which they were lost.
        self._keys: dict[Key, None] = {}
        #: All that have been retried, and that the scheduler may still know.
        self._former: set[Key] = set()
        self._alone: Key | None = None
        self._doomed: dict[Key, Exception] = {}
        self._has_spared = False

    def __contains__(self, key: Key) -> bool:
        return key in self._keys

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, task: TaskState) -> None:
        self._keys[task.key] = None
        self._former.add(task.key)
        self._table.hold(task)
        scheduling.go_first(task)

    def add_lost_results(self, worker: WorkerState) -> None:
        """Computed again on a small rung, a large task would kill the group that holds the next
        one's result, and the two could take turns for ever."""
        tasks = self._scheduler.tasks
        self._former = {key for key in self._former if key in tasks}
        for key in list(self._former):
            if tasks[key].who_has == {worker}:
                self.add(tasks[key])

    def discard(self, key: Key) -> None:
        self._keys.pop(key, None)
        self._doomed.pop(key, None)
        task = self._scheduler.tasks.get(key)
        if task and task.state not in ("memory", "erred"):
            self._table.hold(task, False)
            self._table.require_rung(task, self._pool, 0)

    def are_waiting(self) -> bool:
        tasks = self._scheduler.tasks
        return any(
            key not in self._doomed and key in tasks and tasks[key].state != "processing"
            for key in self._keys
        )

    def blame(self, lost: list[Key]) -> list[Key]:
        """Return the lost tasks to blame. The first time that there are several, none is."""
        lost = [key for key in lost if key in self._keys]
        if self._alone in lost:
            lost = [self._alone]
        elif len(lost) > 1 and not self._has_spared:
            self._has_spared = True
            return []
        self._has_spared = False
        return lost

    def fail_when_ready(self, key: Key, error: Exception) -> None:
        """Fail the task as soon as it can be: its inputs may have to be computed again first."""
        self._doomed[key] = error

    def release(self, rung: int, *, one_at_a_time: bool = False) -> None:
        """Let them run on this rung; on the first, they are ordinary tasks again."""
        self._drop_ended()
        free = [self._scheduler.tasks[key] for key in self._keys if key not in self._doomed]
        if not one_at_a_time:
            self._alone = None
        elif self._alone not in self._keys or self._alone in self._doomed:
            # One whose inputs are missing may be waiting for another of them.
            self._alone = next((task.key for task in free if task.state != "waiting"), None)
        for task in free:
            if rung == 0:
                self.discard(task.key)
            else:
                self._table.hold(task, one_at_a_time and task.key != self._alone)
                self._table.require_rung(task, self._pool, rung)
        scheduling.start(self._scheduler, free)

    def _drop_ended(self) -> None:
        for key in list(self._keys):
            task = self._scheduler.tasks.get(key)
            if task is None or task.state in ("memory", "erred", "released"):
                self.discard(key)
            elif key in self._doomed and task.state == "no-worker":
                scheduling.fail_task(self._scheduler, key, self._doomed[key])
