"""Follows the tasks that need room for processes of their own, and answers their workers.

A task that is plainly such a call waits here, with no worker. Any other asks while it runs.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState
from msgspec.structs import replace

from ...base import call_text, records
from ...base.records import Fields
from ...base.units import format_memory
from ...engine import dask_scheduler, scheduling, task_specs
from ...engine.mpi_tasks import Collective, TakeBlock
from ...errors import InvalidRequest
from ...jobs.causes import more_memory
from ...net.needs import Needs, Shape
from ...net.reservation_messages import (
    OFFER,
    Answer,
    Ask,
    AskStep,
    Notice,
    Offer,
    Release,
    ToHead,
    Used,
)
from ..groups.group_state import GroupState, rank_of
from ..groups.placement import Node
from ..pools.pool import Pool
from ..tasks.long_tasks import LongTasks
from ..tasks.needs_table import NeedsTable
from . import capacity, node_demand
from .assigner import Assigner
from .ledger import Ledger
from .queues import Kind, Queue, Reservation

#: The controller is asked for so many steps at once, and beyond those for so many a second.
STEPS_AT_ONCE, STEPS_A_SECOND = 30, 10


class Reservations:
    def __init__(
        self,
        scheduler: Scheduler,
        pools: Mapping[str, Pool],
        table: NeedsTable,
        long_tasks: LongTasks,
        allowed: Callable[[TaskState], set[WorkerState]],
        announce: Callable[[str], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._pools, self._table = scheduler, pools, table
        self._announce, self._on_fault = announce, on_fault
        self.ledger = Ledger(scheduler, self._decide_soon)
        self.assigner = Assigner(
            scheduler, pools, self.ledger, allowed=allowed, hand_back=long_tasks.hand_back
        )
        self._group_of: dict[str, GroupState] = {}
        #: The reservation of each Collective, whose workers hold its results until all are taken.
        self._blocks: dict[Key, Reservation] = {}
        self._is_due = False
        self._next_step_at = 0.0
        table.on_change = self._refile

    # What the scheduler asks

    def worker_for(self, task: TaskState, needs: Needs) -> set[WorkerState] | None:
        """Return the task's one worker, an empty set while it waits, or None for any worker."""
        workers = self._scheduler.workers
        if reservation := self.ledger.by_task.get(task.key):
            return {workers[reservation.caller]} if reservation.caller in workers else set()
        holder = workers.get(self._holder_of_block(task) or "")
        if holder in self._scheduler.running:
            return {holder}
        return set() if needs.shape else None

    def admission(self, task: TaskState) -> object:
        if (reservation := self.ledger.by_task.get(task.key)) and reservation.assignment:
            return records.plain(reservation.assignment)
        return {} if self._holder_of_block(task) else None

    def _holder_of_block(self, task: TaskState) -> str | None:
        if not isinstance(task.run_spec, TakeBlock):
            return None
        (collective,), rank = task.dependencies, task.run_spec.args[1]
        reservation = self._blocks.get(collective.key)
        parts = reservation.assignment.parts if reservation and reservation.assignment else ()
        return next((p.worker for p in parts if any(seat.rank == rank for seat in p.seats)), None)

    # What the head asks

    def pools_for(self, task: TaskState) -> Collection[str] | None:
        """Return the pools that could hold it. None for an ordinary task, or until known."""
        reservation = self.ledger.by_task.get(task.key)
        if reservation is None:
            return None
        queue = self.ledger.queues.of(reservation)
        return queue.route if queue else None

    def with_ranks_on(self, worker: WorkerState) -> list[TaskState]:
        """The tasks of other workers that hold some of its cores."""
        tasks = (reservation.task for reservation in self.ledger.using(worker.address))
        return [task for task in tasks if task and task.processing_on not in (worker, None)]

    def waiting_on(self, worker: WorkerState) -> set[TaskState | None]:
        """Its tasks that have started, and now only wait for room."""
        return {r.task for r in self.ledger.waiting_callers() if r.caller == worker.address}

    def running_tasks(self) -> int:
        """Count the running tasks of all kinds. One that waits for room does not run."""
        ledger, running = self.ledger, 0
        waiting = Counter(reservation.caller for reservation in ledger.waiting_callers())
        for address, worker in self._scheduler.workers.items():
            callers = min(ledger.callers[address], len(worker.processing))
            taken = ledger.cores_taken[address] / (ledger.cores.get(address) or 1)
            threads = round(worker.nthreads * (1 - taken)) + len(worker.long_running)
            running += max(0, callers - waiting[address])
            running += min(len(worker.processing) - callers, threads)
        return running

    # Tasks

    def _kind(self, task: TaskState | None, name: str, shape: Shape) -> Kind:
        if task is None:
            return Kind(name, shape, Needs())
        restrictions = scheduling.restrictions_of(task), self._table.is_held(task)
        return Kind(name, shape, replace(self._table.of(task), shape=None), restrictions)

    def _refile(self, task: TaskState) -> None:
        if reservation := self.ledger.by_task.get(task.key):
            old = reservation.kind
            new = self._kind(task, old.name, old.shape)
            self.ledger.refile(
                reservation, old._replace(needs=new.needs, restrictions=new.restrictions)
            )

    def transition(self, task: TaskState, state: str) -> None:
        reservation = self.ledger.by_task.get(task.key)
        if state == "no-worker":
            if not reservation and (shape := self._table.of(task).shape):
                call = task_specs.call_of(task)
                assert call
                self.ledger.add(
                    self._kind(task, call_text.kind_of(call.function, call.args), shape), task
                )
        elif reservation and state == "memory" and not reservation.was_asked:
            self.ledger.remove(reservation)
            _note_launch(reservation)
        elif reservation and state == "processing" and reservation.assignment:
            if isinstance(task.run_spec, Collective):
                self._blocks[task.key] = reservation
        elif reservation:
            self.ledger.revoke(reservation)
        if self._blocks and state not in ("processing", "memory"):
            kept = self._blocks.pop(task.key, None)
            if kept and kept.assignment:
                self.ledger.drop(kept.assignment)

    # Workers

    def add_worker(self, group: GroupState, worker: WorkerState) -> None:
        offer: Offer = records.check(worker.extra[OFFER], Offer, "A worker's offer")
        index = rank_of(worker)
        if index not in group.nodes:
            group.nodes = dict(sorted([*group.nodes.items(), (index, Node(index, offer))]))
        node = group.nodes[index]
        workers = [*node.workers.items(), (worker.address, offer.own_cores)]
        node.workers = dict(sorted(workers, key=lambda item: tuple(item[1])))
        self._group_of[worker.address] = group
        self.ledger.cores[worker.address] = len(offer.own_cores)
        if not group.launch.holds_head:  # whose first node has less
            self._pools[str(group.launch.pool)].offers[group.launch.rung] = offer

    def lose_worker(self, address: str) -> None:
        ledger = self.ledger
        for node in self._group_of.pop(address).nodes.values():
            node.workers.pop(address, None)
        ledger.full = {worker for worker in ledger.full if worker.address != address}
        for reservation in [each for each in ledger.by_name.values() if each.caller == address]:
            ledger.remove(reservation)
            if reservation.assignment:
                ledger.drop(reservation.assignment)
        for reservation in ledger.using(address):
            deaths = scheduling.count_deaths(reservation.task) if reservation.task else 0
            error = f"{deaths} workers died while they held the ranks of this task."
            ledger.revoke(reservation, error if deaths > self._scheduler.allowed_failures else None)
        del ledger.cores[address]
        lost = [key for key, reservation in self._blocks.items() if reservation.uses(address)]
        scheduling.compute_again(self._scheduler, lost)

    async def answer(self, message: Fields) -> Fields:
        said: ToHead = records.check(message, ToHead, "A worker's message")
        error = None
        if isinstance(said, Ask):
            self._hear_ask(said)
        elif isinstance(said, AskStep):
            now = time.monotonic()
            earliest = now - STEPS_AT_ONCE / STEPS_A_SECOND
            self._next_step_at = max(self._next_step_at, earliest) + 1 / STEPS_A_SECOND
            await asyncio.sleep(max(0, self._next_step_at - now))
        elif isinstance(said, Notice):
            self._hear_notice(said)
        elif isinstance(said, Release) and (
            reservation := self.ledger.by_name.get(said.reservation)
        ):
            self.ledger.remove(reservation)
            error = self._hear_release(said, reservation)
        fields: Fields = records.plain(Answer(error))
        return fields

    def hear_used(self, message: Fields, worker: str) -> None:
        used: Used = records.check(message, Used, "A worker's message")
        learnt = self.assigner.learnt
        learnt.note(used.kind, used.shape, task=used.key, limit="memory", needed=used.peak_memory)
        learnt.note(used.kind, used.shape, task=used.key, limit="timeout", needed=used.seconds)

    def _hear_ask(self, ask: Ask) -> None:
        if earlier := self.ledger.by_task.get(ask.key):  # the task needs other than it seemed to
            self.ledger.remove(earlier)
        task, worker = self._scheduler.tasks.get(ask.key), self._scheduler.workers.get(ask.worker)
        kind = self._kind(task, ask.kind, ask.shape)
        kind = kind._replace(origin=self._group_of.get(ask.worker), has_called=ask.has_called)
        reservation = self.ledger.add(kind, task, ask.reservation, ask.worker)
        if not worker or (ask.key is not None and task not in worker.processing):
            self.ledger.revoke(reservation)

    def _hear_notice(self, notice: Notice) -> None:
        group = self._group_of.get(notice.worker)
        if group and not group.has_told_of_launcher:
            group.has_told_of_launcher = True
            self._announce(f"In {group.launch}, {notice.text}")

    def _hear_release(self, release: Release, reservation: Reservation) -> str | None:
        """Returns the error that its task is to raise."""
        group, task, given = reservation.group, reservation.task, reservation.assignment
        if not (group and given):
            return None
        pool, shape = self._pools[str(group.launch.pool)], given.shape
        if not release.unlaunched:
            _note_launch(reservation)
        if limit := release.passed:
            needed = getattr(shape, limit)[0] * 1.001
            key = task.key if task else None
            self.assigner.learnt.note(
                reservation.kind.name, shape, task=key, limit=limit, needed=needed
            )
            if task and not reservation.was_asked:
                self._table.revise(task, shape=shape.climbed(limit))
                scheduling.go_first(task)
        elif release.out_of_memory:
            if task and pool.retry_for_memory(group, release.out_of_memory, task):
                return None
            memory = group.launch.job.memory
            size = f" ({format_memory(memory)} per node)" if memory else ""
            return f"The task ran out of memory in {group.launch}{size}. {more_memory(memory)}"
        elif release.unlaunched and not pool.replace_for_launcher(group, release.unlaunched):
            return release.unlaunched
        return None

    # Deciding

    def step(self, awaited: set[TaskState] | None) -> None:
        """Tells the pools what is needed, and catches up with workers that came or resumed. With
        `awaited`, other tasks are no reason for a job."""
        for queue in self.ledger.queues:
            if not self.assigner.send_back_if_late(queue):
                self._route(queue)
        if self.ledger.by_name:
            self._decide()
            scheduling.move_unstarted(self._scheduler, self.ledger.full)
        queues = [q for q in self.ledger.queues if q.first.was_asked or not self.assigner.is_halted]
        if awaited is not None:
            queues = [q for q in queues if any(each.task in awaited for each in q.waiting)]
        holding_blocks = {each.group for each in self._blocks.values() if each.group}
        for name, pool in self._pools.items():
            waiting = [
                node_demand.Waiting(
                    self.assigner.shape_of(queue), len(queue.waiting), queue.route[name]
                )
                for queue in queues
                if queue.route and name in queue.route and not self._is_served_at_origin(queue)
            ]
            pool.reserved = node_demand.of_pool(pool, self.ledger.shapes, waiting, holding_blocks)

    def _is_served_at_origin(self, queue: Queue) -> bool:
        """Return whether, in a drain, its own group can hold it, so that it needs no job."""
        origin = queue.kind.origin
        if origin is None or not self.assigner.is_halted:
            return False
        return capacity.group_holds(origin, self.assigner.shape_of(queue))

    def _decide_soon(self) -> None:
        """Decide after the scheduler's present transition, and once for many events."""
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
        for queue in self.ledger.queues:
            if queue.route is None:
                self._route(queue)
        if self.ledger.queues and self.assigner.assign():
            self._decide_soon()  # for those beyond the look ahead

    def _route(self, queue: Queue) -> None:
        """Choose the pools for a queue, and refuse its tasks if nothing could ever hold them."""
        shape, origin, task = self.assigner.shape_of(queue), queue.kind.origin, queue.first.task
        pools = [
            pool for name, pool in self._pools.items() if queue.kind.needs.pool in (None, name)
        ]
        queue.route = capacity.route(shape, pools)
        if origin and capacity.group_holds(origin, shape):
            return
        if task and not origin and (groups := self._pinned_to(task)):
            if not any(capacity.group_holds(group, shape) for group in groups):
                self._refuse(queue, shape, list(map(capacity.size_of, groups)), "its workers")
        elif not (queue.route or capacity.may_come_to_hold(shape, pools)):
            self._refuse(queue, shape, capacity.sizes_of(pools), "its pool")
        elif origin and self.assigner.is_halted and not any(p.can_serve_drain for p in pools):
            for reservation in list(queue.waiting):
                self.ledger.revoke(
                    reservation, "The cluster is ending, and no job could hold this."
                )

    def _pinned_to(self, task: TaskState) -> set[GroupState]:
        if task.loose_restrictions or not scheduling.is_pinned(task):
            return set()
        workers = dask_scheduler.allowed_by_user(self._scheduler, task) or ()
        groups = {self._group_of.get(worker.address) for worker in workers}
        return {group for group in groups if group and group.is_up}

    def _refuse(self, queue: Queue, shape: Shape, sizes: list[capacity.Size], whose: str) -> None:
        for reservation in list(queue.waiting.sorted()):
            task = reservation.task
            name = task_specs.name(task) if task and not reservation.was_asked else queue.kind.name
            why = capacity.refusal(name, shape, sizes, whose)
            if task and not reservation.was_asked:
                scheduling.fail_task(self._scheduler, task.key, InvalidRequest(why))
            else:
                self.ledger.revoke(reservation, why, is_invalid=True)


def _note_launch(reservation: Reservation) -> None:
    if reservation.group and reservation.kind.shape.ranks > 1:
        reservation.group.has_launched = True
