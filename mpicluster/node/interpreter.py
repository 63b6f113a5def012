"""Starts Python as the user said to. If that is a command, such as a container's, the job's first
process runs outside it, beside the launcher, and has to ask it which MPI it holds."""

import json
import os
import shlex
import shutil
import subprocess
import sys

from ..base import records
from ..base.errors import ClusterError
from ..batch import Mpi
from ..store.record import Launch
from . import mpi_library

_MARK = "mpicluster-mpi: "


class InterpreterFailed(ClusterError):
    """The command does not lead to a Python that has mpicluster."""


def command(launch: Launch) -> list[str]:
    """For every rank, on every node."""
    first, *rest = launch.group.python_command()
    return [shutil.which(first) or first, *rest]  # another node's PATH may lack job_extra's part


def detect_mpi(launch: Launch) -> Mpi:
    if len(python := command(launch)) == 1:
        return mpi_library.detect()
    try:
        asked = subprocess.run(
            [*python, "-m", __name__], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise InterpreterFailed(f"python: {python[0]} cannot be run: {error.strerror}") from None
    if not (answer := asked.stdout.partition(_MARK)[2].partition("\n")[0]):
        words = " ".join(asked.stderr.splitlines()[-3:]) or f"exit status {asked.returncode}"
        raise InterpreterFailed(f"python: `{shlex.join(python)}` cannot run mpicluster: {words}")
    if isinstance(found := json.loads(answer), str):
        raise ClusterError(found)
    mpi: Mpi = records.check(found, Mpi, "The interpreter's answer")
    if mpi.mpiexec and os.path.exists(mpi.mpiexec):
        return mpi
    return mpi._replace(mpiexec=mpi_library.find_mpiexec(mpi.vendor, [sys.prefix]))


if __name__ == "__main__":
    try:
        print(_MARK + records.to_json(mpi_library.detect()))
    except ClusterError as error:
        print(_MARK + records.to_json(str(error)))
