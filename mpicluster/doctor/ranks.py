"""What the doctor runs on each node. It answers on stdout, which the launcher carries to the first
node even from one that cannot see the workdir."""

import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

from .. import __version__
from ..base import records
from ..batch import mpi_library
from ..errors import ClusterError
from ..net import network
from ..store.record import Launch
from .findings import Answer, Findings, Imports, Survey, World
from .listener import try_each

#: In the job's folder: what the probe has found so far, and what its interpreter wrote to stderr.
FINDINGS, PROBE_LOG = "probe.json", "probe.log"
MARK = "mpicluster-doctor: "
_PACKAGES = ("dask", "distributed", "dask-mpi", "mpi4py", "cloudpickle", "msgpack", "tornado")


def _tell(answer: Answer) -> None:
    os.write(1, f"\n{MARK}{records.to_json(answer)}".encode())  # at once, or the ranks' lines mix


def answers(lines: Iterable[str]) -> list[Answer]:
    """Pick the answers out of a launcher's output, in which a rank's number may start a line."""
    found: list[Answer] = []
    for line in lines:
        with suppress(ValueError, ClusterError):
            found.append(records.check(json.loads(line.partition(MARK)[2]), Answer, "An answer"))
    return found


def versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    own = {"Python": platform.python_version(), "mpicluster": __version__}
    return {**own, **{package: version(package) for package in _PACKAGES}}


def _problem_with(folder: str) -> str | None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except FileNotFoundError:
        return "is not seen from"
    except OSError as error:
        return f"cannot be written ({error.strerror}) from"
    return None


def survey(folder: Path) -> None:
    """Report all about this node that needs no MPI."""
    own = Survey(
        host=os.uname().nodename,
        python=sys.executable,
        versions=versions(),
        interfaces=network.interfaces(),
    )
    try:
        launch = Launch.open(folder)
    except ClusterError:
        own.workdir = "is not seen from"
    else:
        brief = launch.record.stored.doctor
        found = records.read(folder / FINDINGS, Findings)
        assert brief
        own.workdir = _problem_with(brief.workdir)
        own.sees_cwd = os.path.isdir(brief.cwd)
        own.to_head = try_each(launch.record, found.endpoints if found else [])
        own.to_login = try_each(launch.record, brief.endpoints)
    _tell(own)


def imports(folder: Path) -> None:
    began = time.monotonic()
    host = os.uname().nodename
    try:
        import_module("mpicluster.node.host.host_main")
    except Exception as error:  # a broken package can raise anything
        _tell(Imports(host, error=f"{type(error).__name__}: {error}"))
    else:
        _tell(Imports(host, time.monotonic() - began))


def world(folder: Path) -> None:
    """Start MPI as a rank does, after Dask is imported: some MPIs fail only in that order."""
    imports(folder)
    library = mpi_library.start()
    host = os.uname().nodename
    _tell(World(host, size=len(library.COMM_WORLD.allgather(host))))
    library.Finalize()
