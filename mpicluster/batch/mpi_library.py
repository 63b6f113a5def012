"""Finds out which MPI library mpi4py really loads, and starts it."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..base import files, records
from ..errors import ClusterError
from .launchers import Mpi

#: The MPICH wheel would hook every allocation for UCX, and search the kernel's symbols for RDMA.
#: Two short messages need neither.
_LEAN_WHEEL = {"UCX_MEM_EVENTS": "no", "FI_PROVIDER": "^verbs"}
#: With this, Cray's MPICH aborts in a program that was not linked for GPUs, as Python was not.
_GPU_SUPPORT = "MPICH_GPU_SUPPORT_ENABLED"
_MARK = "mpicluster-mpi: "


@contextmanager
def _lean() -> Iterator[None]:
    """Set what shortens MPI's start, but only meanwhile: a task's own MPI may need the rest."""
    is_wheel = "MPI4PY_LIBMPI" not in os.environ and Path(sys.prefix, "lib/mpich/ucx").is_dir()
    added = {key: value for key, value in _LEAN_WHEEL.items() if is_wheel and key not in os.environ}
    on_gpus = os.environ.get(_GPU_SUPPORT)
    os.environ.update(added)
    if on_gpus:
        os.environ[_GPU_SUPPORT] = "0"
    try:
        yield
    finally:
        for key in added:
            del os.environ[key]
        if on_gpus:
            os.environ[_GPU_SUPPORT] = on_gpus


@_lean()
def _load() -> Any:
    """Return mpi4py's MPI module, with MPI not started."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ClusterError(
            f"mpi4py cannot load an MPI library ({str(error).splitlines()[0]}). Load the site's "
            "MPI module in job_extra (on a Cray, cray-mpich-abi), or on a laptop run "
            "`pip install mpich`"
        ) from error
    return MPI


@_lean()
def start() -> Any:
    library = _load()
    library.Init_thread(library.THREAD_FUNNELED)
    return library


def _library() -> Path | None:
    maps = files.read_kernel_text(Path("/proc/self/maps"))
    match = re.search(r"(/.*/libmpi(?:ch|_\w+)?\.so[.0-9]*)$", maps, re.MULTILINE)
    return Path(match[1]) if match else None


def find_mpiexec(vendor: str, prefixes: Iterable[Path | str]) -> str | None:
    # Debian's plain mpiexec is whichever MPI was installed last.
    names = ("mpiexec.openmpi" if vendor == "Open MPI" else "mpiexec.hydra", "mpiexec")
    places = [*(os.path.join(prefix, "bin") for prefix in prefixes), None]
    for place in places:
        for name in names:
            found = shutil.which(name, path=place)
            if found:
                return found
    return None


def detect() -> Mpi:
    vendor, version = _load().get_vendor()
    return describe(vendor, ".".join(map(str, version)), _library())


def describe(vendor: str, version: str, library: Path | None) -> Mpi:
    prefixes = library.parents[1:3] if library else [Path(sys.prefix)]
    mpiexec = find_mpiexec(vendor, prefixes)
    is_own = mpiexec is not None and Path(mpiexec).parents[1] in prefixes
    own_prefix = os.path.realpath(sys.prefix)
    bundled = own_prefix != "/usr" and Path(library or mpiexec or "/").is_relative_to(own_prefix)
    return Mpi(vendor, version, mpiexec=mpiexec, bundled=bundled, has_own_mpiexec=is_own)


def environment(mpi: Mpi) -> dict[str, str]:
    """Return the defaults of variables for this library's ranks."""
    if mpi.bundled and mpi.vendor == "MPICH":
        return {"MPIR_CVAR_CH4_NETMOD": "ofi"}  # with UCX, its start-up aborts or hangs
    return {"I_MPI_PIN": "0"} if mpi.vendor == "Intel MPI" else {}  # or it binds each to a part


def detected_in(output: str) -> Mpi | None:
    """Read what another Python printed that ran this module. None if it did not get so far."""
    answer = output.partition(_MARK)[2].partition("\n")[0]
    if not answer:
        return None
    found = json.loads(answer)
    if isinstance(found, str):
        raise ClusterError(found)
    mpi: Mpi = records.check(found, Mpi, "The interpreter's answer")
    return mpi


if __name__ == "__main__":
    try:
        print(_MARK + records.to_json(detect()))
    except ClusterError as error:
        print(_MARK + records.to_json(str(error)))
