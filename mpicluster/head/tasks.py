"""Keeps count of tasks as they change, so that no step of the supervisor has to walk them."""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import TaskState

from ..engine import scheduling
from ..request import pool_resource
from .progress import Progress
from .retried_tasks import hold

_RUNNABLE = frozenset(["no-worker", "queued", "processing"])
#: So many are failed or cancelled in one step, which keeps the step short.
BATCH = 2000
Hook = Callable[[TaskState, str], None]


class TaskWatch(SchedulerPlugin):
    name = "mpicluster"

    def __init__(
        self,
        scheduler: Scheduler,
        pools: Iterable[str],
        on_workers: Callable[[str], None],
        on_error: Callable[[TaskState], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._scheduler = scheduler
        self._on_workers, self._on_error, self._on_fault = on_workers, on_error, on_fault
        self._runnable: dict[str, set[Key]] = {pool_resource(pool): set() for pool in pools}
        self.progress = Progress()
        #: Called on every transition.
        self.hooks: list[Hook] = []

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        try:
            self._on_workers(worker)
        except Exception as error:
            self._on_fault(error)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.add_worker(scheduler, worker)

    def restart(self, scheduler: Scheduler) -> None:
        self.progress.unfinished = 0
        for keys in self._runnable.values():
            keys.clear()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        try:
            self.progress.count(task := self._scheduler.tasks[key], start, finish)
            self._note(task, finish)
        except Exception as error:
            self._on_fault(error)

    def _note(self, task: TaskState, finish: str) -> None:
        key = task.key
        if task.resource_restrictions:
            for resource in task.resource_restrictions.keys() & self._runnable.keys():
                keys = self._runnable[resource]
                keys.add(key) if finish in _RUNNABLE else keys.discard(key)
        if finish == "erred":
            self._on_error(task)
        for hook in self.hooks:
            hook(task, finish)

    def runnable(self) -> int:
        """A task that waits for inputs has an ancestor among these."""
        scheduler = self._scheduler
        running = sum(len(worker.processing) for worker in scheduler.workers.values())
        return running + len(scheduler.queued) + len(scheduler.unrunnable)

    def for_pool(self, pool: str) -> int:
        return len(self._runnable[pool_resource(pool)])

    def for_any_pool(self, runnable: int) -> int:
        return runnable - sum(map(len, self._runnable.values()))

    def _some(self, pool: str | None) -> list[Key]:
        if pool is not None:
            return list(islice(self._runnable[pool_resource(pool)], BATCH))
        waiting = chain(self._scheduler.unrunnable, self._scheduler.queued)
        return [task.key for task in islice(waiting, BATCH)]

    def fail(self, pool: str | None, error_for: Callable[[Key], Exception]) -> None:
        """Some of the tasks that wait for this pool; with None, for any."""
        for key in self._some(pool):
            task = self._scheduler.tasks.get(key)
            if task and task.state == "processing":
                hold(task)
                scheduling.reschedule(self._scheduler, key)
                scheduling.restrict(task, None)
            if task and task.state in ("no-worker", "queued"):
                scheduling.fail_task(self._scheduler, key, error_for(key))

    def cancel(self, pool: str | None, why: str) -> None:
        """The same, but cancels their futures, and those of all tasks that need them."""
        scheduler = self._scheduler
        doomed = {scheduler.tasks[key] for key in self._some(pool) if key in scheduler.tasks}
        unvisited = list(doomed)
        while unvisited:
            waiters = (unvisited.pop().waiters or set()) - doomed
            doomed |= waiters
            unvisited += waiters
        wanted: dict[str, list[Key]] = {}
        for task in doomed:
            for client in task.who_wants or ():
                wanted.setdefault(client.client_key, []).append(task.key)
        for client_key, keys in wanted.items():
            message = {"op": "cancelled-keys", "keys": keys, "reason": "pool-stopped", "msg": why}
            scheduler.client_send(client_key, message)
            scheduler.client_releases_keys(keys, client_key, "mpicluster-cancel")
