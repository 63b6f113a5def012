"""The tasks that were running when one pool lost workers. They wait for the larger rung, and run
first on it. On the last attempt they run one at a time, so that only the guilty one fails."""

import heapq
import math
from collections.abc import Iterable

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from ..engine import scheduling

NOWHERE = frozenset(["mpicluster-held"])


def running_on(worker: WorkerState) -> list[TaskState]:
    """A guess: heartbeats come too seldom for a task that kills its worker at once. A worker
    takes its tasks by priority, and the end of the first may not have reached us."""
    ordinary = (task for task in worker.processing if task not in worker.long_running)
    first = heapq.nsmallest(worker.nthreads + 1, ordinary, key=lambda task: task.priority or ())
    heard = [
        task for task in (*worker.executing, *worker.long_running) if task in worker.processing
    ]
    return list(dict.fromkeys([*heard, *first]))


def hold(task: TaskState) -> None:
    scheduling.restrict(task, set(NOWHERE))


def go_first(task: TaskState) -> None:
    if task.priority and task.state != "queued":  # which is a heap
        task.priority = (-math.inf, *task.priority[1:])


class RetriedTasks:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: Each with the user's own restriction, which it gets back.
        self._tasks: dict[Key, set[str] | None] = {}
        #: All that have been retried, and that the scheduler may still know.
        self._former: set[Key] = set()
        self._alone: Key | None = None
        self._doomed: dict[Key, Exception] = {}
        self._has_spared = False

    def __contains__(self, key: Key) -> bool:
        return key in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, task: TaskState) -> None:
        self._tasks.setdefault(task.key, scheduling.users_restriction(task))
        self._former.add(task.key)
        hold(task)
        go_first(task)

    def add_lost_results(self, worker: WorkerState) -> None:
        """Computed again on a small rung, a large task would kill the group that holds the next
        one's result, and the two could take turns for ever."""
        self._former.intersection_update([k for k in self._former if k in self._scheduler.tasks])
        for task in map(self._scheduler.tasks.__getitem__, list(self._former)):
            if task.who_has == {worker}:
                self.add(task)

    def discard(self, key: Key) -> None:
        own = self._tasks.pop(key, None)
        self._doomed.pop(key, None)
        if task := self._scheduler.tasks.get(key):
            scheduling.restrict(task, own)

    def are_waiting(self) -> bool:
        tasks = self._scheduler.tasks
        return any(
            key not in self._doomed and key in tasks and tasks[key].state != "processing"
            for key in self._tasks
        )

    def blame(self, lost: list[Key]) -> list[Key]:
        """Of several tasks that have not had their turn alone, none is blamed the first time."""
        lost = [key for key in lost if key in self._tasks]
        if self._alone in lost:
            lost = [self._alone]
        elif len(lost) > 1 and not self._has_spared:
            self._has_spared = True
            return []
        self._has_spared = False
        return lost

    def fail_when_ready(self, key: Key, error: Exception) -> None:
        """It fails as soon as it can: its inputs may have to be computed again first."""
        self._doomed[key] = error

    def place(self, workers: Iterable[str] | None, *, one_at_a_time: bool = False) -> None:
        """Let them run on these workers only; with None, anywhere."""
        scheduler = self._scheduler
        for key in list(self._tasks):
            task = scheduler.tasks.get(key)
            if task is None or task.state in ("memory", "erred", "released"):
                self.discard(key)
            elif key in self._doomed and task.state == "no-worker":
                scheduling.fail_task(scheduler, key, self._doomed[key])
        free = [key for key in self._tasks if key not in self._doomed]
        if one_at_a_time and self._alone not in free:
            # One whose inputs are missing may be waiting for another of them.
            ready = (key for key in free if scheduler.tasks[key].state != "waiting")
            self._alone = next(ready, None)
        elif not one_at_a_time:
            self._alone = None

        allowed = None if workers is None else set(workers) or set(NOWHERE)
        for key in free:
            task = scheduler.tasks[key]
            if workers is None:
                self.discard(key)
            elif one_at_a_time and key != self._alone:
                hold(task)
            else:
                scheduling.restrict(task, allowed)
        runnable = [key for key in reversed(free) if scheduler.tasks[key].state == "no-worker"]
        scheduler.transitions(dict.fromkeys(runnable, "processing"), "mpicluster-place")
