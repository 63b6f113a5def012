"""Queries to the controller over ten real minutes, from the driver and the head together."""

import os
import subprocess
import sys
import time

from .counting import Counter
from .trials import judge, show

MINUTES = 10
DRIVER = """
import sys, time, distributed, mpicluster
cluster = mpicluster.MPICluster.slurm(None, sys.argv[1], cpus_per_task=1, head=sys.argv[2])
if sys.argv[1] == "closed":
    print(flush=True)
client = distributed.Client(cluster)
print(flush=True)
while True:
    cluster.status, repr(cluster), time.sleep(1)
"""
CASES = {
    "queued": ("closed", "shared"),
    "running": ("compute", "shared"),
    "running, head=job": ("compute", "job"),
}


def measure(repeats: int) -> None:
    counters, drivers, before = {}, [], {}
    try:
        for name, arguments in CASES.items():
            counters[name] = counter = Counter("-".join(arguments))
            command = [sys.executable, "-c", DRIVER, *arguments]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            drivers.append(subprocess.Popen(command, env=os.environ | counter.environment, **pipes))
            drivers[-1].stdout.readline()
            before[name] = 0 if name == "queued" else counter.calls
        time.sleep(60 * MINUTES)
        calls = {name: counter.calls - before[name] for name, counter in counters.items()}
        assert all(driver.poll() is None for driver in drivers)
    finally:
        for driver in drivers:
            driver.kill()
    show(f"{MINUTES} minutes", {name: [{"queries": count}] for name, count in calls.items()})
    judge("While queued", calls.pop("queued"), at_most=30)
    judge("While running, per minute", max(calls.values()) / MINUTES, at_most=2)
