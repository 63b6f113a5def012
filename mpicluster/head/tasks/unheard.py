"""The failures whose errors nobody has fetched. A run that ends with any has failed."""

from collections.abc import Iterable
from itertools import islice

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from ...engine import scheduling, task_specs
from ...store.formats import Unheard
from .history import error_line

NAMED_FAILURES = 100


class UnheardFailures:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: The tasks to blame, each with its name and its error.
        self._errors: dict[Key, tuple[str, str]] = {}
        #: Unfinished tasks of a computation whose error has been fetched already.
        self._excused: set[Key] = set()
        #: The unfinished ones that nobody waits for but that are to run, with their names.
        self._expected: dict[Key, str] = {}
        #: The clients that tell what they fetch. Any other is given the benefit of the doubt.
        self._telling: set[str] = set()

    def greet(self, client: str) -> None:
        self._telling.add(client)

    def expect(self, keys: Iterable[Key]) -> None:
        for task in filter(None, map(self._scheduler.tasks.get, keys)):
            if task.state not in ("memory", "erred"):
                self._expected[task.key] = task_specs.name(task)

    def transition(self, task: TaskState, state: str) -> None:
        if self._expected and state in ("memory", "erred", "forgotten"):
            name = self._expected.pop(task.key, None)
            if name and state == "forgotten":
                self._errors[task.key] = name, "it was cancelled, or its input was lost"
        if state == "erred":
            self._note(task)
        elif state == "memory" and (self._errors or self._excused):  # it was retried
            self._errors.pop(task.key, None)
            self._excused.discard(task.key)
        elif state in ("released", "forgotten") and self._excused:  # a retry's error is new
            self._excused.discard(task.key)

    def _note(self, task: TaskState) -> None:
        if task.key in self._excused or (task.dependents and not task.who_wants):
            return  # in the second case the error goes on to a task that somebody wants
        if self._telling.issuperset(scheduling.connected_clients_of(self._scheduler, task)):
            culprit = task.exception_blame or task
            self.add(culprit, error_line(culprit))

    def add(self, task: TaskState, error: str) -> None:
        self._errors[task.key] = task_specs.name(task), error

    def hear_fetched(self, keys: Iterable[Key], client: str) -> None:
        """An error stands for those of the task's inputs too, also if they fail only later."""
        unvisited = [task for key in keys if (task := self._scheduler.tasks.get(key))]
        visited = set(unvisited)
        while unvisited:
            task = unvisited.pop()
            if task.state == "memory":
                continue
            self._errors.pop((task.exception_blame or task).key, None)
            self._excused.add(task.key)
            unvisited += task.dependencies - visited
            visited |= task.dependencies

    def hear_retried(self, keys: Iterable[Key], client: str) -> None:
        """What was fetched of these until now was an earlier error."""
        for task in filter(None, map(self._scheduler.tasks.get, keys)):
            self._excused.discard(task.key)
            if task.state == "erred":
                self._note(task)

    def report(self) -> Unheard:
        first = list(islice(self._errors.items(), NAMED_FAILURES))
        return Unheard(
            unfinished=len(self._expected),
            count=len(self._errors),
            errors={str(key): error for key, (_, error) in first},
            calls={str(key): name for key, (name, _) in first},
        )
