"""Asks each batch system about all of this process's jobs at once, and as seldom as will do."""

import math
import os
import threading
import time
from collections.abc import Collection, Hashable, Mapping

from .. import batch
from ..base.states import JobState, JobStatus
from ..errors import Unanswered

FIRST_INTERVAL = 2.0
HURRIED_INTERVAL = 0.1
GROWTH = 1.7
#: The longest intervals: while a job waits, and while its own files tell how it is.
WAITING_INTERVAL = 40.0
HEALTHY_INTERVAL = 75.0


class Poller:
    def __init__(self, system: batch.BatchSystem) -> None:
        self._system = system
        self._lock = threading.Lock()
        self._watched: set[str] = set()
        #: None for a job that is gone. Replaced whole, so that it can be read without the lock.
        self._answers: Mapping[str, JobStatus | None] = {}
        self._asked_at = time.monotonic()
        #: When the query began that gave these answers.
        self._answers_from = -math.inf
        self._interval = FIRST_INTERVAL
        self._events: dict[Hashable, float] = {}

    def submitted(self, job_id: str) -> None:
        with self._lock:
            if not self._watched:
                self._asked_at = time.monotonic()
            self._watched.add(job_id)
            self._answers = {**self._answers, job_id: JobStatus(JobState.QUEUED)}
            self._interval = min(self._interval, FIRST_INTERVAL)

    def forget(self, job_id: str) -> None:
        self._watched.discard(job_id)

    def hurry(self, event: Hashable) -> float:
        """Something hints at a change: start the back-off afresh, once for each event.
        Returns how long ago this event was first noticed."""
        if event not in self._events:
            self._interval = HURRIED_INTERVAL
        return time.monotonic() - self._events.setdefault(event, time.monotonic())

    def asked_after(self, event: Hashable, seconds: float = 0) -> bool:
        """Whether the answers are from so long after this event was first noticed."""
        return self._answers_from >= self._events.setdefault(event, time.monotonic()) + seconds

    def disregard(self, event: Hashable) -> None:
        self._events.pop(event, None)

    def refresh(
        self, ids: Collection[str], *, healthy: bool = False, longest: float | None = None
    ) -> None:
        """Query if it is due. An answer from before a job was submitted says nothing about it."""
        with self._lock:
            is_new = not self._watched.issuperset(ids)
            self._watched.update(ids)
            interval = HEALTHY_INTERVAL if healthy else min(self._interval, WAITING_INTERVAL)
            interval = min(interval, longest or interval)
            if is_new or not self._system.remote or time.monotonic() - self._asked_at >= interval:
                self._query(self._watched.copy())

    def _query(self, ids: set[str]) -> None:
        began = time.monotonic()
        try:
            listed = self._system.poll(ids)
            answers = {id: listed.get(id) for id in ids}
        except Unanswered as error:
            unknown = JobStatus(
                JobState.UNKNOWN, reason=f"{self._system.name} did not answer: {error}"
            )
            answers = dict.fromkeys(ids, unknown)
        self._answers, self._answers_from, self._asked_at = answers, began, time.monotonic()
        self._interval = min(self._interval * GROWTH, HEALTHY_INTERVAL)

    def answer(self, job_id: str) -> JobStatus | None:
        """Never blocks."""
        seen = self._answers.get(job_id, JobStatus(JobState.UNKNOWN, reason="not asked yet"))
        is_running = seen and seen.state is JobState.RUNNING and not seen.is_suspended
        if seen and is_running and seen.time_used is not None:
            return seen._replace(time_used=seen.time_used + time.monotonic() - self._answers_from)
        return seen


_pollers: dict[str, Poller] = {}
os.register_at_fork(after_in_child=_pollers.clear)  # a lock may be held by a thread left behind


def of(system: batch.BatchSystem) -> Poller:
    return _pollers.get(system.name) or _pollers.setdefault(system.name, Poller(system))
