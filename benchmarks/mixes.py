"""Random mixes of features and mishaps on the test site: the second part of `make soak`.

In each, the cluster ends by itself, its nodes idle only for a bounded time and with a reason, its
final state agrees with what its members did, and a member that was not interrupted runs once.
"""

import multiprocessing
import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import nullcontext
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client, Future, fire_and_forget

import mpicluster
from mpicluster import MPICluster, mpi

ROUNDS_FOR_REPEAT = 4
WALLTIME, GRACE, PATIENCE = 120, 20, 900
#: For a job to start its workers, and to say why it is kept.
START_SECONDS = 30
FORMS = ("plain", "program", "nested program", "function", "task", "nested task")


class Member(NamedTuple):
    number: int
    form: str
    pool: str | None
    fails: bool

    @property
    def line(self) -> str:
        """On its first rank only, it notes its start and its end."""
        notes = f"echo {self.number} >>started; sleep 3; echo {self.number} >>ended"
        first = '[ "${PMIX_RANK:-${PMI_RANK:-0}}" = 0 ] || exit 0'
        return f"{first}; {notes}; exit {int(self.fails)}"


class Mix(NamedTuple):
    keywords: dict[str, Any]
    adapts: bool
    members: list[Member]
    mishap: str
    ending: str

    def __str__(self) -> str:
        features = [name for name in ("memory", "tasks_max", "pools") if name in self.keywords]
        features += ["adapt"] if self.adapts else []
        return f"{', '.join(features) or 'no feature'}; {self.mishap}; {self.ending}"


def draw(seed: int) -> Mix:
    dice = random.Random(seed)
    keywords = dice.choice([{}, {"memory": ["1G", "2G"]}, {"tasks_max": 4}])
    pools = dice.choice([[None], [None], ["simulate", "post"]])
    if pools[0]:
        keywords["pools"] = {name: {} for name in pools}
    else:
        keywords["nworkers"] = dice.randint(1, 2)
    members = [
        Member(number, dice.choice(FORMS), dice.choice(pools), dice.random() < 0.04)
        for number in range(12)
    ]
    mishap = dice.choice(["no mishap", "pre-emption", "killed worker", "scaled to 1"])
    ending = dice.choice(["lost driver", "close_when_done", "drain"])
    return Mix(keywords, dice.random() < 0.4, members, mishap, ending)


def run_plainly(line: str) -> None:
    subprocess.run(line, shell=True, check=True)


def run_nested(line: str) -> None:
    mpi.run(["sh", "-c", line], ranks=2)


def run_nested_task(line: str) -> None:
    mpicluster.task(run_plainly, timeout="1m")(line)


def submit(client: Client, member: Member) -> Future[Any]:
    match member.form:
        case "plain":
            return client.submit(run_plainly, member.line)
        case "program":
            return client.submit(mpi.run, ["sh", "-c", member.line], ranks=2)
        case "nested program":
            return client.submit(run_nested, member.line)
        case "task":
            sized = mpicluster.task(
                run_plainly, cores=1 + member.number % 2, memory=["100M", "200M"]
            )
            return client.submit(sized, member.line)
        case "nested task":
            return client.submit(run_nested_task, member.line)
    return client.submit(mpi.function(run_plainly, ranks=2), member.line)


def drive(mix: Mix, name: str, submitted: Event) -> None:
    fixed = {"cpus_per_task": 2, "memory": "1G", "walltime": f"{WALLTIME}s", "grace": f"{GRACE}s"}
    cluster = MPICluster.slurm(
        name=name,
        slurm_extra="--requeue",
        head_options={"walltime": "30m"},
        **fixed | mix.keywords,
    )
    client = Client(cluster)
    for pool in cluster.info().pools if mix.adapts else ():
        cluster.adapt(maximum=pool.nodes_wanted or 1, pool=pool.name)
    futures = []
    for member in mix.members:
        with cluster.pool(member.pool) if member.pool else nullcontext():
            futures.append(submit(client, member))
    if mix.ending == "close_when_done":
        cluster.close_when_done()
    else:
        fire_and_forget(futures)
    while len(client.run_on_scheduler(_known_keys)) < len(futures):
        time.sleep(0.1)
    submitted.set()
    time.sleep(PATIENCE)


def _known_keys(dask_scheduler: Any) -> list[str]:
    return list(dask_scheduler.tasks)


