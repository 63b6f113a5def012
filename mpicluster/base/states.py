"""What a job is doing and why it ended, in the same words on every batch system."""

from enum import Enum
from typing import NamedTuple


class StrEnum(str, Enum):
    """An enum that prints, compares and is stored as its value."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


class JobState(StrEnum):
    """How a batch job is. It compares equal to its text, as in `job.state == "ended"`.

    The states are "queued", "running", "ending" and "ended". It is "unknown" while the batch system
    does not tell.
    """

    QUEUED = "queued"
    RUNNING = "running"
    ENDING = "ending"
    ENDED = "ended"
    UNKNOWN = "unknown"


class Cause(StrEnum):
    """Why a job or a cluster ended. It compares equal to its text, as in `info.cause == "crash"`.

    It ended well if it is "finished" or "stopped". The failures are "out of memory", "walltime",
    "crash", "node failure", "preempted", "cancelled", "could not start", "refused", "not accepted",
    "head lost", "tasks failed" and "script failed".
    """

    FINISHED = "finished"
    STOPPED = "stopped"
    OUT_OF_MEMORY = "out of memory"
    WALLTIME = "walltime"
    CRASH = "crash"
    NODE_FAILURE = "node failure"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    COULD_NOT_START = "could not start"
    REFUSED = "refused"
    NOT_ACCEPTED = "not accepted"
    HEAD_LOST = "head lost"
    TASKS_FAILED = "tasks failed"
    SCRIPT_FAILED = "script failed"

    @property
    def is_failure(self) -> bool:
        """Whether it is any but "finished" and "stopped"."""
        return self not in (Cause.FINISHED, Cause.STOPPED)


class JobStatus(NamedTuple):
    """What a batch system says about one job."""

    state: JobState
    #: Why it ended. CRASH is any bad end for which the system names no better cause.
    cause: Cause | None = None
    #: Why it waits or ended, in the system's words.
    reason: str = ""
    #: It is queued, but will never start, so we cancel it.
    never_starts: bool = False
    expected_start: str | None = None
    #: Text that holds the job's token if it is ours. None if the reply cannot tell.
    mark: str | None = None
    #: Seconds, by the system's own count: a limit can be changed, and a suspension may not count.
    time_limit: float | None = None
    time_used: float | None = None
    is_suspended: bool = False
    #: It is queued because the user has as many jobs running as the site allows.
    is_over_quota: bool = False

    def time_left(self, walltime: float, elapsed: float) -> float:
        used = elapsed if self.time_used is None else min(elapsed, self.time_used)
        return (self.time_limit or walltime) - used


class Verdict(NamedTuple):
    """Why a job ended."""

    cause: Cause
    #: Completes a sentence that begins with the job: "ran out of memory after 3:07".
    summary: str
    evidence: tuple[str, ...] = ()
    remedy: str = ""
