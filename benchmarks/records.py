"""`mpicluster tasks` and `mpicluster report` on stored campaigns, each as a whole process."""

import resource
import subprocess
import time
from functools import partial

from .stored_clusters import campaign
from .trials import Figures, interleave, judge, middle, show

FEW, MANY = 10_000, 100_000
COMMANDS = ("tasks", "tasks --json", "tasks --csv", "report", "report --html report.html")
SECONDS, CPU_SECONDS = "seconds", "CPU seconds"


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _timed(command: str, workdir: str) -> Figures:
    began, cpu_before = time.perf_counter(), _cpu_seconds_of_children()
    nowhere = subprocess.DEVNULL
    words = ["mpicluster", *command.split(), workdir]
    subprocess.run(words, stdout=nowhere, stderr=nowhere, check=True)
    seconds = time.perf_counter() - began
    return {SECONDS: seconds, CPU_SECONDS: _cpu_seconds_of_children() - cpu_before}


def measure(repeats: int) -> None:
    workdirs = {size: str(campaign(size).record.workdir) for size in (FEW, MANY)}
    label = "{}, {:,} records".format
    trials = {
        label(command, size): partial(_timed, command, workdir)
        for command in COMMANDS
        for size, workdir in workdirs.items()
    }
    results = interleave(trials, repeats)
    show("Command", results)
    for command in COMMANDS:
        few, many = (middle(results, label(command, size), SECONDS) for size in (FEW, MANY))
        judge(f"{label(command, MANY)}, seconds", many, at_most=3)
        judge(f"{command}, ten times the records", many / few, at_most=12)
