"""The reservations that wait, in one queue for each kind."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from distributed.scheduler import TaskState

from ...engine.scheduling import HeapSet
from ...net.needs import Needs, Shape
from ...net.reservation_messages import Assignment
from ..groups.group_state import GroupState
from ..groups.placement import Turn


class Kind(NamedTuple):
    """If the first of a kind has to wait, so have the others."""

    #: Of the function or program.
    name: str
    shape: Shape
    needs: Needs
    #: What else decides where it may run.
    restrictions: Hashable = None
    #: Where its task has started, if it has asked from there.
    origin: GroupState | None = None
    has_called: bool = False


@dataclass(eq=False)
class Reservation:
    name: str
    kind: Kind
    turn: Turn
    task: TaskState | None
    #: The worker of its task. None while the task waits on the head.
    caller: str | None
    #: Its task had started when it asked.
    was_asked: bool
    assignment: Assignment | None = None
    group: GroupState | None = None

    def uses(self, worker: str) -> bool:
        return bool(self.assignment and any(p.worker == worker for p in self.assignment.parts))


@dataclass(eq=False)
class Queue:
    kind: Kind
    waiting: HeapSet[Reservation] = field(default_factory=lambda: HeapSet(key=lambda r: r.turn))
    #: The pools that are to run its tasks, each with the rung for a new job. None until known.
    route: dict[str, int | None] | None = None

    @property
    def first(self) -> Reservation:
        return self.waiting.peek()


class Queues:
    def __init__(self) -> None:
        self._queues: dict[Kind, Queue] = {}

    def __iter__(self) -> Iterator[Queue]:
        return iter(list(self._queues.values()))

    def __bool__(self) -> bool:
        return bool(self._queues)

    def of(self, reservation: Reservation) -> Queue | None:
        return self._queues.get(reservation.kind)

    def add(self, reservation: Reservation) -> None:
        if reservation.kind not in self._queues:
            self._queues[reservation.kind] = Queue(reservation.kind)
        self._queues[reservation.kind].waiting.add(reservation)

    def discard(self, reservation: Reservation) -> None:
        if queue := self.of(reservation):
            queue.waiting.discard(reservation)
            if not queue.waiting:
                del self._queues[reservation.kind]
