"""What we write to Slurm, and what the user's own directives mean."""

import os
import re
from collections.abc import Collection, Iterator

from ....base.units import format_hms, mebibytes
from ....errors import InvalidOption
from ... import directives, runner
from ...job import Job
from .slurm_replies import split_id

#: As an entry of skip_directives, this leaves an amount of memory alone.
ALL_MEMORY = "--mem=0"
_SAME_OPTION = {
    "A": "account",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "G": "gpus-per-node",
    "gpus": "gpus-per-node",
    "gpus-per-task": "gpus-per-node",
    "J": "job-name",
    "M": "clusters",
    "cluster": "clusters",
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "requeue": "no-requeue",
    "oversubscribe": "exclusive",
    "t": "time",
}
#: sbatch lets these beat the script, so they are dropped when the script sets the option.
_VARIABLES_OF = {
    "account": ("SBATCH_ACCOUNT",),
    "partition": ("SBATCH_PARTITION",),
    "qos": ("SBATCH_QOS",),
    "time": ("SBATCH_TIMELIMIT",),
    "job-name": ("SBATCH_JOB_NAME",),
    "output": ("SBATCH_OUTPUT", "SBATCH_ERROR"),
    "mem": ("SBATCH_MEM_PER_",),
    "gpus-per-node": ("SBATCH_GPUS", "SBATCH_GRES"),
    "constraint": ("SBATCH_CONSTRAINT",),
    "reservation": ("SBATCH_RESERVATION",),
    "no-requeue": ("SBATCH_REQUEUE",),
}
_SITE_VARIABLES = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"),
)


def quote(value: str) -> str:
    """Quote for sbatch's own parser, in which a backslash escapes even within single quotes."""
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def settings(directive: str) -> Iterator[tuple[str, str]]:
    for name, value in directives.long_settings("slurm_extra", directive, _SAME_OPTION):
        if name == "gres" and "gpu" in value:
            yield "gpus-per-node", value
        else:
            yield name, value


def own_directives(job: Job) -> list[str]:
    """Return ours. If `queue` is a QOS, `site` says so."""
    if job.log and "\\" in str(job.log):
        raise InvalidOption.of("workdir", "Slurm cannot write a log to a path with a backslash")
    after = job.dependency_list(lambda job_id: split_id(job_id)[0])
    all_memory = "0" if job.whole_nodes and ALL_MEMORY not in job.skip else None
    values = {
        "job-name": job.name,
        "account": job.account,
        "qos" if job.site else "partition": job.queue,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": job.cpus,
        "exclusive": job.whole_nodes,
        "mem": f"{mebibytes(job.memory)}M" if job.memory else all_memory,
        "gpus-per-node": f"{job.gpu_type}:{job.gpus}" if job.gpu_type else job.gpus,
        "time": format_hms(job.walltime),
        "dependency": after,
        "kill-on-invalid-dep": "yes" if after else None,
        "chdir": job.folder,
        "output": str(job.log).replace("%", "%%") if job.log else None,
        "open-mode": "append",
        "comment": job.token,
        "no-requeue": True,
    }
    return directives.long_options(values.items(), quote)


def environment(options: Collection[str]) -> dict[str, str]:
    """Return the variables for the sbatch of a script that sets these options."""
    dropped = ["SBATCH_WAIT", "SBATCH_ARRAY_INX"]
    for option in options:
        dropped += _VARIABLES_OF.get(option, ())
    if "SLURM_JOB_ID" in os.environ:  # srun would read the outer job's as its options
        dropped += ["SLURM_", "SLURMD_", "SRUN_"]
    kept = {key: os.environ[key] for key in _SITE_VARIABLES if key in os.environ}
    return runner.environment(tuple(dropped)) | kept
