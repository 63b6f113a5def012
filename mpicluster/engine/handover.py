"""Takes workers out of service without losing work."""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from . import scheduling

_STIMULUS = "mpicluster-handover"
#: Results are moved in batches, so that neither a recipient nor the scheduler is swamped.
BATCH_KEYS, BATCH_BYTES = 2000, 2**28


def fence(scheduler: Scheduler, workers: Iterable[WorkerState]) -> None:
    """Give these workers no more tasks. They finish those that they have."""
    for worker in workers:
        if worker.status is Status.running:
            scheduler.handle_worker_status_change(Status.closing_gracefully, worker, _STIMULUS)


def unfence(scheduler: Scheduler, workers: Iterable[WorkerState]) -> None:
    """Give them tasks again, all at once, or the first would get every waiting task."""
    fenced = [worker for worker in workers if worker.status is Status.closing_gracefully]
    for worker in fenced[1:]:
        worker.status = Status.running
        scheduler.running.add(worker)
        scheduler.check_idle_saturated(worker)
    for worker in fenced[:1]:
        scheduler.handle_worker_status_change(Status.running, worker, _STIMULUS)


def resume(scheduler: Scheduler, workers: Collection[WorkerState]) -> None:
    """Undoes a drain, of which the workers know too."""
    for worker in workers:
        order = {"op": "worker-status-change", "status": "running", "stimulus_id": _STIMULUS}
        scheduler.worker_send(worker.address, order)
    unfence(scheduler, workers)


async def drain(scheduler: Scheduler, workers: Iterable[WorkerState]) -> None:
    """Have fenced workers hand back the tasks that they have not started."""

    async def drain_one(worker: WorkerState) -> None:
        with suppress(OSError):  # it has died, which hands everything back
            for key in await scheduler.rpc(worker.address).mpicluster_drain():
                scheduling.reschedule(scheduler, key, worker.address)

    await asyncio.gather(*(drain_one(worker) for worker in workers if worker.processing))


def take_off_queue(scheduler: Scheduler, tasks: Iterable[TaskState]) -> None:
    """Take the tasks off Dask's queue, so that they are placed one by one."""
    queued = [task.key for task in tasks if task.state == "queued"]
    scheduler.transitions(dict.fromkeys(queued, "released"), _STIMULUS)


def _only_on(leaving: Collection[WorkerState]) -> dict[Key, tuple[int, list[str]]]:
    batch: dict[Key, tuple[int, list[str]]] = {}
    size = 0
    for worker in leaving:
        for task in worker.has_what:
            holders = task.who_has or ()
            if task.key not in batch and all(holder in leaving for holder in holders):
                batch[task.key] = task.get_nbytes(), [holder.address for holder in holders]
                size += task.get_nbytes()
                if len(batch) >= BATCH_KEYS or size >= BATCH_BYTES * len(leaving):
                    return batch
    return batch


async def move_results(
    scheduler: Scheduler,
    workers: Iterable[WorkerState],
    recipients: Callable[[], list[WorkerState]],
) -> bool:
    """Whether every result now has a copy elsewhere.

    Dask's own retirement only uses recipients that take tasks, which a successor may no longer do.
    """
    leaving = set(workers)
    if any(worker.actors for worker in leaving):
        return False
    while batch := _only_on(leaving):
        loads = [(worker.nbytes, worker.address) for worker in recipients()]
        if not loads:
            return False
        heapq.heapify(loads)
        plan: dict[str, dict[Key, list[str]]] = defaultdict(dict)
        for key, (size, holders) in batch.items():
            load, address = loads[0]
            plan[address][key] = holders
            heapq.heapreplace(loads, (load + size, address))
        failures = await asyncio.gather(*(scheduler.gather_on_worker(*to) for to in plan.items()))
        if sum(map(len, failures)) == len(batch):
            return False
        for key in batch.keys() - set().union(*failures):
            # Forgotten here, so that the next batch need not look at it again.
            task = scheduler.tasks.get(key)
            if task and task.who_has and not task.who_has <= leaving:
                for holder in task.who_has & leaving:
                    scheduler.request_remove_replicas(holder.address, [key], stimulus_id=_STIMULUS)
    return True
