"""Keeps the claims of MPI tasks, and carries out what `placement` decides.

A task that is plainly an MPI call waits here, with no worker. Any other asks while it runs.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count as numbers

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ...base import records
from ...base.records import Fields
from ...base.units import format_memory
from ...engine import scheduling
from ...engine.mpi_tasks import Collective, TakeBlock
from ...engine.scheduling import HeapSet
from ...errors import InvalidRequest
from ...jobs.causes import more_memory
from ...net.needs import Needs, Shape
from ...net.reservation_messages import OPERATION, Ask, Drop, Grant, Revoke, ToHead, ToWorker
from ..groups.group_state import GroupState
from ..groups.policy_records import Phase
from ..pools.pool import Pool
from ..tasks.needs_table import NeedsTable, asked_by
from . import capacity, placement
from .placement import CoreRequest, Node

#: So many claims of each kind are looked at in one decision.
LOOK_AHEAD = 32
#: The pools that claims may run in, and their shape.
Kind = tuple[tuple[str, ...], Shape]


@dataclass(eq=False)
class Claim:
    name: str
    kind: Kind
    #: By the user's priority, and then by arrival.
    turn: tuple[float, int]
    task: TaskState | None
    #: The worker of its task. None while the task waits here.
    caller: str | None
    was_asked: bool
    grant: Grant | None = None
    group: GroupState | None = None


class Reservations:
    def __init__(
        self,
        scheduler: Scheduler,
        pools: Mapping[str, Pool],
        table: NeedsTable,
        allowed: Callable[[TaskState], set[WorkerState]],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._pools, self._table = scheduler, pools, table
        self._allowed_for, self._on_fault = allowed, on_fault
        self._claims: dict[str, Claim] = {}
        self._of_task: dict[Key, Claim] = {}
        self._waiting: dict[Kind, HeapSet[Claim]] = {}
        self._granted: set[Claim] = set()
        #: Where the results of each Collective lie, until all have been taken.
        self._results: dict[Key, Grant] = {}
        self._arrivals = numbers()
        self._is_due = False
        self._lent: Counter[str] = Counter()
        self.full: set[WorkerState] = set()

    # What the scheduler asks

    def worker_for(self, task: TaskState, needs: Needs) -> set[WorkerState] | None:
        """The one that it is bound to, or none while it waits. None if it may go anywhere."""
        claim = self._of_task.get(task.key)
        address = claim.caller if claim else self._holder(task)
        if address in self._scheduler.workers:
            return {self._scheduler.workers[address]}
        return set() if claim or address or needs.shape else None

    def admission(self, task: TaskState) -> object:
        if (claim := self._of_task.get(task.key)) and claim.grant:
            return records.plain(claim.grant)
        return {} if self._holder(task) else None

    def _holder(self, task: TaskState) -> str | None:
        if not isinstance(task.run_spec, TakeBlock):
            return None
        (collective,), rank = task.dependencies, task.run_spec.args[1]
        grant = self._results.get(collective.key)
        return next(part.worker for part in grant.parts if rank in part.ranks) if grant else None

    # Events

    def transition(self, task: TaskState, state: str) -> None:
        claim = self._of_task.get(task.key)
        if state == "no-worker":
            if not claim and (shape := self._table.of(task).shape):
                self._add(f"head-{next(self._arrivals)}", shape, task, None)
        elif claim and state == "memory" and not claim.was_asked:
            self._remove(claim)
        elif claim and not (state == "processing" and claim.grant):
            self._revoke(claim)
        if state not in ("processing", "memory") and (grant := self._results.pop(task.key, None)):
            self._drop(grant)

    def answer(self, message: Fields) -> Fields:
        said: ToHead = records.check(message, ToHead, "A worker's message")
        if isinstance(said, Ask):
            if earlier := self._of_task.get(said.key):  # the task needs other than it seemed to
                self._remove(earlier)
            task = self._scheduler.tasks.get(said.key)
            claim = self._add(said.claim, said.shape, task, said.worker)
            worker = self._scheduler.workers.get(said.worker)
            if not worker or (said.key is not None and task not in worker.processing):
                self._revoke(claim)
        elif released := self._claims.get(said.claim):
            self._remove(released)
            if said.out_of_memory and released.group:
                return {"error": self._climb(released.group, said.out_of_memory, released.task)}
        return {}

    def _climb(self, group: GroupState, worker: str, task: TaskState | None) -> str | None:
        """As if the worker had been killed for memory. Returns an error if there are no retries."""
        pool, memory = self._pools[str(group.launch.pool)], group.launch.job.memory
        if task and pool.retry_for_memory(group, worker, task):
            return None
        size = f" ({format_memory(memory)} per node)" if memory else ""
        return f"The ranks ran out of memory in {group.launch}{size}. {more_memory(memory)}"

    def guests_on(self, worker: WorkerState) -> list[TaskState]:
        """The tasks of other workers that hold some of its cores."""
        tasks = (c.task for c in self._granted if _uses(c.grant, worker.address))
        return [task for task in tasks if task and task.processing_on not in (worker, None)]

    def lose_worker(self, address: str) -> None:
        scheduler = self._scheduler
        self.full = {worker for worker in self.full if worker.address != address}
        for claim in [c for c in self._claims.values() if c.caller == address]:
            self._remove(claim)
            if claim.grant:
                self._drop(claim.grant)
        for claim in [c for c in self._granted if _uses(c.grant, address)]:
            deaths = scheduling.count_deaths(claim.task) if claim.task else 0
            error = f"{deaths} workers died while they held the ranks of this task."
            self._revoke(claim, error if deaths > scheduler.allowed_failures else None)
        lost = [key for key, grant in self._results.items() if _uses(grant, address)]
        scheduling.compute_again(scheduler, lost)

    def step(self) -> None:
        """Tells the pools what is needed, and catches up with workers that came or resumed."""
        if self._claims:
            self._decide()
            scheduling.move_unstarted(self._scheduler, self.full)
        for pool in self._pools.values():
            groups = [(c.group.number, c.kind[1]) for c in self._granted if c.group]
            running = [(number, shape) for number, shape in groups if number in pool.groups]
            kinds = self._waiting.items()
            waiting = {shape: len(lane) for (pools, shape), lane in kinds if pool.name in pools}
            pool.mpi_need = capacity.need(pool, running, waiting)

    # The claims

    def _add(self, name: str, shape: Shape, task: TaskState | None, caller: str | None) -> Claim:
        own = task and asked_by(task).pool
        pools = [own] if own else list(self._pools)
        turn = task.priority[0] if task and task.priority else 0, next(self._arrivals)
        claim = Claim(name, (tuple(pools), shape), turn, task, caller, caller is not None)
        self._claims[name] = claim
        if task:
            self._of_task[task.key] = claim
        self._waiting.setdefault(claim.kind, HeapSet(key=lambda claim: claim.turn)).add(claim)
        self._decide_soon()
        return claim

    def _stop_waiting(self, claim: Claim) -> None:
        if lane := self._waiting.get(claim.kind):
            lane.discard(claim)
            if not lane:
                del self._waiting[claim.kind]

    def _part_from_task(self, claim: Claim) -> None:
        self._stop_waiting(claim)
        if claim.task and self._of_task.get(claim.task.key) is claim:
            del self._of_task[claim.task.key]

    def _remove(self, claim: Claim) -> None:
        self._part_from_task(claim)
        del self._claims[claim.name]
        if claim.group:
            self._granted.remove(claim)
            self._count(claim, -1)
        self._decide_soon()

    def _revoke(self, claim: Claim, error: str | None = None, is_invalid: bool = False) -> None:
        """Its cores stay taken until its worker says that the ranks are gone."""
        self._part_from_task(claim)
        if claim.caller:
            self._send(claim.caller, Revoke(claim.name, error, is_invalid))
        if not claim.grant:
            self._remove(claim)

    def _drop(self, grant: Grant) -> None:
        for part in grant.parts:
            self._send(part.worker, Drop(grant.claim))

    def _send(self, worker: str, message: ToWorker) -> None:
        scheduling.send_to_worker(
            self._scheduler, worker, OPERATION, message=records.plain(message)
        )

    def _count(self, claim: Claim, sign: int) -> None:
        assert claim.grant
        self._lent += Counter({part.worker: sign * part.cores for part in claim.grant.parts})
        for part in claim.grant.parts:
            if worker := self._scheduler.workers.get(part.worker):
                is_full = self._lent[part.worker] >= worker.nthreads
                self.full.add(worker) if is_full else self.full.discard(worker)
                scheduling.note_capacity(self._scheduler, worker)

    # Deciding

    def _decide_soon(self) -> None:
        """Not inside one of the scheduler's transitions, and once for many events."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._decide_now)

    def _decide_now(self) -> None:
        try:
            self._decide()
        except Exception as error:
            self._on_fault(error)

    def _decide(self) -> None:
        self._is_due = False
        # Ordinary tasks get their turn on the cores that have come free.
        scheduling.start_queued(self._scheduler)
        self._refuse_impossible()
        if not self._waiting:
            return
        groups = {
            group.number: group
            for pool in self._pools.values()
            for group in pool.groups.values()
            if group.phase is Phase.RUNNING and not group.released_at and not group.losses
        }
        workers = [worker for group in groups.values() for worker in group.workers.values()]
        if self.full.issuperset(workers):
            return
        first = [claim for lane in self._waiting.values() for claim in lane.peekn(LOOK_AHEAD)]
        claims = sorted([*self._granted, *first], key=lambda claim: claim.turn)
        callers = Counter(claim.caller for claim in self._claims.values() if claim.caller)
        ordinary: placement.Usage = Counter(
            {
                w.address: len(w.processing) - len(w.long_running) - callers[w.address]
                for w in workers
            }
        )
        nodes = {number: _nodes(group) for number, group in groups.items()}
        requests = [self._core_request(claim, groups.values()) for claim in claims]
        for name, parts in placement.decide(nodes, requests, +ordinary).items():
            group = next(group for group in groups.values() if parts[0].worker in group.workers)
            self._grant(self._claims[name], group, parts)

    def _allowed(self, claim: Claim) -> set[WorkerState]:
        if claim.task:
            return self._allowed_for(claim.task)
        return self._scheduler.running

    def _core_request(self, claim: Claim, groups: Iterable[GroupState]) -> CoreRequest:
        shape = claim.kind[1]
        if claim.grant:
            return CoreRequest(claim.name, shape, parts=claim.grant.parts)
        allowed, homes = self._allowed(claim), _homes(claim.task)
        # A task that has started may finish, even in a group that takes no more.
        able = [
            group
            for group in groups
            if not allowed.isdisjoint(group.workers.values()) or claim.caller in group.workers
        ]
        able.sort(key=lambda g: -sum(worker in g.workers for worker in (claim.caller, *homes)))
        return CoreRequest(claim.name, shape, tuple(group.number for group in able), homes)

    def _grant(self, claim: Claim, group: GroupState, parts: placement.Parts) -> None:
        if not claim.was_asked:
            allowed = self._allowed(claim)  # the grant before may have spent the group
            nearest = (*(part.worker for part in parts), *group.workers)
            claim.caller = next((w for w in nearest if group.workers[w] in allowed), None)
            if claim.caller is None:
                return
        twins = {c.grant.twin for c in self._granted if c.grant and c.grant.parts == parts}
        twin = next(number for number in numbers() if number not in twins)
        claim.grant, claim.group = Grant(claim.name, claim.kind[1], parts, twin), group
        self._stop_waiting(claim)
        self._granted.add(claim)
        self._count(claim, +1)
        if claim.task and isinstance(claim.task.run_spec, Collective):
            self._results[claim.task.key] = claim.grant
        if claim.task and not claim.was_asked:
            scheduling.start(self._scheduler, [claim.task])
        elif claim.caller:
            self._send(claim.caller, claim.grant)
        self._decide_soon()  # for those beyond the look ahead

    def _refuse_impossible(self) -> None:
        for (pools, shape), lane in list(self._waiting.items()):
            if not (why := capacity.refusal(shape, [self._pools[name] for name in pools])):
                continue
            for claim in list(lane.sorted()):
                if claim.task and not claim.was_asked:
                    scheduling.fail_task(self._scheduler, claim.task.key, InvalidRequest(why))
                else:
                    self._revoke(claim, why, is_invalid=True)


def _homes(task: TaskState | None) -> list[str | None]:
    if task is None or not isinstance(task.run_spec, Collective):
        return []
    holders = {
        block.key: min(w.address for w in block.who_has or ()) for block in task.dependencies
    }
    return [holders.get(getattr(block, "key", "")) for block in task.run_spec.args]


def _uses(grant: Grant | None, worker: str) -> bool:
    return grant is not None and any(part.worker == worker for part in grant.parts)


def _nodes(group: GroupState) -> list[Node]:
    cores: dict[str, dict[str, int]] = {}
    for worker in sorted(group.workers.values(), key=lambda worker: str(worker.name)):
        if worker.status is not Status.paused:
            node = str(worker.name).rpartition("-")[0]
            cores.setdefault(node, {})[worker.address] = worker.nthreads
    return [Node(name, cores[name], capacity.size_of(group).gpus) for name in cores]
