"""What the tests run on workers. Each test's folder gets a copy, which the nodes can see."""

import os
import time
from pathlib import Path


def host():
    return os.uname().nodename


def worker_name(*_):
    return os.environ["MPICLUSTER_WORKER"].split()[1]


def note(path, text="ran"):
    with open(path, "a") as file:
        file.write(f"{text}\n")
    return text


def wait_for(path, started=None):
    if started:
        note(started)
    while not Path(path).exists():
        time.sleep(0.05)
    return path


def fill_memory(mebibytes, done=None):
    """Needs so much memory: on a node that has less, it stays until it is killed."""
    from distributed import get_worker

    memory = get_worker().memory_manager
    block = b"x" * (mebibytes * 2**20)
    while len(block) > 0.95 * memory.memory_limit:
        time.sleep(0.05)
    return note(done, mebibytes) if done else mebibytes


def stop_and_return(value, calls, dependents=False):
    import mpicluster

    note(calls)
    mpicluster.stop_workflow(dependents=dependents)
    return value


def rank_pid():
    """A worker is the child of the fork server, which is the rank's."""
    import psutil

    return psutil.Process().parent().ppid()


def run_trapping(name, saves_for=0, children=0):
    """A program that never ends by itself, and on SIGTERM saves its state and exits with 0."""
    import subprocess

    trap = f"trap 'sleep {saves_for}; echo saved >>{name}; exit 0' TERM"
    # With children, it misses the signal if any of them is ended before it.
    start = "sleep 999 & " * children
    waiting = "wait -n" if children else "while :; do sleep 999 & wait; done"
    script = f"{trap}; {start}echo started >>{name}; {waiting}"
    subprocess.run(["bash", "-c", script], check=True)
    return note(name, "taken for a result")
