"""The job that the caller is already in. A cluster there is a local job with the enclosing system's
launcher, so that it can be ended while the allocation goes on.

Its id is the enclosing system's name, the enclosing job's id and a number, joined by commas.
"""

import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....base.states import Cause, JobState, JobStatus
from ....base.units import YEAR, count, format_memory
from ....errors import InvalidOption, SubmissionRefused, Unanswered
from ... import get, names, runner
from ...job import Job
from ...launchers import Launcher, Mpi
from ...system import BatchSystem
from ..local import ENCLOSING_ENDED, ID_PREFIX, LASTS_AS_LONG_AS, Local, entry_path, read_entry
from . import enclosing

#: Those that describe the job. The others describe a step or its tasks, and srun would obey them.
_SLURMS_TO_KEEP = (
    r"SLURM_(JOB_?(ID|_\w+)|NODELIST|CONF\w*|JWT|MEM_PER_\w+|MPI_TYPE|TASKS_PER_NODE"
    r"|THREADS_PER_CORE)"
)
#: A system's word on a job's end can come so long after the end on its node.
_LAG_SECONDS = 30.0


class _Site(NamedTuple):
    """What `fit` notes in a job's `site`."""

    system: str
    job_id: str
    lasts_as_long_as: str
    asked_walltime: str


def _site(job: Job) -> _Site:
    assert job.site
    return _Site(*job.site)


def enclosing_system(job: Job) -> BatchSystem:
    return get(_site(job).system)


def _enclosing(job_id: str) -> JobStatus | None:
    name, outer, _ = job_id.split(",")
    system = get(name)
    with suppress(Unanswered):
        return system.poll([outer]).get(outer) or system.history(outer, "")
    return None


def _end_with(outer: JobStatus | None) -> JobStatus | None:
    if outer is None or outer.state not in (JobState.ENDING, JobState.ENDED):
        return None
    if outer.state is JobState.ENDING:  # how is not known yet
        return JobStatus(JobState.ENDING)
    has_just_ended = outer.cause in (None, Cause.FINISHED, Cause.CRASH)
    reason = f"{ENCLOSING_ENDED} ({outer.reason or outer.cause})"
    return JobStatus(JobState.ENDED, Cause.STOPPED if has_just_ended else outer.cause, reason)


def _awaited_end(seen: JobStatus, job_id: str) -> JobStatus | None:
    """Only the enclosing system knows whether its job was cancelled, or has simply ended."""
    if seen.reason != ENCLOSING_ENDED:
        return None
    is_recent = time.time() - entry_path(job_id).stat().st_mtime < _LAG_SECONDS
    return JobStatus(JobState.ENDING) if is_recent else None


def _with_limit_of(outer: JobStatus | None, seen: JobStatus, job_id: str) -> JobStatus:
    """Add the enclosing job's time limit, which can be changed while it runs."""
    entry = read_entry(job_id)
    if outer is None or not outer.time_limit:
        return seen
    if entry is None or not entry.started or not entry.walltime:
        return seen
    used = time.time() - entry.started
    limit = min(entry.walltime, used + outer.time_limit - (outer.time_used or 0))
    return seen._replace(time_limit=limit, time_used=used)


class Allocation(Local):
    name = "allocation"
    remote = True
    submits = False

    def own_directives(self, job: Job) -> list[str]:
        return []

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        found = enclosing.find()
        return [self._fit(job, found) for job in jobs]

    def _fit(self, job: Job, found: enclosing.Enclosing) -> Job:
        excess = None
        if job.nodes > found.nodes:
            excess = f"nworkers={job.nodes}", count(found.nodes, "node")
        elif job.cpus and found.cpus and job.cpus > found.cpus:
            excess = f"cpus_per_task={job.cpus}", f"{count(found.cpus, 'CPU')} on a node"
        elif job.memory and found.memory and job.memory > found.memory:
            excess = f"memory={format_memory(job.memory)}", format_memory(found.memory)
        if excess:
            asked, available = excess
            raise SubmissionRefused(f"{asked} is more than job {found.job_id} has, {available}")
        if job.gpu_type:
            raise InvalidOption.of(
                "gpus", "the allocation has its GPUs already; give just a number"
            )
        return job._replace(
            cpus=job.cpus or found.cpus,
            memory=job.memory or found.memory,
            walltime=max(1, int(min(job.walltime, found.time_left or YEAR))),
            site=(found.system, found.job_id, found.lasts_as_long_as, str(job.walltime)),
        )

    def enforced_walltime(self, job: Job) -> int:
        """Return what the user asked for. The enclosing system keeps its own limit."""
        return int(_site(job).asked_walltime)

    def is_own_id(self, job_id: str) -> bool:
        return not job_id.isdigit()

    def job_environment(self, job: Job) -> dict[str, str]:
        site = _site(job)
        env = {
            name: value
            for name, value in super().job_environment(job).items()
            if not name.startswith("SLURM_") or re.fullmatch(_SLURMS_TO_KEEP, name)
        }
        if site.system == "slurm":  # the caller may be a step, which holds the job's CPUs
            env |= {"SLURM_OVERLAP": "1", "SLURM_EXPORT_ENV": "ALL"}
        env[ID_PREFIX] = f"{site.system},{site.job_id},"
        env[LASTS_AS_LONG_AS] = site.lasts_as_long_as
        return env

    def submit(self, job: Job, script: Path) -> str:
        """Waits a moment for the script's first sign of life, as it is never queued."""
        job_id = super().submit(job, script)
        deadline = time.monotonic() + 1
        while job.folder and not (job.folder / "started").exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        return job_id

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        statuses = super().poll(ids)
        for job_id, seen in statuses.items():
            if seen.state is JobState.RUNNING:
                statuses[job_id] = _with_limit_of(_enclosing(job_id), seen, job_id)
            elif seen.cause is not Cause.FINISHED:
                end = _end_with(_enclosing(job_id)) or _awaited_end(seen, job_id)
                if end:
                    statuses[job_id] = end._replace(mark=seen.mark)
        return statuses

    def history(self, job_id: str, token: str) -> JobStatus | None:
        """Return how the enclosing job ended. If that is not known, it counts as stopped."""
        end = _end_with(_enclosing(job_id))
        if end is None:
            return None
        return end._replace(state=JobState.ENDED, cause=end.cause or Cause.STOPPED)

    def plain_id(self, job_id: str) -> str:
        return job_id.split(",")[1]

    def sign_in_log(self, lines: Sequence[str]) -> tuple[Cause, list[str]] | None:
        for name in names():
            sign = get(name).sign_in_log(lines)
            if sign:
                return sign
        return None

    @staticmethod
    def launcher(job: Job, mpi: Mpi) -> Launcher:
        own = enclosing_system(job).launcher(job, mpi)
        if own.command[0] == "srun":
            words = [*own.command, f"--nodes={job.nodes}", "--whole"]
            if gpus := enclosing.slurm_gpus_per_node():  # or it gets those of one of its tasks
                words.append(f"--gpus-per-node={gpus}")
            return own._replace(command=words)
        return own

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        cpus, memory = enclosing_system(job).allocation(job)
        return job.cpus or cpus, memory

    def gives_one_thread_per_core(self) -> bool:
        return get("slurm").gives_one_thread_per_core()

    def cores(self) -> int | None:
        return get("slurm").cores()

    def gpus(self, job: Job) -> int | None:
        if job.gpus is not None:
            return job.gpus
        for name in runner.GPU_VARIABLES:
            if os.environ.get(name):
                return len(os.environ[name].split(","))
        return None


SYSTEM = Allocation()
