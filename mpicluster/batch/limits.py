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
    """Each limit is named as a field of the job, or as `total_cpus` if all its nodes share it."""
    for key, most in limits.items():
        field = key.removeprefix("total_")
        each, nodes = getattr(job, field) or 0, 1 if field == key else job.nodes
        if most is not None and 0 <= most < each * nodes:
            keyword, asked, allowed = _SHOWN[field]
            raise SubmissionRefused(
                f"{keyword}={asked(each)}{f' on each of {nodes} nodes' if nodes > 1 else ''} is "
                f"above the limit of {f'{kind} {queue}' if queue else 'its queue'}, {allowed(most)}"
                ", so the job would never start. Ask for less, or choose another queue."
            )


def longest(limits: Collection[int | None]) -> int | None:
    """Of several places that may take a job. None is no limit."""
    return max(filter(None, limits), default=None) if all(limits) else None