def noted(name: str) -> Counter[int]:
    return Counter(map(int, Path(name).read_text().split()))


def inflict(mix: Mix, cluster: MPICluster) -> None:
    running = [job for job in cluster.attempts if job.state == "running"]
    if mix.mishap == "pre-emption":
        subprocess.run(["scontrol", "requeue", str(running[0].job)], check=True)
    elif mix.mishap == "killed worker":
        with Client(cluster) as client:
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
    elif mix.mishap == "scaled to 1":
        cluster.scale(1, pool=running[0].pool)


def follow(mix: Mix, cluster: MPICluster) -> float:
    """Until it has ended. Returns the seconds for which nodes ran no task."""
    began = looked = time.monotonic()
    idle, unexplained = 0.0, Counter[str | None]()
    steps = ["mishap", "drain"] if mix.ending == "drain" else ["mishap"]
    while (info := cluster.info()).status in ("Q", "R"):
        seconds, looked = time.monotonic() - looked, time.monotonic()
        for job in info.attempts:
            if job.state == "running":
                idle += 0 if info.tasks.running else seconds * job.nodes
                unexplained[job.job] += 0 if job.reason else round(seconds)
        if looked - began > PATIENCE or max(unexplained.values(), default=0) > START_SECONDS:
            raise SystemExit(f"FAILED: it does not end, or keeps a job with no reason.\n{info}")
        if steps[:1] == ["mishap"] and len(noted("started")) >= 2:
            inflict(mix, cluster)
            steps.pop(0)
        elif steps == ["drain"] and len(noted("ended")) >= 5:
            mpicluster.stop(name=cluster.name, drain=True)
            steps.pop(0)
        time.sleep(1)
    return idle


def faults_of(mix: Mix, cluster: MPICluster, idle: float) -> list[str]:
    info, started, ended = cluster.info(), noted("started"), noted("ended")
    faults = []
    has_failure = any(member.fails and ended[member.number] for member in mix.members)
    expected = "tasks failed" if has_failure else "finished"
    if mix.ending == "drain":
        is_cut_short = started != ended and info.cause == "tasks failed"
        expected = "tasks failed" if has_failure or is_cut_short else "stopped"
    elif missing := [member for member in mix.members if not ended[member.number]]:
        faults.append(f"these never ended: {missing}")
    if info.cause != expected:
        faults.append(f"it ended as {info.cause}, not as {expected}")
    if mix.mishap in ("no mishap", "scaled to 1") and started != Counter(set(ended)):
        faults.append(f"with no interruption, these started: {started}, and these ended: {ended}")
    if idle > sum(job.nodes for job in info.attempts) * (START_SECONDS + GRACE):
        faults.append(f"nodes idled for {idle:.0f} s")
    queued = subprocess.run(["squeue", "-h", "-t", "PD,R", "-o%i"], capture_output=True, text=True)
    if left := {job.job for job in info.jobs} & set(queued.stdout.split()):
        faults.append(f"these jobs are left: {left}")
    return faults


def try_mix(seed: int) -> None:
    mix, name = draw(seed), f"mix-{seed}"
    Path(name).mkdir()
    os.chdir(name)
    for log in ("started", "ended"):
        Path(log).touch()
    context = multiprocessing.get_context("spawn")
    submitted = context.Event()
    driver = context.Process(target=drive, args=(mix, name, submitted))
    driver.start()
    try:
        if not submitted.wait(PATIENCE):
            raise SystemExit(f"FAILED: mix {seed} could not be submitted.")
    finally:
        driver.kill()
    (cluster,) = (each for each in MPICluster.list(all=True) if each.name == name)
    idle = follow(mix, cluster)
    if faults := faults_of(mix, cluster, idle):
        raise SystemExit(f"FAILED: mix {seed} ({mix}): {'; '.join(faults)}\n{cluster.logs()}")
    again = noted("started").total() - len(noted("started"))
    print(
        f"mix {seed} ({mix}): {cluster.info().cause}; {len(cluster.attempts)} jobs of workers, "
        f"{idle:.0f} idle node-seconds, {again} members started again",
        flush=True,
    )
    os.chdir("..")


def measure(repeats: int) -> None:
    first = int(os.environ.get("MPICLUSTER_TEST_FIRST_SEED", 0))
    for seed in range(first, first + ROUNDS_FOR_REPEAT * repeats):
        try_mix(seed)
