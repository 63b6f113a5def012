"""Gives the reservations that wait their room, where and when they may have it."""

import heapq
import math
import time
from collections.abc import Callable, Mapping

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ...base.units import MIB
from ...engine import scheduling
from ...engine.mpi_tasks import Collective
from ...net.needs import Shape
from ...net.reservation_messages import Assignment
from ..groups import policy
from ..groups.group_state import CLOCK_SLACK, GroupState
from ..groups.placement import Parts, Request, Round
from ..groups.policy_records import Leave, Phase
from ..pools.pool import Pool
from . import capacity
from .learnt_rungs import LearntRungs
from .ledger import Ledger
from .queues import Queue, Reservation

#: So many kinds of reservation are looked at in one round.
LOOK_AHEAD = 32
#: A task with so large an input runs beside it, if there is room.
_LARGE_INPUT = MIB


def timeout_of(shape: Shape) -> float:
    return shape.timeout[0] if shape.timeout and shape.timeout[0] < math.inf else 0


def has_time(group: GroupState, shape: Shape) -> bool:
    """Return whether the group outlasts the task's timeout, or no later job surely would."""
    seconds = timeout_of(shape)
    return group.has_time_for(seconds) or seconds + CLOCK_SLACK > group.successors_longest


class Assigner:
    def __init__(
        self,
        scheduler: Scheduler,
        pools: Mapping[str, Pool],
        ledger: Ledger,
        allowed: Callable[[TaskState], set[WorkerState]],
        hand_back: Callable[[GroupState, TaskState, float, int], None],
    ) -> None:
        self._scheduler, self._pools, self._ledger = scheduler, pools, ledger
        self._allowed, self._hand_back = allowed, hand_back
        self.learnt = LearntRungs()
        #: The cluster is ending, and only the tasks that have started go on.
        self.is_halted = False

    def shape_of(self, queue: Queue) -> Shape:
        return self.learnt.apply(queue.kind.name, queue.kind.shape)

    def _load(self, address: str) -> int | None:
        worker = self._scheduler.workers[address]
        if worker.status is Status.paused:
            return None
        tasks = len(worker.processing) - len(worker.long_running) - self._ledger.callers[address]
        return math.ceil(max(0, tasks) * self._ledger.cores[address] / worker.nthreads)

    def assign(self) -> list[Reservation]:
        groups = {
            group.number: group
            for pool in self._pools.values()
            for group in pool.groups.values()
            if group.phase is Phase.RUNNING and not group.released_at and not group.losses
        }
        nodes = {number: list(group.nodes.values()) for number, group in groups.items()}
        if not any(node.free.cores for own in nodes.values() for node in own):
            return []
        placing, assigned = Round(nodes, self._load), []
        firsts = ((queue.first.turn, queue) for queue in self._ledger.queues)
        turns = heapq.nsmallest(LOOK_AHEAD, firsts)
        while turns:
            _, queue = heapq.heappop(turns)
            reservation, shape = queue.first, self.shape_of(queue)
            if self.send_back_if_late(queue):
                continue
            able, allowed = self._able(queue, shape, groups)
            has_predecessor = any(self._ledger.shapes[group, shape] for group in able)
            request = Request(
                shape,
                reservation.turn,
                groups=[group.number for group in able],
                holders=_holders(reservation.task, shape),
                has_predecessor=has_predecessor,
            )
            if found := placing.place(request):
                number, parts = found
                self._give(reservation, shape, group=groups[number], parts=parts, allowed=allowed)
                assigned.append(reservation)
                if queue.waiting:
                    heapq.heappush(turns, (queue.first.turn, queue))
        return assigned

    def _able(
        self, queue: Queue, shape: Shape, groups: Mapping[int, GroupState]
    ) -> tuple[list[GroupState], set[WorkerState]]:
        """The groups for its ranks, the best first; and the workers that may take its task."""
        task, origin = queue.first.task, queue.kind.origin
        allowed = self._allowed(task) if task else self._scheduler.running
        able = [g for g in groups.values() if not allowed.isdisjoint(g.workers.values())]
        if origin and not capacity.group_holds(origin, shape):
            pool = queue.kind.needs.pool
            able = [g for g in groups.values() if pool in (None, g.launch.pool)]
            able = [g for g in able if not g.is_fenced]
        elif origin and origin.deadline - time.monotonic() < policy.lead_time(
            origin.launch.job.walltime
        ):
            able = []  # they would be ended with their task
        holders = _holders(task, shape)
        able = [group for group in able if group is not origin and has_time(group, shape)]
        able.sort(key=lambda g: (-sum(holder in g.workers for holder in holders), g.rung))
        # A task that has started may finish, even in a group that takes no more.
        if origin and origin.number in groups:
            able.insert(0, origin)
        return able, allowed

    def send_back_if_late(self, queue: Queue) -> bool:
        """A task that waits in its first call goes to a successor whenever a bare call would."""
        origin, task = queue.kind.origin, queue.first.task
        if not (origin and task) or queue.kind.has_called or self.is_halted:
            return False
        if scheduling.is_pinned(task):
            return False
        shape, seconds = self.shape_of(queue), float(task.prefix.duration_average)
        if not has_time(origin, shape):
            seconds = max(seconds, timeout_of(shape))
        is_late = seconds > 1 and not origin.has_time_for(max(0.1, seconds - CLOCK_SLACK))
        why = self._pools[str(origin.launch.pool)].history.leaving.get(origin.number)
        if not (is_late or (origin.is_draining and why in (Leave.EXPIRING, Leave.REPLACED))):
            return False
        for reservation in list(queue.waiting):
            if is_late and reservation.task:
                self._hand_back(origin, reservation.task, seconds, 0)
            self._ledger.revoke(reservation)
        return True

    def _give(
        self,
        reservation: Reservation,
        shape: Shape,
        group: GroupState,
        parts: Parts,
        allowed: set[WorkerState],
    ) -> None:
        given, task = Assignment(reservation.name, shape, parts), reservation.task
        if reservation.caller:
            self._ledger.assign(reservation, group, given, reservation.caller)
            self._ledger.send(reservation.caller, given)
        elif task:
            nearest = (*(part.worker for part in parts), *group.workers)
            caller = next(address for address in nearest if group.workers[address] in allowed)
            self._ledger.assign(reservation, group, given, caller)
            scheduling.start(self._scheduler, [task])


def _holders(task: TaskState | None, shape: Shape) -> list[str | None]:
    if task is None or not task.dependencies:
        return []
    holders = {
        t.key: min((w.address for w in t.who_has or ()), default=None) for t in task.dependencies
    }
    if isinstance(task.run_spec, Collective):
        return [holders.get(getattr(block, "key", "")) for block in task.run_spec.args]
    largest = max(task.dependencies, key=TaskState.get_nbytes)
    return [holders[largest.key]] if shape.ranks == 1 and largest.nbytes > _LARGE_INPUT else []
