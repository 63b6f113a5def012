"""What the attempts of each function have used, and what they asked for."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import NamedTuple

from ..base.units import format_memory
from ..jobs.task_records import History, TaskRecord, Total
from ..store.task_log import AttemptState, TaskNeeds
from . import display
from .task_table import seconds_so_far

SETBACKS = (AttemptState.FAILED, AttemptState.CUT_SHORT)
SUCCESSES = (AttemptState.DONE, AttemptState.REUSED)


class Sample(NamedTuple):
    """One attempt's use of one resource."""

    used: float
    asked: float | None
    state: AttemptState


class Use(NamedTuple):
    """Of one resource, by the attempts in which it was measured."""

    samples: list[Sample]
    #: Writes an amount of it.
    format: Callable[[float], str]

    def most(self) -> float:
        return max(sample.used for sample in self.samples)

    def typical(self) -> float:
        """Return the median of the successes, as failures often end early, or else of all."""
        done = [sample.used for sample in self.samples if sample.state is AttemptState.DONE]
        return median(done or [sample.used for sample in self.samples])

    def requests(self) -> list[float]:
        return sorted({sample.asked for sample in self.samples if sample.asked})

    def against_request(self, used: float) -> str:
        """Return `3.1G of 4G`, or for a ladder `9.2G of 4G to 16G`."""
        asked = [self.format(request) for request in self.requests()]
        if len(asked) > 1:
            asked = [f"{asked[0]} to {asked[-1]}"]
        return " of ".join([self.format(used), *asked])


def _format_cores(cores: float) -> str:
    return f"{cores:.1f}".removesuffix(".0")


@dataclass
class Function:
    """A function or a program, or several that are too many to list."""

    name: str
    records: list[TaskRecord] = field(default_factory=list)
    #: Its successes beyond the cap.
    counted: Total = field(default_factory=Total)
    is_several: bool = False

    @cached_property
    def states(self) -> Counter[AttemptState]:
        numbers = Counter(record.state for record in self.records)
        numbers[AttemptState.DONE] += self.counted.tasks
        return numbers

    @cached_property
    def _computed(self) -> list[tuple[TaskRecord, TaskNeeds]]:
        """What it takes to find a stored result says nothing of the function."""
        nothing = TaskNeeds()
        return [
            (record, record.needs or nothing)
            for record in self.records
            if record.state is not AttemptState.REUSED
        ]

    @cached_property
    def time(self) -> Use:
        samples = []
        for record, needs in self._computed:
            seconds = seconds_so_far(record)
            if seconds is not None:
                samples.append(Sample(seconds, needs.timeout, record.state))
        return Use(samples, display.duration)

    @cached_property
    def memory(self) -> Use:
        samples = [
            Sample(record.peak_memory, needs.memory, record.state)
            for record, needs in self._computed
            if record.peak_memory
        ]
        return Use(samples, format_memory)

    @cached_property
    def cores(self) -> Use:
        """The cores that each attempt has kept busy, on average over its time."""
        samples = [
            Sample(record.cpu_seconds / record.seconds, needs.cores, record.state)
            for record, needs in self._computed
            if record.cpu_seconds is not None and record.seconds
        ]
        return Use(samples, _format_cores)

    @cached_property
    def seconds(self) -> float:
        return self.counted.seconds + sum(sample.used for sample in self.time.samples)


def by_function(history: History) -> list[Function]:
    """Return the functions, with those that took longest first."""
    functions = {kind: Function(kind) for kind in dict.fromkeys(history.kinds)}
    for kind, record in zip(history.kinds, history.records, strict=True):
        functions[kind].records.append(record)
    for kind, total in history.beyond_cap.items():
        functions.setdefault(kind, Function(kind)).counted = total
    return sorted(functions.values(), key=lambda function: function.seconds, reverse=True)


def at_most(limit: int, functions: list[Function]) -> list[Function]:
    """Return so many functions, of which the last stands for all the rest."""
    if len(functions) <= limit:
        return functions
    rest = functions[limit - 1 :]
    others = Function(
        name=f"{len(rest):,} others",
        records=[record for function in rest for record in function.records],
        counted=in_all(function.counted for function in rest),
        is_several=True,
    )
    return [*functions[: limit - 1], others]


def in_all(totals: Iterable[Total]) -> Total:
    tasks, seconds = 0, 0.0
    for total in totals:
        tasks += total.tasks
        seconds += total.seconds
    return Total(tasks, seconds)
