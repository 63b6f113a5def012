"""Which group each worker is in, whether it may take tasks, and what its loss means for them."""

import time
from collections.abc import Callable, Mapping

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ..engine import handover, scheduling, task_specs
from ..engine.mpi_tasks import TakeBlock
from ..killed import KilledForMemory
from ..net.messages import NOTICES
from ..store.task_log import Unexplained
from .groups.group_jobs import GroupJobs
from .groups.group_state import GroupState, Loss
from .pools.pool import Pool
from .room.reservations import Reservations
from .tasks import announcements, retried_tasks
from .tasks.history import Place, TaskHistory
from .tasks.long_tasks import LongTasks, running_for


class Workers:
    def __init__(
        self,
        scheduler: Scheduler,
        group_jobs: GroupJobs,
        pools: Mapping[str, Pool],
        reservations: Reservations,
        long_tasks: LongTasks,
        history: TaskHistory,
        wake: Callable[[], None],
    ) -> None:
        self._scheduler, self._group_jobs, self._pools = scheduler, group_jobs, pools
        self._reservations, self._long = reservations, long_tasks
        self._history, self._wake = history, wake
        self._group_of: dict[str, GroupState] = {}
        self._announced: set[str] = set()
        self._is_halted = False
        #: A task has asked for the end, so nothing that is lost from now on is retried.
        self.is_stopping = False

    def _pool_of(self, group: GroupState) -> Pool:
        return self._pools[str(group.launch.pool)]

    def update(self, address: str) -> None:
        """Note that a worker has joined or left."""
        if worker := self._scheduler.workers.get(address):
            if group := self._group_jobs.group_of(worker):
                self._group_of[address] = group
                group.workers[address] = worker
                self._history.places[address] = Place(group.number, group.host_of(worker))
                self._pool_of(group).resources = worker.resources
                self._reservations.add_worker(group, worker)
                self._long.admit(group, worker)
                for text in set(worker.extra.get(NOTICES, ())) - self._announced:
                    self._announced.add(text)
                    self._group_jobs.announce(text)
            if self.is_fenced(worker):
                handover.fence(self._scheduler, [worker])
        elif group := self._group_of.pop(address, None):
            del group.workers[address], self._history.places[address]
            self._reservations.lose_worker(address)
        self._wake()

    def most_memory_of(self, worker: WorkerState) -> int:
        group = self._group_of.get(worker.address)
        return group.memory_of_workers(worker) if group else int(worker.memory_limit)

    def is_fenced(self, worker: WorkerState) -> bool:
        group = self._group_of.get(worker.address)
        return self._is_halted or self._group_jobs.is_closed or bool(group and group.is_fenced)

    def halt(self) -> None:
        """Let no task start any more."""
        if not self._is_halted:
            self._is_halted = self._reservations.assigner.is_halted = True
            workers = list(self._scheduler.workers.values())
            handover.fence(self._scheduler, workers)
            self._group_jobs.spawn(handover.drain(self._scheduler, workers))

    def take_subtasks(self) -> None:
        """Undoes the halt, as only those can be placed now."""
        self._is_halted = False
        workers = [w for w in self._scheduler.workers.values() if not self.is_fenced(w)]
        handover.resume(self._scheduler, workers)

    def count_assignment(self, task: TaskState, state: str) -> None:
        worker = task.processing_on if state == "processing" else None
        if isinstance(task.run_spec, TakeBlock):  # it is only the end of its Collective
            return
        if worker and (group := self._group_of.get(worker.address)):
            group.assigned += 1
            self._pool_of(group).check_budget(group)

    def hand_back(self, key: Key, seconds: float, worker: str) -> None:
        """Take back a task for which its worker has too little time left."""
        task, group = self._scheduler.tasks.get(key), self._group_of.get(worker)
        if task and group:
            retried = self._pool_of(group).retried_tasks
            rung = group.rung if key in retried else 0
            if key in retried:
                retried.discard(key)
            self._long.hand_back(group, task, seconds, rung)

    def hear_program_killed(self, key: Key, worker: str) -> str | None:
        """The kernel has killed a program of that task for memory. Returns the cause to raise, or
        None if the task is to run again."""
        task, group = self._scheduler.tasks.get(key), self._group_of.get(worker)
        if task is None or group is None:
            return None
        if self._pool_of(group).retry_for_memory(group, worker, task):
            self._history.cut_short(task, "the kernel killed its program for memory")
            return None
        cause = announcements.program_out_of_memory(group.launch, task_specs.name(task))
        if not group.killed_for_memory:
            self._group_jobs.announce(cause)
        group.killed_for_memory.add("")
        return cause

    def note_leaving(self, worker: WorkerState) -> None:
        """Record what is lost with a worker that is about to be removed."""
        group = self._group_of.get(worker.address)
        running = self._reservations.with_ranks_on(worker)
        if not (group and group.is_draining):
            running += retried_tasks.probably_started(worker, worker.nthreads)
        self._history.lose_worker(worker, running, _why_leaving(group, worker))
        if group and not (self._group_jobs.is_closed or self.is_stopping):
            keys = [
                repr(t.key) for t in worker.has_what if not t.run_spec and t.who_has == {worker}
            ]
            if keys:
                self._group_jobs.announce(announcements.lost_data(group.launch, keys))

    def recipients(self) -> list[WorkerState]:
        groups = [group for pool in self._pools.values() for group in pool.staying()]
        groups += [group for group in self._group_jobs.groups.values() if group.launch.holds_head]
        return list({worker: None for group in groups for worker in group.workers.values()})

    def takes_over_loss(self, worker: WorkerState) -> bool:
        """A worker is about to be removed. If true, Dask is not to count it against its tasks."""
        group = self._group_of.get(worker.address)
        if self._group_jobs.is_closed or self.is_stopping or (group and group.released_at):
            return True
        if group and group.is_cut:
            self._long.cut_short(group, running_for([worker]))
            return True
        if group and group.is_suspended:  # Dask's worker-ttl has passed, through no task's fault
            return True
        if group is None or worker.status in (Status.closing, Status.closed):
            return False
        with_ranks = self._reservations.with_ranks_on(worker)
        pool, running = self._pool_of(group), retried_tasks.running_on(worker) + with_ranks
        keys = [task.key for task in running]
        suspects = worker.processing.intersection(running) - self._reservations.waiting_on(worker)
        charged = [] if pool.request.max_retries else [task.key for task in suspects]
        loss = Loss(
            worker=worker.address,
            at=time.monotonic(),
            limit=group.memory_of_workers(worker),
            tasks=keys,
            charged=charged,
            running=running_for([worker]),
        )
        group.losses.append(loss)
        if pool.request.max_retries:
            for task in running:
                pool.retried_tasks.add(task)
            pool.retried_tasks.add_lost_results(worker)
            return True
        for task in with_ranks:
            scheduling.count_deaths(task, +1)
        for task in worker.processing - suspects:  # Dask is about to count it against all
            scheduling.count_deaths(task, -1)
        # The Nanny's word on this death may still be on its way, but not that on the earlier ones.
        if worker.address in group.killed_for_memory or pool.out_of_memory_tasks.intersection(keys):
            names = [task_specs.name(task) for task in retried_tasks.in_workers_memory(running)]
            cause = announcements.worker_out_of_memory(group.launch, loss.limit, names)
            self._fail_before_dask_does(worker, cause)
        return False

    def _fail_before_dask_does(self, worker: WorkerState, cause: str) -> None:
        allowed = self._scheduler.allowed_failures
        doomed = [task for task in worker.processing if scheduling.count_deaths(task) >= allowed]
        for task in doomed:
            error = KilledForMemory(task.key, worker.clean(), allowed, cause)
            scheduling.fail_task(self._scheduler, task.key, error)


def _why_leaving(group: GroupState | None, worker: WorkerState) -> str:
    if group is None:
        return Unexplained.WORKER_LOST
    if worker.address in group.killed_for_memory:
        return "its worker ran out of memory"
    if group.is_cut:
        return f"{group.launch} reached its walltime"
    if group.released_at:
        return f"{group.launch} was given back"
    return Unexplained.JOB_LOST if group.silent_since else Unexplained.WORKER_LOST
