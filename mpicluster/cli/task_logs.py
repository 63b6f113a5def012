"""`logs --task`."""

import time
from collections.abc import Sequence

from ..base import files
from ..base.states import JobState
from ..jobs import task_records
from ..jobs.task_records import TaskRecord
from ..jobs.tracker import Observation, Tracker
from ..show import display, terminal
from ..store.task_log import AttemptState
from .printing import GrowingFile, LogPrinter
from .task_choice import Found, TaskChoice

#: Between two looks at a log that is followed.
FOLLOW_SECONDS = 0.5


def print_logs(watched: Tracker, word: str, follow: bool) -> None:
    """Print the output and the traceback of each attempt of the task that the word means."""
    choice, printer = TaskChoice(word), _AttemptPrinter()
    observation = watched.look()
    task_records.ask_head_to_store(observation)
    attempts = choice.attempts(observation)
    if follow and not attempts and _may_run_tasks(observation):
        printer.remark(
            f"Waiting for a task {word!r} to start. `mpicluster tasks` lists those that have."
        )
    printer.print_news(attempts)
    while follow and _may_run_tasks(observation) and not _has_ended(attempts):
        time.sleep(FOLLOW_SECONDS)
        observation = watched.look()
        attempts = choice.attempts(observation)
        printer.print_news(attempts)
    if not attempts:
        raise choice.unknown(observation)
    last = attempts[-1].record
    if last.state is AttemptState.RUNNING:
        printer.remark("==> still running; --follow shows what comes <==")
    elif not any(found.record.log or found.traceback for found in attempts):
        printer.remark(
            "It has no output of its own. What ordinary tasks print is in their job's log, which "
            "`mpicluster logs` shows."
        )


def _may_run_tasks(observation: Observation) -> bool:
    """A job that is still queued after its head's end will run none."""
    head, *others = observation.jobs
    if head.state is not JobState.ENDED:
        return True
    return any(view.state in (JobState.RUNNING, JobState.ENDING) for view in others)


def _has_ended(attempts: Sequence[Found]) -> bool:
    if not attempts:
        return False
    last = attempts[-1]
    return last.record.state is not AttemptState.RUNNING and not last.runs_again


def _title(record: TaskRecord, number: int) -> str:
    job = f"job {record.job}" if record.job else ""
    place = display.joined(" on ", job, record.node)
    start = display.date_and_time(record.start)
    return display.joined(", ", record.call, f"attempt {number}", place, start)


def _ending(record: TaskRecord) -> str:
    how = display.joined(" after ", record.state, display.duration(record.seconds))
    return display.joined(": ", how, record.error)


class _AttemptPrinter(LogPrinter):
    """Titles and ends go to stderr, so that a file gets only what the task itself has said."""

    def __init__(self) -> None:
        super().__init__()
        #: These three go by the attempt's number.
        self._logs: dict[int, GrowingFile] = {}
        self._states: dict[int, AttemptState] = {}
        self._current = 0

    def print_news(self, attempts: Sequence[Found]) -> None:
        for number, found in enumerate(attempts, start=1):
            record = found.record
            if record.log:
                for data in self._logs.setdefault(number, GrowingFile(record.log)).new_bytes():
                    self._turn_to(record, number)
                    self.write(data)
            if record.state is not self._states.get(number):
                self._states[number] = record.state
                self._turn_to(record, number)
                if record.state is not AttemptState.RUNNING:
                    self._print_end(found)

    def _turn_to(self, record: TaskRecord, number: int) -> None:
        if number != self._current:
            self._current = number
            self.remark(f"==> {_title(record, number)} <==")

    def _print_end(self, found: Found) -> None:
        log = found.record.log
        if log and log.name not in files.names(log.parent):
            self.remark(f"Its output is gone from {log}.")
        for line in terminal.inert_lines(found.traceback or ""):
            self.say(line)
        self.remark(f"==> {_ending(found.record)} <==")
