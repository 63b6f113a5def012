import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from . import (
    checkpoint,
    closing,
    commands,
    defaults,
    mixes,
    mpi,
    queries,
    records,
    scale,
    soak,
    start,
    tasks,
    throughput,
    transfer,
    work,
)

MEASURES = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        *(start, work, defaults, commands, closing, throughput, transfer, scale, queries),
        *(mpi, tasks, checkpoint, records, soak, mixes),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="MEASURE", help=f"of {', '.join(MEASURES)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MEASURES.keys():
        parser.error(f"there is no measure {', '.join(unknown)}")
    if "SLURM_SITE_INSIDE" not in os.environ and arguments.names != ["records"]:
        parser.error("these submit many jobs, so they only run inside tests/site/slurm-site")

    # Every contender gets compiled modules, as an installation has.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for name in arguments.names or [name for name in MEASURES if name not in ("soak", "mixes")]:
        folder = tempfile.mkdtemp(prefix=".mpicluster-benchmark-", dir=Path.home())
        os.chdir(folder)
        os.environ["MPICLUSTER_HOME"] = f"{folder}/home"
        try:
            MEASURES[name].measure(arguments.repeats)
        finally:
            import mpicluster

            mpicluster.stop(all=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
