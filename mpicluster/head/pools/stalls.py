"""Says why, when work makes no progress."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState

from ...base.units import count
from ...engine.task_specs import name
from ...jobs.tracker import NOTABLE_SILENCE
from ..groups.group_state import GroupState
from ..groups.policy_records import Phase
from ..tasks.needs_table import asked_by
from .pool import Pool

CHECK_SECONDS = 2.0
#: Tasks wait so long, with none running and no job on its way, before we say why.
STALL_SECONDS = 30.0


def _lacking_resource(task: TaskState, pools: Sequence[Pool]) -> str | None:
    """Return, as `name=amount`, one that the task needs and that all pools are known to lack."""
    offers = [pool.resources for pool in pools]
    for resource, amount in (task.resource_restrictions or {}).items():
        if all(offer is not None and offer.get(resource, 0) < amount for offer in offers):
            return f"{resource}={amount}"
    return None


class StallWatch:
    def __init__(
        self, scheduler: Scheduler, pools: Mapping[str, Pool], announce: Callable[[str], None]
    ) -> None:
        self._scheduler, self._pools, self._announce = scheduler, pools, announce
        self._checked_at = self._progress_at = time.monotonic()
        self._transitions = 0
        self._told_of_workers: set[str] = set()
        self._stall: str | None = None
        self.trouble: str | None = None

    def step(self, now: float, runnable: int) -> None:
        if now - self._checked_at < CHECK_SECONDS:
            return
        self._checked_at = now
        groups = [group for pool in self._pools.values() for group in pool.groups.values()]
        silences = [text for group in groups if (text := self._silence(group))]
        scheduler = self._scheduler
        if (
            not runnable
            or scheduler.transition_counter != self._transitions
            or any(group.phase is not Phase.RUNNING for group in groups)
            or any(
                w.processing and w.status is not Status.paused for w in scheduler.workers.values()
            )
        ):
            self._progress_at, self._transitions = now, scheduler.transition_counter
            self._stall = None
        elif now - self._progress_at > STALL_SECONDS and not self._stall:
            task = next(chain(scheduler.unrunnable, scheduler.queued), None)
            self._stall = f"{count(runnable, 'task')} cannot start: {self._why_not(task)}"
            self._announce(self._stall)
        self.trouble = next(iter(silences), self._stall)

    def _silence(self, group: GroupState) -> str | None:
        long_ago = time.time() - NOTABLE_SILENCE
        silent = [worker for worker in group.workers.values() if worker.last_seen < long_ago]
        if not silent or group.is_cut:
            return None
        names = ", ".join(str(worker.name) for worker in silent[:3])
        if len(silent) > 3:
            names += ", ..."
        running = [f" while running {name(task)}" for w in silent for task in w.executing]
        text = (
            f"{count(len(silent), 'worker')} of {group.launch} ({names}) fell silent"
            f"{''.join(running[:1])}: frozen, cut off, or in a call that holds Python's GIL"
        )
        if group.is_suspended:
            text = f"{group.launch} is suspended"
        addresses = [worker.address for worker in silent]
        if not self._told_of_workers.issuperset(addresses):
            self._told_of_workers.update(addresses)
            self._announce(f"{text}. After Dask's worker-ttl, the tasks go to other workers.")
        return text

    def _why_not(self, task: TaskState | None) -> str:
        own = [pool for pool in self._pools.values() if task and asked_by(task).pool == pool.name]
        pools = own or list(self._pools.values())
        if task and (lack := _lacking_resource(task, pools)):
            return f"{name(task)} needs the resource {lack}, which no worker has"
        groups = [g for pool in pools for g in pool.groups.values() if not g.is_draining]
        workers = [worker for group in groups for worker in group.workers.values()]
        if not workers:
            where = f"pool {own[0].name}" if own else "the cluster"
            if groups:
                return f"the workers of {where} have not come back; see cluster.logs()"
            return f"{where} has no nodes for tasks; ask for some with scale() or adapt()"
        if task and (shape := asked_by(task).shape):
            empty = [pool.name for pool in pools if not pool.can_have_workers]
            if empty:
                return f"{name(task)} needs {shape}; ask for nodes of pool {empty[0]} with scale()"
        if all(worker.status is Status.paused for worker in workers):
            return "all workers are paused, as their memory is full"
        places = (task.worker_restrictions or task.host_restrictions) if task else None
        if task and places and any(worker.status is Status.running for worker in workers):
            shown = ", ".join(sorted(map(str, places))[:3])
            return f"{name(task)} may only run on {shown}, which takes no tasks"
        states = ", ".join(sorted({worker.status.name for worker in workers}))
        return f"no worker takes them (the workers are {states})"
