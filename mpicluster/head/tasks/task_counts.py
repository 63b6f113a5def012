"""Counts tasks for `info().tasks`, at the cost of a few comparisons for each transition."""

import re

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from ...store.formats import TaskReport

NAMED_FAILURES = 20
_UNFINISHED = frozenset(["waiting", "no-worker", "queued", "processing"])


class Progress:
    def __init__(self) -> None:
        self.done = self.failed = self.unfinished = 0
        self._errors: dict[Key, str] = {}

    def count(self, task: TaskState, start: str, finish: str) -> None:
        self.unfinished += (finish in _UNFINISHED) - (start in _UNFINISHED)
        if finish == "memory":
            self.done += start == "processing"
        elif finish == "erred":
            self.failed += 1
            if task.exception_blame is task and len(self._errors) < NAMED_FAILURES:
                text = task.exception_text or "the workers that ran it died"
                self._errors[task.key] = re.split(r"\n|\\n", text)[0][:200]
        elif finish == "released" and task.run_spec and (task.who_wants or task.waiters):
            # It is to run again.
            self.done -= start == "memory"
            self.failed -= start == "erred"
            self._errors.pop(task.key, None)

    def report(self, scheduler: Scheduler) -> TaskReport:
        workers = scheduler.workers.values()
        running = sum(min(len(w.processing), w.nthreads + len(w.long_running)) for w in workers)
        times = (
            (s, str(t.key)) for w in workers for t, s in w.executing.items() if t in w.processing
        )
        seconds, key = max(times, default=(0, None))
        errors = tuple((str(key), text) for key, text in self._errors.items())
        waiting = self.unfinished - running
        return TaskReport(
            self.done, running, waiting, self.failed, (key, seconds) if key else None, errors
        )
