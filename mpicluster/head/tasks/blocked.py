"""The tasks that wait, but that no job of the cluster could run. They are no work: no job is kept
or bought for them."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Protocol

from distributed import Scheduler
from distributed.scheduler import TaskState

from ...engine import scheduling
from .needs_table import NeedsTable, asked_by


class Offer(Protocol):
    """What a pool can give."""

    resources: Mapping[str, float] | None

    @property
    def can_have_workers(self) -> bool: ...


class BlockedTasks:
    def __init__(self, scheduler: Scheduler, table: NeedsTable, pools: Mapping[str, Offer]) -> None:
        self._scheduler, self._table, self._pools = scheduler, table, pools
        #: The tasks with no worker, by what their user has asked of one.
        self._alike: dict[Hashable, set[TaskState]] = {}
        self._kind_of: dict[TaskState, Hashable] = {}

    def transition(self, task: TaskState, state: str) -> None:
        if self._kind_of and (kind := self._kind_of.pop(task, None)):
            self._alike[kind].discard(task)
            if not self._alike[kind]:
                del self._alike[kind]
        if state == "no-worker":
            self._kind_of[task] = kind = (asked_by(task).pool, scheduling.restrictions_of(task))
            self._alike.setdefault(kind, set()).add(task)

    def clear(self) -> None:
        self._alike.clear()
        self._kind_of.clear()

    def groups(self) -> Iterator[tuple[str | None, Collection[TaskState]]]:
        """Each with the pool that its tasks asked for."""
        for tasks in self._alike.values():
            if self._is_blocked(task := next(iter(tasks))):
                yield asked_by(task).pool, tasks
        if not any(pool.can_have_workers for pool in self._pools.values()):
            yield None, self._scheduler.queued

    def _is_blocked(self, task: TaskState) -> bool:
        own = asked_by(task).pool
        pools = [pool for name, pool in self._pools.items() if own in (None, name)]
        offers = [pool.resources for pool in pools if pool.can_have_workers]
        if None in offers:  # what its workers are like is not known yet
            return False
        if not offers:
            return True
        if task.loose_restrictions:
            return False
        needed = (task.resource_restrictions or {}).items()
        if not any(all((o or {}).get(name, 0) >= least for name, least in needed) for o in offers):
            return True
        is_retried = self._table.is_held(task) or self._table.of(task).rung
        return not is_retried and scheduling.is_pinned_to_nobody(self._scheduler, task)
