"""What the doctor runs on each node. It answers on stdout, which the launcher carries to the first
node even from one that cannot see the workdir."""

import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from .. import __version__
from ..base import files, records
from ..base.errors import ClusterError
from ..batch import mpi_library
from ..net import network
from ..store.formats import Endpoint
from ..store.record import Launch
from .listener import try_each

#: In the job's folder: what the probe has found so far, and what its interpreter wrote to stderr.
FINDINGS, PROBE_LOG = "probe.json", "probe.log"
MARK = "mpicluster-doctor: "
_PACKAGES = ("dask", "distributed", "dask-mpi", "mpi4py", "cloudpickle", "msgpack", "tornado")


def _answer(**facts: Any) -> None:
    # In one write, so that the ranks' lines do not mix.
    os.write(1, f"\n{MARK}{json.dumps({'host': os.uname().nodename, **facts})}\n".encode())


def answers(lines: Iterable[str]) -> list[dict[str, Any]]:
    """A launcher may put the rank's number before each line."""
    found = []
    for line in lines:
        try:
            found.append(json.loads(line.partition(MARK)[2]))
        except ValueError:
            continue  # the launcher's or a library's own output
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
    """All that needs no MPI."""
    facts = {"python": sys.executable, "versions": versions(), "interfaces": network.interfaces()}
    try:
        launch = Launch.open(folder)
    except ClusterError:
        _answer(**facts, workdir="is not seen from")
        return
    brief = launch.record.stored.doctor
    assert brief
    endpoints = endpoints_in(files.read_json(folder / FINDINGS) or {})
    _answer(
        **facts,
        workdir=_problem_with(brief.workdir),
        sees_cwd=os.path.isdir(brief.cwd),
        to_head=try_each(launch.record, endpoints),
        to_login=try_each(launch.record, brief.endpoints),
    )


def imports(folder: Path) -> None:
    began = time.monotonic()
    try:
        import_module("mpicluster.node.rank")
    except Exception as error:  # a broken package can raise anything
        _answer(import_error=f"{type(error).__name__}: {error}")
    else:
        _answer(import_seconds=time.monotonic() - began)


def world(folder: Path) -> None:
    """In a rank's own order, since some MPIs fail only once Dask has been imported."""
    imports(folder)
    library = mpi_library.start()
    _answer(met=library.COMM_WORLD.allgather(os.uname().nodename))
    library.Finalize()


def endpoints_in(findings: dict[str, Any]) -> list[Endpoint]:
    return records.check(findings.get("endpoints", []), list[Endpoint], FINDINGS)
