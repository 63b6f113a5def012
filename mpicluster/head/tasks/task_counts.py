"""Counts tasks for `info().tasks`, at the cost of a few comparisons for each transition."""

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from ...engine import task_specs
from ...store.formats import TaskReport
from .history import error_line

NAMED_FAILURES = 20
_UNFINISHED = frozenset(["waiting", "no-worker", "queued", "processing"])


class Progress:
    def __init__(self) -> None:
        self.done = self.failed = self.unfinished = 0
        #: The name and the error of each.
        self._errors: dict[Key, tuple[str, str]] = {}

    def count(self, task: TaskState, start: str, finish: str) -> None:
        if start in _UNFINISHED:
            self.unfinished -= 1
        if finish in _UNFINISHED:
            self.unfinished += 1
        elif finish == "memory" and start == "processing":
            self.done += 1
        elif finish == "erred":
            self.failed += 1
            if task.exception_blame is task and len(self._errors) < NAMED_FAILURES:
                self._errors[task.key] = task_specs.name(task), error_line(task)
        elif finish == "released" and task.run_spec and (task.who_wants or task.waiters):
            # It is to run again.
            if start == "memory":
                self.done -= 1
            elif start == "erred":
                self.failed -= 1
            self._errors.pop(task.key, None)

    def report(self, scheduler: Scheduler, running: int) -> TaskReport:
        workers = scheduler.workers.values()
        times = {t: s for w in workers for t, s in w.executing.items() if t in w.processing}
        report = TaskReport(
            done=self.done, running=running, waiting=self.unfinished - running, failed=self.failed
        )
        report.errors = tuple((str(key), error) for key, (_, error) in self._errors.items())
        report.calls = {str(key): name for key, (name, _) in self._errors.items()}
        if longest := max(times, key=times.__getitem__, default=None):
            report.longest = str(longest.key), times[longest]
            report.calls[str(longest.key)] = task_specs.name(longest)
        return report
