"""Members of an external model, over several walltimes. Those that are done never run again."""

import subprocess
from pathlib import Path

from distributed import Client, wait

import mpicluster

HERE = Path(__file__).parent


@mpicluster.checkpoint(folder=HERE / "campaign/done")
def member(name):
    subprocess.run([HERE / "model.sh", f"{name}.nml"], cwd=HERE / "campaign", check=True)


def write_missing_inputs(names):
    (HERE / "campaign").mkdir(exist_ok=True)
    for name in names:
        if not (path := HERE / f"campaign/{name}.nml").exists():
            path.write_text("time_step = 60\n")


if __name__ == "__main__":
    names = ["hangs", "fails", *map(str, range(18))]
    write_missing_inputs(names)
    with Client() as client:
        wait([client.submit(member, name, key=("member", name)) for name in names])
