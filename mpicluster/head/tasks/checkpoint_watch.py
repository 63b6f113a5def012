"""Hears what became of checkpointed calls, and lets only one task at a time compute each."""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin

from ...base import records
from ...base.records import Fields
from ...checkpoints.outcomes import END_TURN, QUIET_SECONDS, TAKE_TURN, TELL, Outcome, Tally
from ...engine import scheduling
from .task_counts import Progress


class CheckpointWatch(SchedulerPlugin):
    name = "mpicluster-checkpoints"

    def __init__(self, announce: Callable[[str], None]) -> None:
        self.tally = Tally(announce)
        self._busy_at = 0.0
        #: For each call that is being computed: its worker, and the end of its turn.
        self._turns: dict[str, tuple[str, asyncio.Event]] = {}

    def listen(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduling.listen(
            scheduler,
            calls={TAKE_TURN: self._take_turn},
            streams={END_TURN: self._end_turn, TELL: self._hear},
        )

    def _hear(self, outcome: Fields, worker: str) -> None:
        self.tally.add(records.check(outcome, Outcome, "A worker's message"))

    def step(self, now: float, progress: Progress, running: Callable[[], int]) -> None:
        if progress.unfinished:
            self._busy_at = now
            self.tally.tell_overdue(lambda: progress.unfinished - running())
        elif now - self._busy_at > QUIET_SECONDS:
            self.tally.tell_all()

    async def _take_turn(self, call: str, worker: str, wait: bool) -> bool:
        while turn := self._turns.get(call):
            if not wait:
                return False
            await turn[1].wait()
        if worker in self._scheduler.workers:
            self._turns[call] = worker, asyncio.Event()
        return True

    def _end_turn(self, call: str, worker: str) -> None:
        if turn := self._turns.pop(call, None):
            turn[1].set()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        for call in [call for call, turn in self._turns.items() if turn[0] == worker]:
            self._end_turn(call, worker)
