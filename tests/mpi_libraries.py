"""The two MPIs of the tests: MPICH from its wheel, and Debian's Open MPI."""

import glob
import shutil
import subprocess
import sys
from pathlib import Path

COMPILERS = {"MPICH": str(Path(sys.executable).with_name("mpicc")), "Open MPI": "mpicc.openmpi"}
MPIRUNS = {"MPICH": str(Path(sys.executable).with_name("mpirun")), "Open MPI": "mpirun.openmpi"}


def environment(name):
    """Makes mpi4py load it. Waiting ranks give way, as the tests have fewer cores than ranks."""
    env = {"OMPI_MCA_mpi_yield_when_idle": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
    found = glob.glob("/usr/lib/*/libmpi.so.40") if name == "Open MPI" else []
    return env | ({"MPI4PY_LIBMPI": found[0]} if found else {})


def build_model(name, need):
    """In the working directory."""
    program = f"./model-{name.replace(' ', '')}"
    command = [COMPILERS[name], Path(__file__).with_name("model.c"), "-o", program]
    need("mpicc", shutil.which(command[0]) and subprocess.run(command).returncode == 0)
    return program
