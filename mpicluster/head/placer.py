"""The one function that narrows where a task may run, by what it needs."""

from collections.abc import Iterable, Mapping

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from ..engine import dask_scheduler
from ..engine.mpi_tasks import TakeBlock
from ..net.needs import Needs
from .groups.group_state import GroupState
from .pools.pool import Pool
from .room.reservations import Reservations
from .tasks.needs_table import ORDINARY, NeedsTable
from .tasks.subtasks import Subtasks


class Placer:
    def __init__(self, scheduler: Scheduler, table: NeedsTable, pools: Mapping[str, Pool]) -> None:
        self._scheduler, self._table, self._pools = scheduler, table, pools
        self.reservations: Reservations
        self.subtasks = Subtasks(scheduler)

    @property
    def full(self) -> set[WorkerState]:
        return self.reservations.ledger.full

    def takes_queued_tasks(self, worker: WorkerState) -> bool:
        return self.subtasks.allowed is None and worker not in self.full

    def _is_held(self, task: TaskState) -> bool:
        only = self.subtasks.allowed
        return self._table.is_held(task) or (only is not None and task not in only)

    def has_needs(self, task: TaskState) -> bool:
        if self.subtasks.allowed is not None:
            return True
        if isinstance(task.run_spec, TakeBlock) or self._table.is_held(task):
            return True
        return self._table.of(task) != ORDINARY

    def admission(self, task: TaskState) -> object:
        return self.reservations.admission(task)

    def in_pool_of(self, task: TaskState) -> set[WorkerState] | None:
        pool = self._table.of(task).pool
        return None if pool is None else _workers(self._groups(Needs(pool)))

    def narrow(self, task: TaskState, valid: set[WorkerState] | None) -> set[WorkerState] | None:
        """Return those of Dask's `valid` workers where the task may run now. None is all."""
        if self._is_held(task):
            return set()
        needs = self._table.of(task)
        if (reserved := self.reservations.worker_for(task, needs)) is not None:
            return reserved
        if needs != ORDINARY:
            valid = self._able(task, needs, valid)
        if not self.full:
            return valid
        with_room = (self._scheduler.running if valid is None else valid) - self.full
        if with_room:
            return with_room
        return valid

    def allowed(self, task: TaskState) -> set[WorkerState]:
        """Return the workers where room may be reserved for the task."""
        if self._is_held(task) and task.state != "processing":
            return set()
        valid = dask_scheduler.allowed_by_user(self._scheduler, task)
        return self._able(task, self._table.of(task), valid)

    def _able(
        self, task: TaskState, needs: Needs, valid: set[WorkerState] | None
    ) -> set[WorkerState]:
        if needs.rung and task.worker_restrictions:  # those workers are of the job that failed
            valid = dask_scheduler.with_resources(self._scheduler, task)
        running = self._scheduler.running if valid is None else valid
        return running & _workers(self._groups(needs))

    def _groups(self, needs: Needs) -> Iterable[GroupState]:
        for pool in self._pools.values():
            if needs.pool in (None, pool.name):
                yield from (g for g in pool.on_rung(needs.rung) if g.has_time_for(needs.seconds))


def _workers(groups: Iterable[GroupState]) -> set[WorkerState]:
    return {worker for group in groups for worker in group.workers.values()}
