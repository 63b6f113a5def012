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
    """Check the values, and add the defaults: all the job's nodes, for as long as it lasts."""
    for key, value in values.items():
        if key in options.LADDERS and len(value) > 1:
            raise InvalidOption.of(key, f"a ladder {NO_NEW_JOB}")
        if key in _OF_A_SUBMISSION and value not in (None, (), (None,)):
            raise InvalidOption.of(key, "the allocation has been made already, so leave this out")
        if _needs_more_jobs(key, value):
            raise InvalidOption.of(key, f"this {NO_NEW_JOB}")
    found = enclosing.find()
    configured = defaults.configured(found.system)
    site = {key: value for key, value in configured.items() if key in _INHERITED}
    return {**site, "nworkers": found.nodes, "walltime": (YEAR,), **values}


def _needs_more_jobs(key: str, value: object) -> bool:
    if key in _OF_MORE_JOBS:
        return bool(value) and value != (None,)
    return (key, value) in (("nworkers", 0), ("head", "job"), ("head", "here"))
