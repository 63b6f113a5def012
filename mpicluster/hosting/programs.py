"""What the ranks of a task run: its words, its environment, and the MPI that it is linked to."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..batch import Mpi, mpi_library
from ..batch.runner import GPU_VARIABLES
from ..errors import ClusterError
from ..net.needs import Shape
from ..net.reservation_messages import Seat
from .site import OWN_CORES, OWN_GPUS, Site

_OF_DETECTION = ("MPI4PY_LIBMPI", "PATH", "LD_LIBRARY_PATH")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
#: So that the log shows at once what a rank has written, also if it is then killed.
_UNBUFFERED = {"PYTHONUNBUFFERED": "1", "GFORTRAN_UNBUFFERED_PRECONNECTED": "y"}
#: They tell a process where and which it is, so a copy of another's would mislead it.
_OF_ONE_PROCESS = re.compile(
    r"(PMIX?|PALS|HYDI|OMPI_COMM_WORLD|MPI_LOCAL|SLURMD|SLURM_STEP|SLURM_SRUN|MPICLUSTER)_.*"
    r"|SLURM_(PROCID|LOCALID|NODEID|GTIDS|STEPID|TASK_PID|JOB_?ID|(JOB_)?NODELIST)|HOSTNAME"
)
_Deciding = tuple[tuple[str, str], ...]


class Program(NamedTuple):
    #: As a person would know the call, and the name of its program or function.
    name: str
    kind: str
    path: str
    argv: Sequence[str]
    cwd: str
    #: Beyond the worker's own.
    env: Mapping[str, str] = {}
    #: For the first rank.
    stdin: str = os.devnull
    #: Its ranks serve calls of functions.
    is_server: bool = False
    #: It is no MPI task, so it sees only the GPUs that it has asked for.
    is_plain: bool = False
    #: It certainly uses MPI: this one, or with None the one that mpi4py loads.
    uses_mpi: bool = False
    mpi: Mpi | None = None


def additions(env: Mapping[str, str]) -> dict[str, str]:
    """What a user's `env` adds. It may well be a copy of the whole environment."""
    is_copy = env.keys() >= os.environ.keys()
    return {
        name: value
        for name, value in env.items()
        if not (_OF_ONE_PROCESS.fullmatch(name) or (is_copy and os.environ.get(name) == value))
    }


def variables(site: Site, shape: Shape, seat: Seat, program: Program) -> dict[str, str | None]:
    """Return one rank's variables, beyond its worker's or launcher's. None takes one away."""
    env: dict[str, str | None] = {OWN_CORES: str(shape.threads), **_UNBUFFERED}
    env |= dict.fromkeys(_THREADS, str(shape.threads))
    env |= {name: os.environ.get(name) for name in ("PATH", *GPU_VARIABLES)}
    env |= program.env
    if site.counts_gpus:
        env[OWN_GPUS] = str(len(seat.gpus))
    if site.gpu_variables and (seat.gpus or (program.is_plain and site.offer.gpus)):
        env |= dict.fromkeys(GPU_VARIABLES)
        env |= site.gpu_variables(seat.gpus)
    return env


def executable(word: str, cwd: str, env: Mapping[str, str]) -> str | None:
    found = shutil.which(os.path.join(cwd, word) if "/" in word else word, path=env.get("PATH"))
    return os.path.abspath(found) if found else None


def _deciding(env: Mapping[str, str]) -> _Deciding:
    return tuple((name, env[name]) for name in _OF_DETECTION if name in env)


def linked_mpi(argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> Mpi | None:
    """Return the MPI of any program in the command, since `time` and `env` start others."""
    for word in argv:
        path = executable(word, cwd, env)
        if path is None:
            continue
        if found := _linked(path, os.stat(path).st_mtime, _deciding(env)):
            return found
    return None


def mpi_of(program: Program, site: Site) -> Mpi:
    if program.mpi:
        return program.mpi
    deciding = _deciding(os.environ | dict(program.env))
    return site.mpi if site.mpi and deciding == _deciding(os.environ) else _of_mpi4py(deciding)


def _output(command: list[str], env: _Deciding) -> "subprocess.CompletedProcess[str]":
    whole = os.environ | dict(env)
    return subprocess.run(command, env=whole, capture_output=True, errors="replace", timeout=600)


@cache
def _linked(path: str, _changed: float, env: _Deciding) -> Mpi | None:
    listing = _output(["ldd", path], env).stdout if sys.platform == "linux" else ""
    if not (match := re.search(r"=> (/.*/libmpi(?:ch|_\w+)?\.so[.0-9]*) ", listing)):
        return None
    library = Path(match[1]).resolve()
    if "libopen-pal" in listing:
        vendor = "Open MPI"
    elif any((prefix / "bin/hydra_bstrap_proxy").exists() for prefix in library.parents[1:3]):
        vendor = "Intel MPI"
    else:
        vendor = "MPICH"
    return mpi_library.describe(vendor, "", library)


@cache
def _of_mpi4py(env: _Deciding) -> Mpi:
    """Detect mpi4py's MPI in another process, as this one may start MPI in its own way."""
    done = _output([sys.executable, "-m", mpi_library.__name__], env)
    if not (mpi := mpi_library.detected_in(done.stdout)):
        raise ClusterError(f"The MPI library could not be found out: {done.stderr[-500:]}")
    return mpi
