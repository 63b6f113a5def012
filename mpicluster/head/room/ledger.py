"""Every reservation from its arrival to its end, and what it has taken."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from ...base import records
from ...engine import scheduling
from ...net.needs import Shape
from ...net.reservation_messages import OPERATION, Assignment, Drop, Revoke, ToWorker
from ..groups.group_state import GroupState
from .queues import Kind, Queues, Reservation


class Ledger:
    def __init__(self, scheduler: Scheduler, on_change: Callable[[], None]) -> None:
        self._scheduler, self._on_change = scheduler, on_change
        self._arrivals = count()
        self.by_name: dict[str, Reservation] = {}
        self.by_task: dict[Key, Reservation] = {}
        self.queues = Queues()
        self.assigned: set[Reservation] = set()
        #: How many of each shape run in each group.
        self.shapes: Counter[tuple[GroupState, Shape]] = Counter()
        #: For each worker: its tasks that have a reservation, its cores, and those that are taken.
        self.callers: Counter[str] = Counter()
        self.cores: dict[str, int] = {}
        self.cores_taken: Counter[str] = Counter()
        #: Workers whose cores are all taken.
        self.full: set[WorkerState] = set()

    def add(
        self, kind: Kind, task: TaskState | None, name: str = "", caller: str = ""
    ) -> Reservation:
        """Queue a new reservation. Without a caller, its task waits on the head."""
        priority = task.priority[0] if task and task.priority else 0
        arrival = next(self._arrivals)
        reservation = Reservation(
            name=name or f"head-{arrival}",
            kind=kind,
            turn=(priority, not kind.has_called, arrival),
            task=task,
            caller=caller or None,
            was_asked=bool(caller),
        )
        self.by_name[reservation.name] = reservation
        if task:
            self.by_task[task.key] = reservation
        if caller:
            self.callers[caller] += 1
        self.queues.add(reservation)
        self._on_change()
        return reservation

    def refile(self, reservation: Reservation, kind: Kind) -> None:
        if not reservation.assignment and kind != reservation.kind:
            self.queues.discard(reservation)
            reservation.kind = kind
            self.queues.add(reservation)
            self._on_change()

    def assign(
        self, reservation: Reservation, group: GroupState, given: Assignment, caller: str
    ) -> None:
        """Record the room that it was given, which its nodes have counted already."""
        self.queues.discard(reservation)
        if not reservation.was_asked:
            self.callers[caller] += 1
        reservation.assignment, reservation.group, reservation.caller = given, group, caller
        self.assigned.add(reservation)
        self.shapes[group, given.shape] += 1
        self._count_cores(given, +1)

    def remove(self, reservation: Reservation) -> None:
        self._part_from_task(reservation)
        del self.by_name[reservation.name]
        if reservation.caller:
            _decrease(self.callers, reservation.caller, 1)
        if (given := reservation.assignment) and (group := reservation.group):
            self.assigned.remove(reservation)
            _decrease(self.shapes, (group, given.shape), 1)
            for node in {part.node for part in given.parts}:
                group.nodes[node].give_back(reservation.turn)
            self._count_cores(given, -1)
        self._on_change()

    def revoke(
        self, reservation: Reservation, error: str | None = None, *, is_invalid: bool = False
    ) -> None:
        """Withdraw a reservation. Its room stays taken until its ranks are known to be gone."""
        self._part_from_task(reservation)
        if reservation.caller:
            kind = "InvalidRequest" if is_invalid else "ClusterError"
            self.send(reservation.caller, Revoke(reservation.name, error, kind))  # type: ignore[arg-type]
        if not reservation.assignment:
            self.remove(reservation)

    def drop(self, assignment: Assignment) -> None:
        for part in assignment.parts:
            self.send(part.worker, Drop(assignment.reservation))

    def send(self, worker: str, message: ToWorker) -> None:
        scheduling.send_to_worker(
            self._scheduler, worker, OPERATION, message=records.plain(message)
        )

    def using(self, worker: str) -> list[Reservation]:
        return [reservation for reservation in self.assigned if reservation.uses(worker)]

    def waiting_callers(self) -> Iterable[Reservation]:
        return (each for queue in self.queues if queue.first.was_asked for each in queue.waiting)

    def _part_from_task(self, reservation: Reservation) -> None:
        self.queues.discard(reservation)
        if reservation.task and self.by_task.get(reservation.task.key) is reservation:
            del self.by_task[reservation.task.key]

    def _count_cores(self, assignment: Assignment, sign: int) -> None:
        for part in assignment.parts:
            _decrease(self.cores_taken, part.worker, -sign * len(part.cores))
            if part.cores and (worker := self._scheduler.workers.get(part.worker)):
                if self.cores_taken[part.worker] >= self.cores[part.worker]:
                    self.full.add(worker)
                else:
                    self.full.discard(worker)
                scheduling.note_capacity(self._scheduler, worker)


def _decrease(counter: Counter, key: object, by: int) -> None:  # type: ignore[type-arg]
    counter[key] -= by
    if not counter[key]:
        del counter[key]
