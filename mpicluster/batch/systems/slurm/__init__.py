"""Slurm."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from ....base.states import Cause, JobStatus
from ....base.units import MIB, clock_seconds, count
from ... import launchers, runner
from ...dependents import Waiting
from ...job import Job
from ...launchers import Launcher, Mpi
from ...system import BatchSystem
from . import slurm_requests
from .fitting import Fitting
from .slurm_replies import (
    GONE,
    clusters,
    parse_history,
    parse_state,
    parse_submission,
    parse_waiting,
    query,
    split_id,
    squeue,
    with_cluster,
)


class Slurm(BatchSystem):
    name = "slurm"
    title = "Slurm"
    prefix = "#SBATCH"
    settings = staticmethod(slurm_requests.settings)
    lost_reply = (
        r"Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted"
        r"|controller in standby mode"
    )
    passing_refusal = (
        r"(Max|Grp)Submit|temporarily (unable to accept|unavailable|disabled)|Job table is full"
    )
    passing_launch = rf"srun: error: .*({lost_reply})"
    size_options = r"nodes|ntasks.*|cpus-per-.*|mincpus|mem|gpus-.*|gpu-.*|gres-flags|exclusive"
    log_signs = (
        (Cause.OUT_OF_MEMORY, r"slurmstepd.*(exceeded|Exceeded).* memory limit"),
        (Cause.OUT_OF_MEMORY, r"(slurmstepd|srun|error:).*(oom[-_]kill|Out Of Memory)"),
        (Cause.WALLTIME, r"\*\*\* (JOB|STEP) .* DUE TO TIME LIMIT"),
        (Cause.NODE_FAILURE, r"\*\*\* (JOB|STEP) .* DUE TO NODE FAILURE|srun: error: Node failure"),
        (Cause.PREEMPTED, r"\*\*\* (JOB|STEP) .* DUE TO (PREEMPTION|JOB REQUEUE)"),
        (Cause.CANCELLED, r"\*\*\* JOB .* CANCELLED AT"),
    )

    def own_directives(self, job: Job) -> list[str]:
        return slurm_requests.own_directives(job)

    def skipped(self, job: Job) -> set[str]:
        return self.options_in(*(line for line in job.skip if line != slurm_requests.ALL_MEMORY))

    def max_walltime(self, job: Job) -> int | None:
        return Fitting(self, job).max_walltime()

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        with runner.remembering():
            return [Fitting(self, job).job(is_next=job is jobs[0]) for job in jobs]

    def takes_whole_node(self, job: Job) -> bool:
        return Fitting(self, job).takes_whole_node()

    def blocks(self, running: Job, waiting: Job) -> str | None:
        return Fitting(self, running).blocks(Fitting(self, waiting))

    def limit_on(self, jobs: Sequence[Job]) -> str | None:
        limits = Counter(limit for job in jobs for limit in Fitting(self, job).submit_limits())
        for limit, number in limits.items():
            if number > limit.most:
                return f"{limit.source} allows you to have {count(limit.most, 'job')} in the queue"
        return None

    def submit(self, job: Job, script: Path) -> str:
        reply = runner.run(
            ["sbatch", "--parsable", "--ignore-pbs", str(script)],
            env=slurm_requests.environment(self.options_sent(job)),
            timeout=runner.SUBMIT_TIMEOUT,
        )
        return self.submitted(reply, parse_submission(reply.out))

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        seen = {}
        for cluster in clusters(ids):
            rows = squeue(cluster, "%i", "%T", "%r", "%S", "%l", "%M", "%k", "%Z", "%P")
            for id, state, reason, start, limit, used, comment, directory, partitions in rows:
                seen[with_cluster(id, cluster)] = parse_state(state, reason, partitions)._replace(
                    expected_start=start if state == "PENDING" and start[:1].isdigit() else None,
                    mark=f"{comment} {directory}",
                    time_limit=clock_seconds(limit),
                    time_used=clock_seconds(used),
                )
        return seen

    def marks(self) -> dict[str, str]:
        return {id: " ".join(marks) for id, *marks in squeue("", "%i", "%k", "%Z")}

    def history(self, job_id: str, token: str) -> JobStatus | None:
        number, cluster = split_id(job_id)
        fields = "--format=JobID,State,Timelimit,Elapsed,WorkDir"
        reply = query("sacct", "--noheader", "--parsable2", f"--jobs={number}", fields, *cluster)
        return parse_history(reply.out, number, token)

    def is_preempted(self, job_id: str) -> bool:
        number, cluster = split_id(job_id)
        options = "--noheader", "--states=all", f"--jobs={number}", "--Format=PreemptTime"
        return query("squeue", *options, *cluster).checked(GONE).strip()[:1].isdigit()

    def cancel(self, job_id: str) -> None:
        number, cluster = split_id(job_id)
        query("scancel", *cluster, number).checked(f"{GONE}|already completing or completed")

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        def qualified(numbers: frozenset[str], cluster: str) -> frozenset[str]:
            return frozenset(with_cluster(number, cluster) for number in numbers)

        return [
            Waiting(with_cluster(id, at), qualified(all_of, at), qualified(any_of, at))
            for at in clusters(ids)
            for id, all_of, any_of in parse_waiting(squeue(at, "%i", "%T", "%j", "%E"))
        ]

    def sign_in_log(self, lines: Sequence[str]) -> tuple[Cause, list[str]] | None:
        """Read up to the job's end, after which Slurm lists memory kills that it had survived."""
        for index, line in enumerate(lines):
            if re.search(r"\*\*\* JOB .* CANCELLED", line):
                return super().sign_in_log(lines[: index + 1])
        return super().sign_in_log(lines)

    def plain_id(self, job_id: str) -> str:
        return job_id.partition(";")[0]

    @staticmethod
    def launcher(job: Job, mpi: Mpi) -> Launcher:
        own = launchers.slurm(job, mpi)
        if job.memory and "SLURM_MEM_PER_CPU" in os.environ and own.command[0] == "srun":
            # --mem was left out. The step would get only its CPUs' part of what the job has.
            return own._replace(command=[*own.command, "--mem=0"])
        return own

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        def number(name: str) -> int:
            return int(os.environ.get(name) or 0)

        on_node = number("SLURM_CPUS_ON_NODE")
        of_job = re.findall(r"(?<![x0-9])[0-9]+", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        counted = min(map(int, of_job), default=on_node) if job.memory else on_node
        given = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * counted
        cpus = number("SLURM_CPUS_PER_TASK") or on_node or job.cpus
        return cpus, min(filter(None, [job.memory, given * MIB]), default=None)

    def gives_one_thread_per_core(self) -> bool:
        hint, threads = os.environ.get("SLURM_HINT", ""), os.environ.get("SLURM_THREADS_PER_CORE")
        return threads == "1" or hint in ("nomultithread", "compute_bound")

    def cores(self) -> int | None:
        node, cpus = os.environ.get("SLURMD_NODENAME"), os.environ.get("SLURM_CPUS_ON_NODE")
        if not (node and cpus):
            return None
        reply = query("sinfo", "--noheader", "--all", f"--nodes={node}", "--format=%Z")
        threads = re.match(r"[1-9][0-9]*", reply.out)
        return max(1, int(cpus) // int(threads[0])) if threads else None

    def gpus(self, job: Job) -> int | None:
        """Also count those that the user's own directives asked for."""
        if job.gpus is not None:
            return job.gpus
        return int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)


SYSTEM = Slurm()
