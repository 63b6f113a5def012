"""A campaign on the test site, into which one fault after another is injected: `make soak`."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from distributed import Client, Future

from mpicluster import MPICluster

#: Members run until every fault has been injected, and so many wait at any time.
WAITING = 6
PATIENCE = 600


def run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def resume(node: str) -> None:
    """As an operator would: by itself, Slurm can take many minutes to ask a down node again."""
    if "down" in run("sinfo", "--noheader", f"--nodes={node}", "--format=%T"):
        run("scontrol", "update", f"NodeName={node}", "State=RESUME")


def member(number: int) -> int:
    subprocess.run(f"sleep 4; echo {number} >>finished", shell=True, check=True)
    return number


class Campaign:
    def __init__(self) -> None:
        Path("bin").mkdir()
        real = run("which", "sbatch")
        refusal = "echo sbatch: error: QOSMaxSubmitJobPerUserLimit >&2; exit 1"
        full = Path("quota is full").absolute()
        Path("bin/sbatch").write_text(
            f'#!/bin/sh\n[ ! -e "{full}" ] || {{ {refusal}; }}\nexec {real} "$@"\n'
        )
        Path("bin/sbatch").chmod(0o755)
        os.environ["PATH"] = f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"
        self.cluster = MPICluster.slurm(
            cpus_per_task=1,
            memory=["1G", "2G"],
            walltime="6m",
            slurm_extra=["--nodelist=node2", "--requeue"],
            head_options={"walltime": "2h", "slurm_extra": "--nodelist=node1"},
        )
        self.client = Client(self.cluster)
        self.futures: list[Future] = []
        self.submitted, self.results = 0, list[int]()

    def submit(self, priority: int = 0) -> Future:
        self.futures.append(self.client.submit(member, self.submitted, priority=priority))
        self.submitted += 1
        return self.futures[-1]

    def work_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"FAILED: no progress.\n{self.cluster.info()}")
            done = [future for future in self.futures if future.done()]
            self.results += self.client.gather(done)
            self.futures = [future for future in self.futures if future not in done]
            while len(self.futures) < WAITING:
                self.submit()
            time.sleep(0.5)

    def recover(self) -> None:
        """Until a member that is submitted now has finished."""
        self.work_until(self.submit(priority=1).done)

    def group(self) -> str:
        return next(str(a.job) for a in reversed(self.cluster.attempts) if a.state == "running")

    def worker(self) -> int:
        return int(self.client.submit(os.getpid, pure=False, priority=2).result())

    @contextmanager
    def between(self, begin: list[str], end: list[str]) -> Iterator[None]:
        run(*begin)
        try:
            yield
        finally:
            run(*end)

    def cut(self, node: str, seconds: float) -> None:
        link = ["ip", "-n", node, "link", "set", "eth0"]
        with self.between([*link, "down"], [*link, "up"]):
            time.sleep(seconds)
        resume(node)

    def freeze(self, pid: int, seconds: float) -> None:
        with self.between(["kill", "-STOP", str(pid)], ["kill", "-CONT", str(pid)]):
            time.sleep(seconds)

    def suspend(self) -> None:
        job = self.group()
        with self.between(["scontrol", "suspend", job], ["scontrol", "resume", job]):
            time.sleep(60)

    def fill_quota(self) -> None:
        with self.between(["touch", "quota is full"], ["rm", "quota is full"]):
            run("scontrol", "requeue", self.group())
            time.sleep(30)

    def fail_node(self) -> None:
        run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=soak")
        time.sleep(20)
        resume("node2")

    def faults(self) -> dict[str, Callable[[], object]]:
        controller = Path(os.environ["SLURM_CONF"]).with_name("slurmctld.pid")
        client = self.client
        return {
            "a worker is killed": lambda: os.kill(self.worker(), signal.SIGKILL),
            "a worker is retired": lambda: client.retire_workers(list(client.nthreads())),
            "a worker is frozen for 1 min": lambda: self.freeze(self.worker(), 60),
            "the head is frozen for 1 min": lambda: self.freeze(
                client.run_on_scheduler(os.getpid), 60
            ),
            "the controller is frozen for 1 min": lambda: self.freeze(
                int(controller.read_text()), 60
            ),
            "the group is requeued": lambda: run("scontrol", "requeue", self.group()),
            "the same, with the quota of jobs full": self.fill_quota,
            "the group is suspended for 1 min": self.suspend,
            "the group's node fails": self.fail_node,
            "the group's limit is extended": lambda: run(
                "scontrol", "update", f"JobId={self.group()}", "TimeLimit=30"
            ),
            "the group's link is down for 2 min": lambda: self.cut("node2", 120),
            "the head's link is down for 2 min": lambda: self.cut("node1", 120),
            "the group's link is down for 270 s": lambda: self.cut("node2", 270),
        }


def measure(_repeats: int) -> None:
    campaign = Campaign()
    campaign.recover()
    for name, inject in campaign.faults().items():
        jobs, runs = len(campaign.cluster.attempts), _repeated()
        inject()
        began = time.monotonic()
        campaign.recover()
        seconds = time.monotonic() - began
        jobs, runs = len(campaign.cluster.attempts) - jobs, _repeated() - runs
        print(f"{name}: a result after {seconds:.0f} s; {jobs} new jobs, {runs} members run again")
        sys.stdout.flush()
    results = sorted(campaign.results + campaign.client.gather(campaign.futures))
    ids = [job.job for job in campaign.cluster.info().jobs]
    campaign.cluster.close()
    left = set(ids) & set(run("squeue", "--noheader", "--format=%i").split())
    if results != list(range(campaign.submitted)) or left:
        raise SystemExit(f"FAILED: the results are {results}, and these jobs are left: {left}")
    print(f"All {len(results)} members have their result, and none of {len(ids)} jobs is left.")


def _repeated() -> int:
    return sum(n - 1 for n in Counter(Path("finished").read_text().split()).values())
