"""What a cluster can ask for inside the caller's own job, where nothing is submitted."""

from collections.abc import Mapping
from typing import Any

from ..base.units import YEAR
from ..batch.systems.allocation import enclosing
from ..errors import InvalidOption
from . import defaults, options

NO_NEW_JOB = (
    "needs a new job, and a cluster in an allocation submits none. Use MPICluster.slurm() or "
    "another system's constructor"
)
_OF_A_SUBMISSION = ("account", "queue", "extra", "skip_directives", "exclusive", "after")
_OF_MORE_JOBS = ("pools", "head_options", "tasks_max", "max_retries")
#: The defaults of the enclosing system that describe the site, and not a submission.
_INHERITED = ("job_extra", "env", "interface", "python", "processes", "tls")


def completed(values: Mapping[str, Any]) -> dict[str, Any]:
    """By default it takes all the job's nodes, for as long as the job lasts."""

    def refuse(key: str, text: str) -> InvalidOption:
        return InvalidOption(f"{key}: {text}", (key,))

    for key, value in values.items():
        if key in options.LADDERS and len(value) > 1:
            raise refuse(key, f"a ladder {NO_NEW_JOB}")
        if key in _OF_A_SUBMISSION and value not in (None, (), (None,)):
            raise refuse(key, "the allocation has been made already, so leave this out")
        is_used = key in _OF_MORE_JOBS and value and value != (None,)
        if is_used or (key, value) in (("nworkers", 0), ("head", "job"), ("head", "here")):
            raise refuse(key, f"this {NO_NEW_JOB}")
    found = enclosing.find()
    site = {key: v for key, v in defaults.configured(found.system).items() if key in _INHERITED}
    return {**site, "nworkers": found.nodes, "walltime": (YEAR,), **values}
