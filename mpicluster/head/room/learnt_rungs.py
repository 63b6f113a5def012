"""Starts a task on the rungs of its ladders that most of its function's last tasks needed."""

from collections.abc import Hashable
from typing import get_args

from ...net.needs import Limit, Shape

#: So many tasks of a function are remembered, for so many functions.
_TASKS, _FUNCTIONS = 9, 1000


class LearntRungs:
    def __init__(self) -> None:
        #: For a function and a limit: what each of its last tasks needed at least.
        self._needed: dict[Hashable, dict[Hashable, float]] = {}

    @staticmethod
    def _name(kind: str, shape: Shape, limit: Limit) -> Hashable:
        """Return the key of a function and a limit, which is the same on every rung."""
        return kind, shape.ranks, shape.threads, limit, getattr(shape, limit)[-1:]

    def note(self, kind: str, shape: Shape, task: Hashable, limit: Limit, needed: float) -> None:
        last = self._needed.setdefault(self._name(kind, shape, limit), {})
        last[task] = max(needed, last.pop(task, 0))
        if len(last) > _TASKS:
            del last[next(iter(last))]
        if len(self._needed) > _FUNCTIONS:
            del self._needed[next(iter(self._needed))]

    def apply(self, kind: str, shape: Shape) -> Shape:
        """Return the shape on the rungs that most tasks needed. One alone shows nothing."""
        for limit in get_args(Limit):
            ladder = getattr(shape, limit)
            if len(ladder) > 1:
                last = sorted(self._needed.get(self._name(kind, shape, limit), {}).values())
                most = last[(len(last) - 1) // 2] if len(last) > 1 else 0
                shape = shape.climbed(limit, sum(value < most for value in ladder[:-1]))
        return shape
