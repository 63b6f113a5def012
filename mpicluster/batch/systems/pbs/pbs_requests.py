"""What we write to PBS, and what the user's own directives mean."""

import re
from collections.abc import Collection, Iterator, Mapping

from ....base.units import mebibytes
from ....errors import InvalidOption
from ... import directives
from ...directives import integer
from ...job import Job
from .pbs_replies import parse_size

#: What belongs to one job, node or shell, and so is not passed on to a new job.
OWN_VARIABLES = (
    r"PBS_(JOB|NODE|TASKNUM|MOMPORT|ARRAY|QUEUE|ACCOUNT|ENVIRONMENT|O_).*|NCPUS|ENVIRONMENT"
)
_FLAGS = "fhIVXz"


def legal_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_+.-]+", "_", name).lstrip("+.-")[:230] or "dask_job"


def settings(directive: str) -> Iterator[tuple[str, str]]:
    """Yield each option with its value. What -l and -W set has its own name, such as `select`."""
    words = iter(directives.words("pbs_extra", directive, commenters="", escapedquotes=""))
    for word in words:
        if not re.match(r"-\w", word):  # skip_directives=["place", "A"]
            yield (f"-{word}" if len(word) == 1 else word.lstrip("-")), ""
            continue
        option, value = word[:2], word[2:]
        if not value and word[1] not in _FLAGS:
            value = next(words, "")
        if option not in ("-l", "-W"):
            yield option, value
            continue
        for setting in value.split(","):
            name, _, value = setting.partition("=")
            yield name.strip(), value


def resources(job: Job, given: Mapping[str, str], skipped: Collection[str]) -> list[str]:
    """Ask for a chunk for each node, or for the job's totals if the site or the user wants those.

    PBS takes only one of the two forms.
    """
    is_total = "select" in skipped or given.keys() & {"ncpus", "mem", "ngpus"}
    times = job.nodes if is_total else 1
    amounts = {
        "ncpus": times * job.cpus if job.cpus else None,
        "mpiprocs": None if is_total else 1,
        "mem": f"{times * mebibytes(job.memory)}mb" if job.memory else None,
        "ngpus": times * job.gpus if job.gpus else None,
    }
    asked = [f"{key}={amount}" for key, amount in amounts.items() if amount and key not in skipped]
    if job.site:
        asked += job.site
    elif job.gpu_type:
        asked.append(f"gpu_type={job.gpu_type}")
    if is_total:
        return [f"-l {resource}" for resource in asked]
    return [
        "-l select=" + ":".join([str(job.nodes), *asked]),
        "-l place=scatter" + (":exclhost" if job.whole_nodes else ""),
    ]


def as_overridden(job: Job, settings: Mapping[str, str]) -> Job:
    """Return the job with the size that the user's own directives give it."""
    if "-J" in settings or "-I" in settings:
        raise InvalidOption.of("pbs_extra", "a cluster cannot be an array or an interactive job")
    job = job._replace(walltime=directives.seconds(settings.get("walltime", "")) or job.walltime)
    if "select" not in settings:
        cpus, gpus = (integer(settings.get(key)) or 0 for key in ("ncpus", "ngpus"))
        return job._replace(
            cpus=cpus // job.nodes or job.cpus,
            memory=(parse_size(settings.get("mem", "")) or 0) // job.nodes or job.memory,
            gpus=gpus // job.nodes or job.gpus,
        )
    chunks = [chunk.split(":") for chunk in settings["select"].split("+")]
    if sum(integer(chunk[0]) or 1 for chunk in chunks) != job.nodes:
        raise InvalidOption.of(
            "pbs_extra",
            f"select must ask for one chunk for each node, {job.nodes} in all; "
            "set their number with nworkers",
        )
    asked = [dict(item.partition("=")[::2] for item in chunk) for chunk in chunks]
    return job._replace(
        cpus=min(integer(chunk.get("ncpus", "")) or 0 for chunk in asked) or None,
        memory=min(parse_size(chunk.get("mem", "")) or 0 for chunk in asked) or None,
        gpus=min(integer(chunk.get("ngpus", "")) or 0 for chunk in asked) or None,
        exclusive=job.whole_nodes,
    )
