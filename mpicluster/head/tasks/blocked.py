"""The tasks that wait, but that no job of the cluster could run. They are no work: no job is kept
or bought for them."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import NamedTuple, Protocol

from distributed import Scheduler
from distributed.scheduler import TaskState

from ...engine import scheduling
from .needs_table import NeedsTable, asked_by


class Waiting(NamedTuple):
    #: The one that they have asked for, and those that could run them.
    pool: str | None
    able: Collection[str]
    tasks: Collection[TaskState]


class Offer(Protocol):
    """What a pool can give."""

    resources: Mapping[str, float] | None

    @property
    def can_have_workers(self) -> bool: ...


class BlockedTasks:
    def __init__(
        self,
        scheduler: Scheduler,
        table: NeedsTable,
        pools: Mapping[str, Offer],
        large_enough: Callable[[TaskState], Collection[str] | None],
    ) -> None:
        """`large_enough` gives the pools that could hold a task, or None for all."""
        self._scheduler, self._table, self._pools = scheduler, table, pools
        self._large_enough = large_enough
        #: The tasks with no worker, by what they ask of one.
        self._alike: dict[Hashable, set[TaskState]] = {}
        self._kind_of: dict[TaskState, Hashable] = {}

    def transition(self, task: TaskState, state: str) -> None:
        if self._kind_of and (kind := self._kind_of.pop(task, None)):
            self._alike[kind].discard(task)
            if not self._alike[kind]:
                del self._alike[kind]
        if state == "no-worker":
            kind = self._table.of(task), scheduling.restrictions_of(task)
            self._kind_of[task] = kind
            self._alike.setdefault(kind, set()).add(task)

    def clear(self) -> None:
        self._alike.clear()
        self._kind_of.clear()

    def waiting(self) -> Iterator[Waiting]:
        """Yield the tasks with no worker, and the queued ones, with the pools that could help."""
        for tasks in self._alike.values():
            task = next(iter(tasks))
            yield Waiting(asked_by(task).pool, self._able(task), tasks)
        with_workers = [name for name, pool in self._pools.items() if pool.can_have_workers]
        yield Waiting(None, with_workers, self._scheduler.queued)

    def tasks(self) -> list[TaskState]:
        return [task for alike in self.waiting() if not alike.able for task in alike.tasks]

    @property
    def _has_had_workers(self) -> bool:
        return all(pool.resources is not None for pool in self._pools.values())

    def _able(self, task: TaskState) -> list[str]:
        own, large_enough = asked_by(task).pool, self._large_enough(task)
        is_retried = self._table.is_held(task) or self._table.of(task).rung
        is_strict = self._has_had_workers and not (is_retried or task.loose_restrictions)
        if is_strict and scheduling.is_pinned_to_nobody(self._scheduler, task):
            return []
        return [
            name
            for name, pool in self._pools.items()
            if own in (None, name)
            and (large_enough is None or name in large_enough)
            and pool.can_have_workers
            and _may_have_resources(pool, task)
        ]


def _may_have_resources(pool: Offer, task: TaskState) -> bool:
    if pool.resources is None or task.loose_restrictions:  # not known until a worker has joined
        return True
    needed = (task.resource_restrictions or {}).items()
    return all(pool.resources.get(name, 0) >= least for name, least in needed)
