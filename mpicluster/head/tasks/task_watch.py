"""Keeps count of tasks as they change, so that no step of the supervisor has to walk them."""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import TaskState

from ...engine import scheduling, task_specs
from ...net.needs import POOL
from .history import TaskHistory
from .needs_table import NeedsTable
from .task_counts import Progress

RUNNABLE = frozenset(["no-worker", "queued", "processing"])
#: So many are failed or cancelled in one step, which keeps the step short.
BATCH = 2000
Hook = Callable[[TaskState, str], None]


class TaskWatch(SchedulerPlugin):
    name = "mpicluster"

    def __init__(
        self,
        scheduler: Scheduler,
        table: NeedsTable,
        history: TaskHistory,
        pools: Iterable[str],
        on_workers: Callable[[str], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._table, self._history = scheduler, table, history
        self._on_workers, self._on_fault = on_workers, on_fault
        self._runnable: dict[str, set[Key]] = {pool: set() for pool in pools}
        self.progress = Progress()
        #: Called on every transition.
        self.hooks: list[Hook] = []
        #: Called when a client submits tasks, and when all tasks are forgotten.
        self.on_graph: list[Callable[[], None]] = []
        self.on_restart: list[Callable[[], None]] = [table.clear]

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        try:
            self._on_workers(worker)
        except Exception as error:
            self._on_fault(error)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.add_worker(scheduler, worker)

    def restart(self, scheduler: Scheduler) -> None:
        self.progress.unfinished = 0
        self._history.end_all("the cluster was restarted")
        for hook in self.on_restart:
            hook()
        for keys in self._runnable.values():
            keys.clear()

    def update_graph(self, scheduler: Scheduler, **kwargs: Any) -> None:
        for hook in self.on_graph:
            hook()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        try:
            task = self._scheduler.tasks[key]
            self.progress.count(task, start, finish)
            self._history.transition(task, start, finish, kwargs)
            self._note(task, finish)
        except Exception as error:
            self._on_fault(error)

    def _note(self, task: TaskState, finish: str) -> None:
        if task.annotations and (pool := task.annotations.get(POOL)) in self._runnable:
            if finish in RUNNABLE:
                self._runnable[pool].add(task.key)
            else:
                self._runnable[pool].discard(task.key)
        self._table.transition(task, finish)
        for hook in self.hooks:
            hook(task, finish)

    def runnable(self) -> int:
        """Count the tasks that run or could. One that waits for inputs has an ancestor here."""
        scheduler = self._scheduler
        running = sum(len(worker.processing) for worker in scheduler.workers.values())
        return running + len(scheduler.queued) + len(scheduler.unrunnable)

    def for_pool(self, pool: str) -> int:
        return len(self._runnable[pool])

    def _some(self, pool: str | None) -> list[Key]:
        if pool is not None:
            return list(islice(self._runnable[pool], BATCH))
        waiting = chain(self._scheduler.unrunnable, self._scheduler.queued)
        return [task.key for task in islice(waiting, BATCH)]

    def fail(self, pool: str | None, error_for: Callable[[str], Exception]) -> None:
        """Fail a batch of the tasks that wait for this pool; with None, for any."""
        for key in self._some(pool):
            task = self._scheduler.tasks.get(key)
            if task and task.state == "processing":
                self._table.hold(task)
                scheduling.reschedule(self._scheduler, key)
            if task and task.state in ("no-worker", "queued"):
                scheduling.fail_task(self._scheduler, key, error_for(task_specs.name(task)))

    def cancel(self, pool: str | None, why: str) -> None:
        """Cancel the futures of such a batch, and those of all tasks that need them."""
        tasks = filter(None, map(self._scheduler.tasks.get, self._some(pool)))
        scheduling.cancel_futures(self._scheduler, tasks, "pool-stopped", why)
