"""Starts Python as the user said to. If that is a command, such as a container's, the job's first
process runs outside it, beside the launcher, and has to ask it which MPI it holds."""

import os
import shlex
import shutil
import subprocess
import sys

from ...batch import Mpi, mpi_library
from ...errors import ClusterError
from ...store.record import Launch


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
            [*python, "-m", mpi_library.__name__], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise InterpreterFailed(f"python: {python[0]} cannot be run: {error.strerror}") from None
    if not (mpi := mpi_library.detected_in(asked.stdout)):
        words = " ".join(asked.stderr.splitlines()[-3:]) or f"exit status {asked.returncode}"
        raise InterpreterFailed(f"python: `{shlex.join(python)}` cannot run mpicluster: {words}")
    if mpi.mpiexec and os.path.exists(mpi.mpiexec):
        return mpi
    return mpi._replace(mpiexec=mpi_library.find_mpiexec(mpi.vendor, [sys.prefix]))
