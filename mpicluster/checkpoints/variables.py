"""The variables of the environment that a result depends on."""

import hashlib
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any

#: Code that has one of these names may read any variable that its text names.
READERS = frozenset(["environ", "getenv", "expandvars"])
_NAME = re.compile(r"[A-Za-z_]\w*")
#: As `$DT`, `${DT:-1}` and `$((DT * 2))`.
_IN_SHELL = re.compile(r"\$(?:\{[#!]?)?(\w+)|\$\(\((.*?)\)\)")
#: As `{DT}`, `{{ env.DT }}` and `${oc.env:DT}`.
_IN_TEMPLATE = re.compile(r"""\{\s*(?:\w+[.:[]["']?)*([A-Z]\w*)""")
#: A program with one of these may read any variable that it quotes there, or has in capitals.
_READS = re.compile(r"""(?:environ|getenv|printenv|\bENV(?:IRON)?)b?\b(?:\S{0,6}?["'](\w+))?""")
_CAPITALS = re.compile(r"\b[A-Z][A-Z0-9_]*\b")
#: These say where a call runs, or with what right, and so differ in the job that continues a
#: campaign. A program on the PATH counts by its content.
_NO_INPUT = re.compile(
    r"(SLURM|SGE|LSB|PALS|PMI|PMIX|OMPI|DASK|MPICLUSTER|SSH|XDG)_.*"
    r"|PBS_(O_|JOB|NODE|NUM_|NP|QUEUE|TASKNUM|VNODENUM|MOMPORT|ENVIRONMENT|ARRAY_ID).*"
    r"|FLUX_(JOB_|TASK_|KVS_|PMI_|URI).*"
    r"|JOB_ID|PE_HOSTFILE|NSLOTS|NHOSTS|NCPUS|MASTER_ADDR|MASTER_PORT"
    r"|(OMP|MKL|OPENBLAS|NUMEXPR)_NUM_THREADS|.*_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
    r"|TMPDIR|HOSTNAME|HOST|PATH|PWD|OLDPWD|SHLVL|TERM|DISPLAY|_"
    r"|(.*_)?(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY|ACCESS_KEY_ID)"
)
#: These tell the members of a job array apart.
_OF_MEMBER = re.compile(r"(SLURM_ARRAY_TASK_|SGE_TASK_|LSB_JOBINDEX).*")
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "JOB_ID", "LSB_JOBID")
#: The process's own, and the copies that have come with a function from its driver.
Environments = Sequence[Mapping[str, str]]


def audit_reads() -> None:
    """Python has events for setting a variable, but none for reading one.

    A copy of the environment reads every name that it was just given, and asks for none of them.
    """
    kind: Any = type(os.environ)
    read, names = kind.__getitem__, kind.__iter__
    listed = threading.local()

    @wraps(names)
    def list_names(environment: object) -> Iterator[object]:
        for name in names(environment):
            vars(listed)[name] = name
            yield name

    @wraps(read)
    def read_audited(environment: object, name: str) -> object:
        if vars(listed).pop(name, None) is not name:
            sys.audit("mpicluster.getenv", name)
        return read(environment, name)

    kind.__iter__, kind.__getitem__ = list_names, read_audited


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


def copies_among(met: Iterable[dict[bytes, bytes]]) -> Iterator[Mapping[str, str]]:
    for held in met:
        if held is not vars(os.environ)["_data"]:
            yield {os.fsdecode(name): os.fsdecode(value) for name, value in held.items()}


def in_text(text: str) -> list[str]:
    """For a word of a command line, a script or a template."""
    expansions = (plain or arithmetic for plain, arithmetic in _IN_SHELL.findall(text))
    names = [name for expansion in expansions for name in _NAME.findall(expansion)]
    if quoted := _READS.findall(text):
        names += [*filter(None, quoted), *_CAPITALS.findall(text)]
    return names + _IN_TEMPLATE.findall(text)


def in_file(path: str) -> list[str]:
    with open(path, errors="replace") as file:
        text = file.read()
    return [] if "\0" in text else in_text(text)


def in_literal(constant: object) -> list[str]:
    if isinstance(constant, tuple | frozenset):
        return [name for item in constant for name in in_literal(item)]
    return _NAME.findall(constant) if isinstance(constant, str) else []


@lru_cache(maxsize=4096)
def _parts(name: str) -> list[str]:
    starts = [name[:cut] for cut in range(2, len(name)) if cut > 2 or name[1] == "_"]
    ends = [name[cut:] for cut in range(1, len(name) - 1) if name[cut] == "_"]
    return [name, *starts, *ends]


def among(texts: set[str], known: Iterable[str]) -> set[str]:
    """Return the variables that these texts name: whole, in a template, by a start, or as `_DT`."""
    names = texts.union(*(_NAME.findall(text) for text in texts if "$" in text or "{" in text))
    return {name for name in known if not names.isdisjoint(_parts(name))}


def _is_named_after_job(value: str, env: Mapping[str, str]) -> bool:
    """Each centre has its own variable for a job's scratch folder."""
    numbers = {env[name].partition(".")[0] for name in _JOB_IDS if name in env}
    is_path = bool(re.search(r"[/A-Za-z]", value))
    return is_path and not numbers.isdisjoint(re.split(r"[/._-]", value))


def input_of(name: str, env: Mapping[str, str]) -> str | None:
    """Its value; None if it is unset, or does not count."""
    if name not in env or _is_named_after_job(env[name], env):
        return None
    if _NO_INPUT.fullmatch(name) and not _OF_MEMBER.fullmatch(name):
        return None
    is_scratch = name in ("TMP", "TEMP") and os.path.isabs(env[name])  # and no temperature
    return None if is_scratch else env[name]


def _digest(name: str, envs: Environments) -> str | None:
    values = list(dict.fromkeys(input_of(name, env) for env in envs))
    return None if values == [None] else hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def digests(names: Iterable[str], envs: Environments) -> dict[str, str | None]:
    """A name such as `MY_` stands for all that start so."""
    names = set(names)
    if starts := tuple(name for name in names if name.endswith("_") and name.strip("_")):
        names.update(name for env in envs for name in env if name.startswith(starts))
    return {name: _digest(name, envs) for name in sorted(names)}


def why_stale(
    stored: Mapping[str, str | None], named: Iterable[str], envs: Environments
) -> str | None:
    for name, digest in digests({*stored, *named}, envs).items():
        if digest != stored.get(name):
            return f"${name} changed"
    return None
