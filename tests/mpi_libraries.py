"""The two MPIs of the tests: MPICH from its wheel, and Debian's Open MPI."""

import glob
import shutil
import subprocess
import sys
from pathlib import Path

COMPILERS = {"MPICH": str(Path(sys.executable).with_name("mpicc")), "Open MPI": "mpicc.openmpi"}
MPIRUNS = {"MPICH": str(Path(sys.executable).with_name("mpirun")), "Open MPI": "mpirun.openmpi"}


def environment(name):
    """Makes mpi4py load it."""
    found = glob.glob("/usr/lib/*/libmpi.so.40") if name == "Open MPI" else []
    return {"MPI4PY_LIBMPI": found[0]} if found else {}


def build_model(name, need):
    """In the working directory."""
    program = f"./model-{name.replace(' ', '')}"
    command = [COMPILERS[name], Path(__file__).with_name("model.c"), "-o", program]
    need("mpicc", shutil.which(command[0]) and subprocess.run(command).returncode == 0)
    return program
