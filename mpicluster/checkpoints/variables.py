"""The variables of the environment that a result depends on."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping

#: Code that has one of these names may read any variable that its text names.
READERS = frozenset(["environ", "getenv"])
_IN_SHELL = re.compile(r"\$\{?([A-Za-z_]\w*)")
#: These say where a call runs, and so differ in the job that continues a campaign. A program on
#: the PATH counts by its content.
_OF_PLACE = re.compile(
    r"(SLURM|PBS|SGE|LSB|LSF|FLUX|PALS|PMI|PMIX|OMPI|HYDRA|DASK|MPICLUSTER|SSH|XDG|JOB|PE)_.*"
    r"|.*_(NUM_THREADS|VISIBLE_DEVICES)|ZE_AFFINITY_MASK|GPU_DEVICE_ORDINAL|NSLOTS|NHOSTS|NCPUS"
    r"|TMPDIR|TMP|TEMP|HOSTNAME|HOST|PATH|PWD|OLDPWD|SHLVL|_"
)
#: These tell the members of a job array apart.
_OF_MEMBER = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "SGE_TASK_ID", "LSB_JOBINDEX")
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "JOB_ID", "LSB_JOBID")


def in_line(word: str) -> list[str]:
    return _IN_SHELL.findall(word)


def among(*texts: Collection[str]) -> set[str]:
    """Return the variables that are set, and that one of these texts names."""
    return {name for name in os.environ if any(name in own for own in texts)}


def _is_folder_of_job(value: str, env: Mapping[str, str]) -> bool:
    """Each centre has its own name for a job's scratch folder."""
    numbers = {env[name].partition(".")[0] for name in _JOB_IDS if name in env}
    return os.path.isabs(value) and not numbers.isdisjoint(re.split(r"[/._-]", value))


def _digest(name: str, env: Mapping[str, str]) -> str | None:
    """Not the value itself, which may be a secret. None if it is unset, or does not count."""
    if name not in env or _is_folder_of_job(env[name], env):
        return None
    if _OF_PLACE.fullmatch(name) and name not in _OF_MEMBER:
        return None
    return hashlib.sha256(os.fsencode(env[name])).hexdigest()[:32]


def digests(names: Iterable[str], env: Mapping[str, str]) -> dict[str, str | None]:
    return {name: _digest(name, env) for name in sorted(names)}


def first_changed(stored: Mapping[str, str | None], named: Iterable[str]) -> str | None:
    now = digests({*stored, *named}, os.environ)
    return next((name for name in now if now[name] != stored.get(name)), None)
