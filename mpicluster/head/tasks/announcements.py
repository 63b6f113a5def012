"""The words for a retry, and for its failure. Tasks are given by their names."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...base.states import Cause
from ...base.units import count, format_clock, format_hms, format_memory, format_time_of_day
from ...errors import AttemptsExhausted
from ...jobs.causes import more_memory
from ...request import Resources
from ...store.record import Launch


class FailedAttempt(NamedTuple):
    job: str
    cause: Cause
    resources: Resources

    def __str__(self) -> str:
        memory = self.resources.memory
        size = f" at {format_memory(memory)}" if memory else ""
        what = {
            Cause.OUT_OF_MEMORY: f"ran out of memory{size}",
            Cause.WALLTIME: f"ran out of time at {format_hms(self.resources.walltime)}",
            Cause.CRASH: "crashed",
            Cause.NODE_FAILURE: "was hit by a node failure",
        }.get(self.cause, f"was {self.cause}")
        return f"{self.job} {what}"


def _changes(before: Resources, after: Resources) -> str:
    texts = before.texts()
    return " ".join(
        f"{key}={text}" for key, text in after.texts().items() if text != texts.get(key)
    )


def retry(
    failed: FailedAttempt, how: str, resources: Resources, attempt: int, attempts: int
) -> str:
    changes = _changes(failed.resources, resources) or "the same resources"
    text = f"{failed}; retrying {how} with {changes}"
    return text + (f" (attempt {attempt} of {attempts})" if attempts > 1 else "")


def handover(old: Launch, how: str, resources: Resources, outlasting: Mapping[str, float]) -> str:
    changes = _changes(old.group.rung(old.rung), resources)
    text = f"{old} nears its walltime; the work goes on {how}"
    if changes:
        text += f" with {changes}"
    for task, seconds in list(outlasting.items())[:3]:
        text += f". Task {task} has been running for {format_clock(seconds)}"
    if outlasting:
        text += ", and starts again unless it finishes in time"
    return text


def large_job(how: str, usual: Resources, large: Resources) -> str:
    return (
        f"A task asks for more than the jobs have, so it runs {how} with {_changes(usual, large)}"
    )


def renewal(old: Launch, how: str, new: Launch) -> str:
    earliest = format_time_of_day(time.time() + new.job.walltime)
    return (
        f"{old} nears its walltime with nothing to do; its results are kept {how}, on "
        f"{count(new.nodes, 'node')}, until {earliest} (later, if that job has to wait). Unless "
        "tasks are submitted, no further job is bought, and they are dropped then."
    )


def results_dropped(launch: Launch, results: int) -> str:
    return (
        f"{launch} reaches its walltime, and was kept only to hold results. So "
        f"{count(results, 'result')} had to go: submit again what you need."
    )


def head_walltime(
    launch: Launch, left: float, has_continuation: bool, running: Mapping[str, float]
) -> str:
    text = f"{launch} reaches its walltime in {format_clock(left)}, and "
    if has_continuation:
        text += "the next job then runs the script again."
    else:
        text += "the cluster ends with it. Save your results now."
    for task, seconds in running.items():
        text += f" Task {task} has been running for {format_clock(seconds)}."
    return text


def program_out_of_memory(launch: Launch, task: str) -> str:
    memory = launch.job.memory
    size = f" ({format_memory(memory)} per node)" if memory else ""
    return (
        f"A program of task {task} ran out of memory in {launch}{size}, and the kernel killed it. "
        + more_memory(memory)
    )


def cut_short(
    task: str, seconds: float, failed: FailedAttempt, then: Resources, used: int, allowed: int
) -> str:
    text = f"{failed}, after task {task} had run for {format_clock(seconds)}"
    if used >= allowed:
        return f"{text}; no attempt is left for it"
    changes = _changes(failed.resources._replace(memory=then.memory), then) or "the same walltime"
    return f"{text}; retrying it with {changes} (attempt {used + 1} of {allowed})"


def lost_data(launch: Launch, names: Sequence[str]) -> str:
    return (
        f"{count(len(names), 'scattered value')}, such as {names[0]}, went with a worker of "
        f"{launch}. Scattered data cannot be computed again, so the futures that need it are "
        "cancelled: scatter it anew."
    )


def exhausted(task: str, failed_attempts: Sequence[FailedAttempt]) -> AttemptsExhausted:
    last = failed_attempts[-1]
    lines = [f"Task {task} failed ({last.cause}) after {count(len(failed_attempts), 'attempt')}:"]
    lines += [f"  {failed} ({failed.resources})" for failed in failed_attempts]
    ladder = {Cause.OUT_OF_MEMORY: "memory", Cause.WALLTIME: "walltime"}.get(last.cause)
    lines.append(f"Add a larger value to {ladder}." if ladder else "See cluster.logs().")
    return AttemptsExhausted("\n".join(lines))


def worker_out_of_memory(launch: Launch, limit: int, names: Sequence[str]) -> str:
    tasks = f" while running {' or '.join(names[:3])}" if names else ""
    return (
        f"A worker of {launch} ran out of memory (its limit is {format_memory(limit)}){tasks}. "
        + more_memory(launch.job.memory)
    )
