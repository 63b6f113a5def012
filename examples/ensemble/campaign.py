"""Members of an external model, over several walltimes. Those that are done never run again."""

import subprocess
from pathlib import Path

from distributed import Client, wait

import mpicluster

HERE = Path(__file__).parent


@mpicluster.checkpoint(folder=HERE / "campaign/done")
def member(name):
    subprocess.run([HERE / "model.sh", name], cwd=HERE / "campaign", check=True)


if __name__ == "__main__":
    names = ["hangs", "fails", *map(str, range(18))]
    with Client() as client:
        wait([client.submit(member, name, key=("member", name)) for name in names])
