"""The three MPIs of the tests: MPICH and Intel MPI from their wheels, and Debian's Open MPI."""

import glob
import shutil
import subprocess
import sys
from pathlib import Path

_INTEL = Path(sys.prefix, "intel")
#: Intel's wheel has no headers, but it shares MPICH's ABI.
COMPILERS = {
    "MPICH": [str(Path(sys.executable).with_name("mpicc"))],
    "Open MPI": ["mpicc.openmpi"],
    "Intel MPI": [
        *("gcc", f"-I{sys.prefix}/include", "-Wl,--no-as-needed"),
        *(f"{_INTEL}/lib/libmpi.so.12", f"-Wl,-rpath,{_INTEL}/lib"),
    ],
}
MPIRUNS = {
    "MPICH": str(Path(sys.executable).with_name("mpirun")),
    "Open MPI": "mpirun.openmpi",
    "Intel MPI": str(_INTEL / "bin/mpiexec"),
}


def environment(name):
    """Makes mpi4py load it. Waiting ranks give way, as the tests have fewer cores than ranks."""
    env = {"OMPI_MCA_mpi_yield_when_idle": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
    if name == "Intel MPI":
        env |= {"I_MPI_ROOT": str(_INTEL), "I_MPI_WAIT_MODE": "1", "FI_PROVIDER": "tcp"}
        env["FI_PROVIDER_PATH"] = str(_INTEL / "lib/libfabric")
        return env | {"MPI4PY_LIBMPI": str(_INTEL / "lib/libmpi.so.12")}
    found = glob.glob("/usr/lib/*/libmpi.so.40") if name == "Open MPI" else []
    return env | ({"MPI4PY_LIBMPI": found[0]} if found else {})


def build_model(name, need):
    """In the working directory."""
    need("intel", name != "Intel MPI" or _INTEL.exists())
    program = f"./model-{name.replace(' ', '')}"
    command = [*COMPILERS[name], Path(__file__).with_name("model.c"), "-o", program]
    need("mpicc", shutil.which(command[0]) and subprocess.run(command).returncode == 0)
    return program
