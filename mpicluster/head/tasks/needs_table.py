"""What each unfinished task needs, and the attempts that it has used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState
from msgspec.structs import replace

from ...engine import task_specs
from ...errors import InvalidRequest
from ...net.needs import IN_KEYWORDS, POOL, SHAPE, Needs, Shape
from .announcements import FailedAttempt

ORDINARY = Needs()


@dataclass(eq=False)
class Entry:
    """For a task that has been learnt to need other than it asked for."""

    needs: Needs
    attempts: list[FailedAttempt] = field(default_factory=list)
    #: It may run nowhere just now: it waits for a verdict on its last attempt, or for its turn.
    is_held: bool = False


def asked_by(task: TaskState) -> Needs:
    pool = task.annotations.get(POOL) if task.annotations else None
    shape = _shape(task)
    return ORDINARY if pool is None and shape is None else Needs(pool, shape)


def _shape(task: TaskState) -> Shape | None:
    call = task_specs.call_of(task)
    if call is None or (mark := getattr(call.function, SHAPE, None)) is None:
        return None
    if isinstance(mark, Shape):
        return mark
    if not (isinstance(mark, str) and mark == IN_KEYWORDS):
        return None
    try:
        return Shape.checked(**call.kwargs)
    except (InvalidRequest, TypeError):  # it is a future, or the task will raise this itself
        return None


class NeedsTable:
    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}
        #: The tasks that no worker can take now, by what they need.
        self.waiting: dict[Needs, set[TaskState]] = {}
        self._waits_as: dict[TaskState, Needs] = {}
        self.on_change: Callable[[TaskState], None] = lambda _: None

    def of(self, task: TaskState) -> Needs:
        entry = self._entries.get(task.key)
        return entry.needs if entry else asked_by(task)

    def is_held(self, task: TaskState) -> bool:
        entry = self._entries.get(task.key)
        return entry is not None and entry.is_held

    def entry(self, task: TaskState) -> Entry:
        if task.key not in self._entries:
            self._entries[task.key] = Entry(asked_by(task))
        return self._entries[task.key]

    def attempts(self, key: Key) -> list[FailedAttempt]:
        return self._entries[key].attempts if key in self._entries else []

    def revise(self, task: TaskState, **changes: Any) -> None:
        entry = self.entry(task)
        entry.needs = replace(entry.needs, **changes)
        self._file(task, task.state)
        self.on_change(task)

    def hold(self, task: TaskState, is_held: bool = True) -> None:
        self.entry(task).is_held = is_held
        self.on_change(task)

    def require_rung(self, task: TaskState, pool: str, rung: int) -> None:
        """The first rung is any, so the task is then as free as it asked to be."""
        self.revise(task, pool=pool if rung else asked_by(task).pool, rung=rung)

    def transition(self, task: TaskState, state: str) -> None:
        if self._entries and state in ("memory", "erred", "forgotten"):
            self._entries.pop(task.key, None)
        if state == "no-worker" or self._waits_as:
            self._file(task, state)

    def _file(self, task: TaskState, state: str) -> None:
        if (before := self._waits_as.pop(task, None)) is not None:
            self.waiting[before].discard(task)
            if not self.waiting[before]:
                del self.waiting[before]
        if state == "no-worker":
            self._waits_as[task] = needs = self.of(task)
            self.waiting.setdefault(needs, set()).add(task)

    def clear(self) -> None:
        self._entries.clear()
        self.waiting.clear()
        self._waits_as.clear()
