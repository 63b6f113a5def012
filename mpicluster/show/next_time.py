"""What to ask for next time, where the record makes that clear. Pure."""

import math
from collections.abc import Iterator, Sequence

from .. import batch
from ..base.states import Cause
from ..base.units import GIB, MIB, format_clock, format_memory
from ..jobs.advice import LEAST_SECONDS
from ..jobs.snapshot import Info
from ..request import DEFAULT_POOL
from ..store.task_log import AttemptState
from . import display
from .function_use import SETBACKS, Function, Sample, Use
from .job_runs import JobRun

#: What is advised, over the most that was used.
MEMORY_ROOM, TIME_ROOM = 1.25, 1.5
#: An attempt that ended badly with this share of its request has met it.
_AT_LIMIT = 0.98
#: If this share of the attempts had to run again on more, the ladder starts too low.
_TOO_MANY = 0.2
#: A task that met its timeout, where the others took less than this share of it, may hang.
_FAR_BELOW = 0.25


def _memory_value(size: float) -> str:
    if size > GIB / 2:
        return f'memory="{math.ceil(size / GIB)}G"'
    return f'memory="{100 * math.ceil(size / (100 * MIB))}M"'


def _time_value(keyword: str, seconds: float) -> str:
    if seconds > 3600:
        return f'{keyword}="{math.ceil(seconds / 3600)}h"'
    return f'{keyword}="{math.ceil(seconds / 60)}m"'


def _at_limit(use: Use) -> list[Sample]:
    return [
        sample
        for sample in use.samples
        if sample.state in SETBACKS and sample.asked and sample.used >= _AT_LIMIT * sample.asked
    ]


def _highest_request(samples: Sequence[Sample], state: AttemptState) -> float:
    return max((sample.asked or 0 for sample in samples if sample.state is state), default=0)


def _successes(use: Use) -> list[float]:
    return [sample.used for sample in use.samples if sample.state is AttemptState.DONE]


def _enough_for_most(amounts: list[float]) -> float:
    """Return what nine in ten stay within. The ladder's later values are for the rest."""
    return sorted(amounts)[len(amounts) * 9 // 10]


def _on_memory(function: Function) -> str | None:
    name, use = function.name, function.memory
    outgrown, peaks = _at_limit(use), _successes(use)
    if limit := _highest_request(outgrown, AttemptState.FAILED):
        more = _memory_value(2 * limit)
        return f"{name} ran out of memory at {format_memory(limit)}: try {more}."
    if not peaks or not use.requests():
        return None
    if len(outgrown) >= _TOO_MANY * len(peaks):
        enough = _memory_value(MEMORY_ROOM * _enough_for_most(peaks))
        attempts = display.amount(len(outgrown), "attempt")
        return f"{name} lost {attempts} to too little memory: start its list at {enough}."
    peak, least = use.most(), use.requests()[0]
    if least >= GIB and 2 * MEMORY_ROOM * peak <= least:
        enough = _memory_value(MEMORY_ROOM * peak)
        return f"{name} peaked at {use.against_request(peak)}: {enough} would do."
    return None


def _on_timeout(function: Function) -> str | None:
    name, use = function.name, function.time
    overdue, times = _at_limit(use), _successes(use)
    if limit := _highest_request(overdue, AttemptState.FAILED):
        met = f"{name} met its timeout of {display.duration(limit)}"
        if times and max(times) < _FAR_BELOW * limit:
            longest = display.duration(max(times))
            return f"{met}, and no success took over {longest}: see whether it hangs."
        return f"{met}: try {_time_value('timeout', 2 * limit)}."
    if times and len(overdue) >= _TOO_MANY * len(times):
        enough = _time_value("timeout", TIME_ROOM * _enough_for_most(times))
        attempts = display.amount(len(overdue), "attempt")
        return f"{name} lost {attempts} to its timeout: start its list at {enough}."
    return None


def _on_cores(function: Function) -> str | None:
    use = function.cores
    if not (_successes(use) and use.requests()) or function.seconds < LEAST_SECONDS:
        return None
    needs = {record.needs for record in function.records if record.needs}
    if any(asked.gpus or (asked.ranks or 1) > 1 for asked in needs):
        return None  # their cores wait for a device, or are as many as their ranks
    enough = max(1, math.ceil(round(use.most(), 1)))
    if 2 * enough > use.requests()[0]:
        return None
    busy = use.against_request(use.most())
    return f"{function.name} kept at most {busy} cores busy: ask for {enough}."


def _on_walltime(info: Info, jobs: Sequence[JobRun]) -> Iterator[str]:
    """Only of work that came to its end in one job of each pool, whose time it thus shows."""
    if info.cause is not Cause.FINISHED or info.tasks.failed:
        return
    for pool in info.pools:
        runs = [job for job in jobs if job.attempt.pool == pool.name and job.seconds]
        if len(runs) != 1:
            continue
        seconds, walltime = runs[0].seconds or 0, runs[0].attempt.resources.walltime
        if seconds >= LEAST_SECONDS and 2 * TIME_ROOM * seconds <= walltime:
            whose = "The job" if pool.name == DEFAULT_POOL else f"The job of pool {pool.name}"
            enough = _time_value("walltime", TIME_ROOM * seconds)
            yield (
                f"{whose} ran for {format_clock(seconds)} of {format_clock(walltime)}: {enough} "
                "would do, and may start sooner."
            )


def advice(info: Info, jobs: Sequence[JobRun], functions: Sequence[Function]) -> list[str]:
    """Return sentences on the jobs' requests, and then on the tasks'."""
    sentences: list[str | None] = list(info.advice)
    is_resumed = any(function.states[AttemptState.REUSED] for function in functions)
    if info.system != batch.LOCAL and not is_resumed:
        sentences += _on_walltime(info, jobs)
    for function in functions:
        if not function.is_several:
            sentences += [_on_memory(function), _on_timeout(function), _on_cores(function)]
    return [sentence for sentence in sentences if sentence]
