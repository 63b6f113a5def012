"""The words for a retry, and for its failure."""

from collections.abc import Sequence
from typing import NamedTuple

from dask.typing import Key

from ..base.errors import AttemptsExhausted
from ..base.states import Cause
from ..base.units import count, format_hms, format_memory
from ..jobs.causes import more_memory
from ..request import Resources
from ..store.record import Launch


class FailedAttempt(NamedTuple):
    job: str
    cause: Cause
    resources: Resources

    def __str__(self) -> str:
        memory = self.resources.memory
        what = {
            Cause.OUT_OF_MEMORY: "ran out of memory"
            + (f" at {format_memory(memory)}" if memory else ""),
            Cause.WALLTIME: f"ran out of time at {format_hms(self.resources.walltime)}",
            Cause.CRASH: "crashed",
            Cause.NODE_FAILURE: "was hit by a node failure",
        }.get(self.cause, f"was {self.cause}")
        return f"{self.job} {what}"


def retry(
    failed: FailedAttempt, how: str, resources: Resources, attempt: int, attempts: int
) -> str:
    before = failed.resources.texts()
    changes = [
        f"{key}={text}" for key, text in resources.texts().items() if text != before.get(key)
    ]
    text = f"{failed}; retrying {how} with {' '.join(changes) or 'the same resources'}"
    return text + (f" (attempt {attempt} of {attempts})" if attempts > 1 else "")


def exhausted(key: Key, failed_attempts: Sequence[FailedAttempt]) -> AttemptsExhausted:
    last = failed_attempts[-1]
    lines = [f"Task {key!r} failed ({last.cause}) after {count(len(failed_attempts), 'attempt')}:"]
    lines += [f"  {failed} ({failed.resources})" for failed in failed_attempts]
    ladder = {Cause.OUT_OF_MEMORY: "memory", Cause.WALLTIME: "walltime"}.get(last.cause)
    lines.append(f"Add a larger value to {ladder}." if ladder else "See cluster.logs().")
    return AttemptsExhausted("\n".join(lines))


def worker_out_of_memory(launch: Launch, limit: int, keys: Sequence[Key]) -> str:
    tasks = f" while running {keys[0]!r}" if keys else ""
    return (
        f"A worker of {launch} ran out of memory (its limit is {format_memory(limit)}){tasks}. "
        + more_memory(launch.job.memory)
    )
