"""Refuses what a site could never run, in the same words on every batch system."""

from collections.abc import Callable, Collection

from ..base.units import MIB, count, format_hms, format_memory
from ..errors import SubmissionRefused, did_you_mean
from .job import Job

#: For each field of a job: its keyword, and how to show what was asked and what is allowed.
_SHOWN: dict[str, tuple[str, Callable[[int], str], Callable[[int], str]]] = {
    "walltime": ("walltime", format_hms, format_hms),
    "nodes": ("nworkers", str, lambda n: count(n, "node")),
    "cpus": ("cpus_per_task", str, lambda n: count(n, "CPU")),
    "gpus": ("gpus", str, lambda n: count(n, "GPU")),
    "memory": ("memory", format_memory, lambda size: f"{size // MIB}M"),
}


def check_name(system: str, name: str, known: Collection[str], kind: str = "queue") -> None:
    if name not in known:
        raise SubmissionRefused(
            f"There is no {kind} {name!r}{did_you_mean(name, known) or '.'} "
            f"{system} has: {', '.join(known) or 'none'}."
        )


def check_limits(job: Job, queue: str | None, kind: str = "queue", /, **limits: int | None) -> None:
    """Refuse a job that is above a limit.

    Each limit is named as a field of the job, or as `total_cpus` if all its nodes share it.
    """
    for key, most in limits.items():
        field = key.removeprefix("total_")
        each = getattr(job, field) or 0
        nodes = 1 if field == key else job.nodes
        if most is None or most < 0 or each * nodes <= most:
            continue
        keyword, show_asked, show_allowed = _SHOWN[field]
        asked = f"{keyword}={show_asked(each)}"
        if nodes > 1:
            asked += f" on each of {nodes} nodes"
        owner = f"{kind} {queue}" if queue else "its queue"
        raise SubmissionRefused(
            f"{asked} is above the limit of {owner}, {show_allowed(most)}, so the job would never "
            "start. Ask for less, or choose another queue."
        )


def longest(limits: Collection[int | None]) -> int | None:
    """Return the longest limit of several places that may take a job. None is no limit."""
    if not all(limits):
        return None
    return max(filter(None, limits), default=None)
