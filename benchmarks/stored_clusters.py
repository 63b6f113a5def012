"""Writes the files of a Slurm cluster that has ended. Nothing is submitted, and nothing runs."""

import heapq
import os
import random
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from mpicluster import __version__, request
from mpicluster.base import files, records
from mpicluster.base.states import Cause, Verdict
from mpicluster.base.units import GIB
from mpicluster.jobs import scripts, submission
from mpicluster.manage import workdirs
from mpicluster.request import options
from mpicluster.store import registry, task_log
from mpicluster.store.formats import FORMAT, ClusterFile, GroupReport, HeadReport, TaskReport
from mpicluster.store.record import Launch, Record
from mpicluster.store.task_log import Attempt, AttemptState, Event, Summed, TaskNeeds

SUBMITTED = datetime(2026, 3, 9, 18, 20).timestamp()
FINISHED = Verdict(Cause.FINISHED, "ran campaign.py to its end")
FIRST_JOB_ID = 4711


class StoredCluster:
    """Times are seconds after the submission."""

    def __init__(self, resubmit: int = 0, **keywords: Any) -> None:
        wanted = request.build("slurm", options.parse(keywords, options.CLUSTER_OPTIONS, "slurm"))
        cluster_id = os.urandom(6).hex()
        workdir = workdirs.default(wanted.name, cluster_id)
        stored = ClusterFile(
            job_id=FIRST_JOB_ID,
            workdir=str(workdir),
            job_script="",
            batch_system="slurm",
            datetime="",
            format=FORMAT,
            id=cluster_id,
            submitted=SUBMITTED,
            cwd=os.getcwd(),
            request=wanted.to_fields(),
            resubmit=resubmit,
        )
        self.record = Record(workdir, stored)
        self.head = HeadReport(beat=1, version=__version__)
        self._writers: dict[int, task_log.Writer] = {}

    def add_job(
        self,
        number: int,
        *,
        start: float,
        seconds: int,
        queued: float = 0,
        head: int = 0,
        verdict: Verdict = FINISHED,
    ) -> Launch:
        """Job 0 comes first."""
        wanted = self.record.request
        pool, group = next(iter(wanted.pools.items()))
        if number == head and wanted.head_job:
            pool, group = None, wanted.head_job
        job = scripts.job_for(wanted, group, 0, group.nworkers)
        launch = submission.plan(self.record, number, pool, 0, job, "slurm", head)
        launch.plan.created, launch.plan.host = SUBMITTED + queued, "login1"
        launch.plan.job_id = str(FIRST_JOB_ID + number)
        if number == 0:
            workdirs.occupy(launch, {})
            registry.mark_ended(self.record.id)
        else:
            submission.store(launch)
        started = f"{launch.plan.job_id} node1 {SUBMITTED + start:.0f}\n"
        files.replace(launch.folder / "started", started)
        files.replace(launch.folder / "exit", f"0 {seconds} -\n")
        if 0 < number == head:
            files.replace(launch.folder / "took-over", "yes")
        launch.conclude(verdict)
        return launch

    def add_events(self, events: Sequence[Event], head: int = 0) -> None:
        if head not in self._writers:
            self._writers[head] = task_log.Writer(self.record.launch_folder(head))
        self._writers[head].append(events)

    def store_head(self) -> None:
        files.replace(self.record.folder / "head.json", records.to_json(self.head))


#: For each function: its share of the tasks, its request, and its usual minutes, GiB and cores.
_FUNCTIONS = {
    "prepare": (0.2, None, 1.5, None, None),
    "simulate": (0.5, TaskNeeds(cores=8, memory=16 * GIB, timeout=3600), 22, 9.5, 7.2),
    "analyse": (0.3, TaskNeeds(cores=4, memory=16 * GIB), 5, 2.1, 0.9),
}
_FAILING = 0.004
_ERROR = "FloatingPointError: the solver diverged at step {}"
_TRACEBACK = """Traceback (most recent call last):
  File "campaign.py", line 21, in simulate
    state = advance(state, step)
  File "solver.py", line 88, in advance
    raise FloatingPointError(f"the solver diverged at step {step}")
"""


def _attempts(tasks: int, slots: int, start: float) -> Iterator[Attempt]:
    chance = random.Random(0)
    free = [(start + chance.uniform(5, 20), slot) for slot in range(slots)]
    heapq.heapify(free)
    for kind, (share, needs, minutes, gibibytes, cores) in _FUNCTIONS.items():
        for member in range(round(share * tasks)):
            moment, slot = heapq.heappop(free)
            key, seconds = f"{kind}-{chance.getrandbits(128):032x}", 60 * minutes
            seconds *= chance.lognormvariate(0, 0.22)
            attempt = Attempt(key, f"{kind}({member})", kind, AttemptState.DONE, needs=needs)
            if kind == "simulate" and (member == 2 or chance.random() < _FAILING):
                attempt.state, seconds = AttemptState.FAILED, seconds * chance.uniform(0.2, 0.8)
                attempt.error = _ERROR.format(round(seconds * 10))
                attempt.traceback = _TRACEBACK + attempt.error
            attempt.job, attempt.node = 1, f"node{1 + slot // 16}"
            attempt.start, attempt.seconds = round(moment, 3), round(seconds, 6)
            if gibibytes and cores:
                attempt.peak_memory = round(gibibytes * GIB * chance.lognormvariate(0, 0.11))
                attempt.cpu_seconds = round(seconds * cores * chance.uniform(0.85, 1.08), 3)
                attempt.log = f"output/{key}.log"
            heapq.heappush(free, (moment + seconds + 0.01, slot))
            yield attempt


def campaign(tasks: int) -> StoredCluster:
    """Return a campaign of three functions, in which each attempt was first noted as running."""
    slots = min(max(4, tasks // 25), 400)
    nodes, queued = max(1, slots // 16), 1500
    attempts = list(_attempts(tasks, slots, SUBMITTED + queued))
    last_end = max((attempt.start or 0) + (attempt.seconds or 0) for attempt in attempts)
    seconds = round(last_end - SUBMITTED - queued) + 20

    size = {"nworkers": nodes, "cpus_per_task": 128, "memory": "256G", "walltime": "4-00"}
    cluster = StoredCluster(name="ensemble", account="ab1234", queue="compute", head="job", **size)
    cluster.add_job(0, start=40, seconds=queued - 40 + seconds + 3)
    stopped = Verdict(Cause.STOPPED, "ended with its head")
    cluster.add_job(1, queued=50, start=queued, seconds=seconds, verdict=stopped)
    for attempt in attempts:
        running = Attempt(attempt.key, attempt.call, attempt.kind, AttemptState.RUNNING)
        running.job, running.node, running.start = attempt.job, attempt.node, attempt.start
        cluster.add_events([running, attempt])
    cluster.add_events([Summed(pieces={"mean_chunk": (4 * tasks, 0.3 * tasks)})])

    failed = [attempt for attempt in attempts if attempt.state is AttemptState.FAILED]
    cluster.head.tasks = TaskReport(done=len(attempts) - len(failed), failed=len(failed))
    cluster.head.groups[1] = GroupReport(
        cpus=128 * nodes,
        cpu_seconds=sum(attempt.cpu_seconds or attempt.seconds or 0 for attempt in attempts),
        peak_memory=round(min(slots, 16) * 10.4 * GIB),
        memory=256 * GIB,
    )
    cluster.store_head()
    return cluster
