"""The variables of the environment that a result depends on."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping

#: Code that has one of these names may read any variable that its text names.
READERS = frozenset(["environ", "getenv", "expandvars"])
_NAME = re.compile(r"[A-Za-z_]\w*")
#: As `$DT`, `${DT:-1}` and `$((DT * 2))`.
_IN_SHELL = re.compile(r"\$(?:\{[#!]?)?(\w+)|\$\(\((.*?)\)\)")
#: These say where a call runs, or with what right, and so differ in the job that continues a
#: campaign. A program on the PATH counts by its content.
_NO_INPUT = re.compile(
    r"(SLURM|PBS|SGE|LSB|LSF|FLUX|PALS|PMI|PMIX|OMPI|HYDRA|DASK|MPICLUSTER|SSH|XDG)_.*"
    r"|JOB_ID|PE_HOSTFILE|NSLOTS|NHOSTS|NCPUS|MASTER_ADDR|MASTER_PORT"
    r"|(OMP|MKL|OPENBLAS|NUMEXPR)_NUM_THREADS|.*_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
    r"|TMPDIR|TMP|TEMP|HOSTNAME|HOST|PATH|PWD|OLDPWD|SHLVL|_"
    r"|(.*_)?(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY|ACCESS_KEY_ID)"
)
#: These tell the members of a job array apart.
_OF_MEMBER = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "SGE_TASK_ID", "LSB_JOBINDEX")
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "JOB_ID", "LSB_JOBID")


class Assignments:
    """What one function's calls have set in this process. That is no input of its later calls."""

    def __init__(self) -> None:
        #: For each variable: its value before any of them set it, and as the last has left it.
        self._values: dict[str, tuple[str | None, str | None]] = {}

    def note(self, name: str, value: str | None) -> None:
        """Call it just before the variable changes."""
        self._values[name] = self.inherited().get(name), value

    def inherited(self) -> Mapping[str, str]:
        """Return the environment as it would be without these calls."""
        if not self._values:
            return os.environ
        env = dict(os.environ)
        for name, (before, left) in self._values.copy().items():
            if env.get(name) != left:  # somebody else has set it since
                continue
            env.pop(name, None)
            if before is not None:
                env[name] = before
        return env


def in_line(word: str) -> list[str]:
    expansions = (plain or arithmetic for plain, arithmetic in _IN_SHELL.findall(word))
    return [name for text in expansions for name in _NAME.findall(text)]


def in_literal(constant: object) -> list[str]:
    if isinstance(constant, tuple | frozenset):
        return [name for item in constant for name in in_literal(item)]
    return _NAME.findall(constant) if isinstance(constant, str) else []


def among(texts: set[str], env: Mapping[str, str]) -> set[str]:
    """Return the variables that these texts name: whole, in a template, or as `MY_` or `_DT` do."""
    names = texts.union(*(_NAME.findall(text) for text in texts if "$" in text or "{" in text))
    starts = tuple(name for name in names if name.endswith("_") and name.strip("_"))
    ends = tuple(name for name in names if name.startswith("_") and name.strip("_"))
    return {name for name in env if name in names or name.startswith(starts) or name.endswith(ends)}


def _is_named_after_job(value: str, env: Mapping[str, str]) -> bool:
    """Each centre has its own variable for a job's scratch folder."""
    numbers = {env[name].partition(".")[0] for name in _JOB_IDS if name in env}
    is_path = bool(re.search(r"[/A-Za-z]", value))
    return is_path and not numbers.isdisjoint(re.split(r"[/._-]", value))


def _digest(name: str, env: Mapping[str, str]) -> str | None:
    """None if it is unset, or does not count."""
    if name not in env or _is_named_after_job(env[name], env):
        return None
    if _NO_INPUT.fullmatch(name) and name not in _OF_MEMBER:
        return None
    return hashlib.sha256(os.fsencode(env[name])).hexdigest()[:32]


def digests(names: Iterable[str], env: Mapping[str, str]) -> dict[str, str | None]:
    return {name: _digest(name, env) for name in sorted(names)}


def why_stale(
    stored: Mapping[str, str | None], named: Iterable[str], env: Mapping[str, str]
) -> str | None:
    for name, digest in digests({*stored, *named}, env).items():
        if digest != stored.get(name):
            return f"${name} changed"
    return None
