"""What we write to PBS, and what the user's own directives mean."""

import re
from collections.abc import Iterator, Mapping

from ....base.errors import InvalidRequest
from ... import directives
from ...directives import integer
from ...job import Job
from .replies import parse_size

#: What belongs to one job, node or shell, and so is not passed on to a new job.
OWN_VARIABLES = (
    r"PBS_(JOB|NODE|TASKNUM|MOMPORT|ARRAY|QUEUE|ACCOUNT|ENVIRONMENT|O_).*|NCPUS|ENVIRONMENT"
)
_FLAGS = "fhIVXz"


def legal_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_+.-]+", "_", name).lstrip("+.-")[:230] or "dask_job"


def settings(directive: str) -> Iterator[tuple[str, str]]:
    """Each option with its value. What -l and -W set goes by its own name, such as `select`."""
    words = iter(directives.words("pbs_extra", directive, commenters="", escapedquotes=""))
    for word in words:
        if not re.match(r"-\w", word):  # skip_directives=["place", "A"]
            yield (f"-{word}" if len(word) == 1 else word.lstrip("-")), ""
            continue
        option, value = word[:2], word[2:] or ("" if word[1] in _FLAGS else next(words, ""))
        if option not in ("-l", "-W"):
            yield option, value
            continue
        for setting in value.split(","):
            name, _, value = setting.partition("=")
            yield name.strip(), value


def as_overridden(job: Job, settings: Mapping[str, str]) -> Job:
    if "-J" in settings or "-I" in settings:
        raise InvalidRequest("pbs_extra: a cluster cannot be an array or an interactive job")
    job = job._replace(walltime=directives.seconds(settings.get("walltime", "")) or job.walltime)
    if "select" not in settings:
        return job
    chunks = [chunk.split(":") for chunk in settings["select"].split("+")]
    if sum(integer(chunk[0]) or 1 for chunk in chunks) != job.nodes:
        raise InvalidRequest(
            f"pbs_extra: select must ask for one chunk for each node, {job.nodes} in all; "
            "set their number with nworkers"
        )
    asked = [dict(item.partition("=")[::2] for item in chunk) for chunk in chunks]
    return job._replace(
        cpus=min(integer(chunk.get("ncpus", "")) or 0 for chunk in asked) or None,
        memory=min(parse_size(chunk.get("mem", "")) or 0 for chunk in asked) or None,
        gpus=min(integer(chunk.get("ngpus", "")) or 0 for chunk in asked) or None,
        exclusive=job.whole_nodes,
    )
