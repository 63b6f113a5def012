"""One time slot of one member: a toy climate that goes on from where the last slot ended."""

import sys
import time
from pathlib import Path

from distributed import Client

import mpicluster

YEARS_PER_SLOT = 600


def simulate(folder):
    feedback = float((folder / "feedback").read_text())
    output = folder / "temperatures"
    temperature = float(output.read_text().split()[-1]) if output.exists() else 0.0
    for _ in range(YEARS_PER_SLOT):
        time.sleep(1)  # stands for the real work
        change = 1 - feedback * temperature
        temperature += change
        with open(output, "a") as file:
            print(temperature, file=file)
        if abs(change) < 0.01:  # in equilibrium, so the next slot would have nothing to do
            mpicluster.stop_workflow(dependents=True)
            break
    return temperature


if __name__ == "__main__":
    with Client() as client:
        print("Reached", client.submit(simulate, Path(sys.argv[1]).resolve()).result())
