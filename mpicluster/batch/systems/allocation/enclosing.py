"""Finds the job that this process is in, and what that job was given."""

import os
import re
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....base import files
from ....base.units import clock_seconds
from ....errors import InvalidRequest, Unanswered
from ... import directives, runner


class Enclosing(NamedTuple):
    system: str
    job_id: str
    nodes: int
    time_left: float | None
    #: Of its smallest node. None where each rank can tell for itself, or nobody can.
    cpus: int | None = None
    memory: int | None = None
    #: A file that the system removes at the job's end, when it may overlook a detached process.
    lasts_as_long_as: str = ""


def _has_ended(variable: str) -> InvalidRequest:
    return InvalidRequest(
        f"{variable} names job {os.environ[variable]}, which is not running. Call "
        "MPICluster.allocation() while the job runs"
    )


def _time_left(limit: int | None, written_at_start: str | Path) -> float | None:
    if not limit:
        return None
    return limit - (time.time() - os.path.getmtime(written_at_start))


def _flux() -> Enclosing | None:
    from ..flux import parse_submission

    def ask(*question: str) -> str:
        return runner.run(["flux", *question]).checked()

    if "FLUX_URI" not in os.environ or not shutil.which("flux"):
        return None
    job_id = parse_submission(runner.run(["flux", "getattr", "jobid"]).out)
    if job_id:
        nodes, cores = map(int, re.findall("[0-9]+", ask("resource", "info"))[:2])
        left = float(ask("job", "timeleft"))
        return Enclosing("flux", job_id, nodes=nodes, time_left=left, cpus=cores // nodes)
    if "FLUX_JOB_ID" in os.environ:
        raise InvalidRequest(
            "A job of `flux run` or `flux submit` cannot start more ranks. Call "
            "MPICluster.allocation() under `flux alloc` or `flux batch`"
        )
    return None


def _slurm() -> Enclosing | None:
    from ..slurm.slurm_replies import GONE, query

    number = os.environ.get("SLURM_JOB_ID")
    if not number:
        return None
    reply = query("squeue", "--noheader", f"--jobs={number}", "--format=%A %i %T %D %L")
    for line in reply.checked(GONE).splitlines():
        match line.split():
            case [own, job_id, "RUNNING", nodes, left] if own == number:
                return Enclosing("slurm", job_id, nodes=int(nodes), time_left=clock_seconds(left))
    raise _has_ended("SLURM_JOB_ID")


def slurm_gpus_per_node() -> int:
    """Of the enclosing job's node that has the fewest, however they were asked for."""
    from ..slurm.slurm_replies import query

    details = query("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"]).checked()
    of_nodes = re.findall(r"^ +Nodes=.* GRES=(.*)$", details, re.M)
    counts = [re.findall(r"\bgpu(?::[^:(,]+)?(?::|\(CNT:)([0-9]+)", gres) for gres in of_nodes]
    return min((sum(map(int, own)) for own in counts), default=0)


def _pbs() -> Enclosing | None:
    from ..pbs.pbs_replies import listed_jobs, parse_size, short_id

    job_id = os.environ.get("PBS_JOBID")
    node_file = os.environ.get("PBS_NODEFILE")
    if not (job_id and node_file):
        return None
    job = listed_jobs([job_id]).get(short_id(job_id), {})
    if job.get("job_state") != "R":
        raise _has_ended("PBS_JOBID")
    cpus: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    chunks = re.findall(r"\((.*?)\)", job["exec_vnode"])
    for place, chunk in zip(job["exec_host"].split("+"), chunks, strict=True):
        host = place.partition("/")[0]
        cpus[host] += sum(map(int, re.findall(r":ncpus=([0-9]+)", chunk)))
        memory[host] += sum(parse_size(size) or 0 for size in re.findall(r":mem=(\w+)", chunk))
    limit = directives.seconds(job.get("Resource_List.walltime", ""))
    return Enclosing(
        "pbs",
        job_id,
        nodes=len(cpus),
        time_left=_time_left(limit, node_file),  # qstat's count lags
        cpus=min(cpus.values()) or None,
        memory=min(memory.values()) or None,
        lasts_as_long_as=node_file,
    )


def _gridengine() -> Enclosing | None:
    from ...launchers import gridengine_slots
    from ..gridengine.gridengine_replies import job_details
    from ..gridengine.gridengine_resources import parse_size

    job_id = os.environ.get("JOB_ID")
    spool = os.environ.get("SGE_JOB_SPOOL_DIR")
    if not (job_id and spool):
        return None
    path = Path(spool, "config")
    text = files.read_text(path)
    if text is None:
        raise _has_ended("JOB_ID")
    asked = job_details([job_id]).get(job_id, {}).get("hard resource_list", "")
    queue = runner.run(["qconf", "-sq", os.environ.get("QUEUE", "")]).out
    times = re.findall(r"\bh_rt[= ]+([0-9:]+)", f"{asked} {queue}")
    limit = min(filter(None, map(directives.seconds, times)), default=None)
    slots = gridengine_slots()
    return Enclosing(
        "gridengine",
        job_id,
        nodes=len(slots),
        time_left=_time_left(limit, path),
        cpus=min(slots.values()),
        memory=parse_size("".join(re.findall(r"^h_rss=(.*)", text, re.M))),
        lasts_as_long_as=str(path),
    )


def _lsf() -> Enclosing | None:
    from ..lsf import SYSTEM

    job_id = os.environ.get("LSB_JOBID")
    hosts = os.environ.get("LSB_MCPU_HOSTS", "").split()
    if not (job_id and hosts):
        return None
    left = None
    with suppress(Unanswered):  # then the job's end comes unannounced
        seen = SYSTEM.poll([job_id]).get(job_id)
        if seen is None or seen.cause:
            raise _has_ended("LSB_JOBID")
        if seen.time_limit:
            left = seen.time_limit - (seen.time_used or 0)
    slots = [int(number) for number in hosts[1::2]]
    return Enclosing(
        "lsf",
        job_id,
        nodes=len(slots),
        time_left=left,
        cpus=min(slots),
        lasts_as_long_as=os.environ.get("LSB_DJOB_HOSTFILE", ""),
    )


def find() -> Enclosing:
    """Return the job that this process is in, or raise InvalidRequest."""
    # Flux comes first, since it is often run inside another system's job.
    for look in (_flux, _slurm, _pbs, _gridengine, _lsf):
        found = look()
        if found:
            return found
    raise InvalidRequest(
        "This process is not inside a batch job, so there is no allocation to use. Call it under "
        "salloc, qsub -I or the like, or in a batch script; or submit a job with "
        "MPICluster.slurm() or another system's constructor"
    )
