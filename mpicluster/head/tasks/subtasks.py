"""In a drain no task starts, but for those that a running task has submitted and may wait for."""

from distributed import Scheduler
from distributed.scheduler import TaskState

from ...engine import handover, scheduling


class Subtasks:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: The only tasks that may start. None is all, as long as no running task has any.
        self.allowed: set[TaskState] | None = None

    def step(self) -> bool:
        """Returns whether the workers must take tasks again from now on."""
        scheduler, was_closed = self._scheduler, self.allowed is None
        wanted = scheduling.unfinished_for(scheduler, scheduling.clients_in_tasks(scheduler))
        if was_closed and not wanted:
            return False
        self.allowed = wanted
        handover.take_off_queue(scheduler, wanted)
        return was_closed
