"""How much work each pool has: the tasks that it could run now, and that somebody still awaits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distributed.scheduler import TaskState

from .tasks.blocked import Waiting
from .tasks.needs_table import asked_by
from .tasks.task_watch import RUNNABLE, TaskWatch


class OfPool(NamedTuple):
    #: Those that can run in no other pool, and all.
    own: int
    all: int
    #: Dask's adaptive target also counts tasks that are none of these.
    is_target_too_high: bool


class Work:
    def __init__(
        self,
        watch: TaskWatch,
        pools: Iterable[str],
        waiting: Sequence[Waiting],
        only: set[TaskState] | None,
        scatters: int,
    ) -> None:
        """With `only`, the other tasks do not count. A `scatter` needs a worker as a task does."""
        self._is_narrowed = only is not None
        #: By the pool that they have asked for.
        self._runnable = Counter[str | None]()
        if only is None:
            self._runnable.update({pool: watch.for_pool(pool) for pool in pools})
            self._runnable[None] = watch.runnable() - self._runnable.total()
        else:
            self._runnable.update(asked_by(task).pool for task in only if task.state in RUNNABLE)
        self._runnable[None] += scatters
        self._waiting = [
            (alike, len(alike.tasks) if only is None else len(only.intersection(alike.tasks)))
            for alike in waiting
        ]
        #: Those that no pool could run, and those that one could.
        self.blocked = sum(tasks for alike, tasks in self._waiting if not alike.able)
        self.total = self._runnable.total() - self.blocked

    @property
    def has_any_for_any_pool(self) -> bool:
        return self._runnable[None] > 0

    def of_pool(self, name: str) -> OfPool:
        unable = Counter[str | None]()
        for alike, tasks in self._waiting:
            if name not in alike.able:
                unable[alike.pool] += tasks
        own = self._runnable[name] - unable[name]
        anywhere = self._runnable[None] - unable[None]
        return OfPool(own, own + anywhere, self._is_narrowed or unable[None] > 0)
