"""Slurm."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...base.errors import InvalidRequest, SubmissionRefused, Unanswered
from ...base.states import Cause, JobState, JobStatus
from ...base.units import MIB, clock_seconds, format_hms, mebibytes
from .. import directives, launchers, runner
from ..dependents import Waiting
from ..job import Job
from ..limits import check_limits, check_name
from ..system import BatchSystem

_LIVE_STATES = {
    **dict.fromkeys(
        ["PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"], JobState.QUEUED
    ),
    **dict.fromkeys(["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"], JobState.QUEUED),
    **dict.fromkeys(["RUNNING", "RESIZING", "SIGNALING", "SUSPENDED", "STOPPED"], JobState.RUNNING),
    **dict.fromkeys(["COMPLETING", "STAGE_OUT"], JobState.ENDING),
}
_FINAL_STATES = {
    "COMPLETED": Cause.FINISHED,
    "CANCELLED": Cause.CANCELLED,
    "FAILED": Cause.CRASH,
    "TIMEOUT": Cause.WALLTIME,
    "DEADLINE": Cause.WALLTIME,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "PREEMPTED": Cause.PREEMPTED,
}
_NEVER_STARTS = (
    r"DependencyNeverSatisfied|PartitionTimeLimit|MaxMemPerLimit|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|\w*PerJob\w*|QOSMin\w*|PartitionConfig|launch.failed.requeued.held"
)
_NEVER = r"can not be satisfied|node configuration is not available|Invalid|violates"
_SAME_OPTION = {
    "A": "account",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "G": "gpus-per-node",
    "gpus": "gpus-per-node",
    "gpus-per-task": "gpus-per-node",
    "J": "job-name",
    "M": "clusters",
    "cluster": "clusters",
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "requeue": "no-requeue",
    "oversubscribe": "exclusive",
    "t": "time",
}
#: sbatch lets these beat the script, so they are dropped when the script sets the option.
_VARIABLES_OF = {
    "account": ("SBATCH_ACCOUNT",),
    "partition": ("SBATCH_PARTITION",),
    "qos": ("SBATCH_QOS",),
    "time": ("SBATCH_TIMELIMIT",),
    "job-name": ("SBATCH_JOB_NAME",),
    "output": ("SBATCH_OUTPUT", "SBATCH_ERROR"),
    "mem": ("SBATCH_MEM_PER_",),
    "gpus-per-node": ("SBATCH_GPUS", "SBATCH_GRES"),
    "constraint": ("SBATCH_CONSTRAINT",),
    "reservation": ("SBATCH_RESERVATION",),
    "no-requeue": ("SBATCH_REQUEUE",),
}
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
#: Between the fields of a reply, since a name, a reason or a path can hold any visible character.
_SEPARATOR = "\x1f"


def quote(value: str) -> str:
    """For sbatch's own parser, in which a backslash escapes even within single quotes."""
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _split_id(job_id: str) -> tuple[str, list[str]]:
    """The number, and the option that addresses its cluster."""
    number, _, cluster = job_id.partition(";")
    directives.checked_id("a Slurm", r"[0-9]+(_[0-9]+)?", number)
    return number, [f"--clusters={cluster}"] if cluster else []


def _query(*command: str) -> runner.Reply:
    filters = ("SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_", "SLURM_TIME_FORMAT")
    return runner.run(command, env=runner.environment(filters))


def _squeue(cluster: str, *fields: str) -> list[list[str]]:
    where = [f"--clusters={cluster}"] if cluster else []
    options = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
    out = _query("squeue", *options, *where, "--format=" + _SEPARATOR.join(fields)).checked()
    rows = [line.split(_SEPARATOR) for line in out.split("\n")]
    return [row for row in rows if len(row) == len(fields)]


def _partitions(with_nodes: bool = False) -> dict[str, dict[str, str]]:
    """Empty if Slurm does not answer: then sbatch and the job's reason have the last word."""
    partitions = {}
    with suppress(Unanswered):
        out = _query("scontrol", "--all", "--oneliner", "show", "partition").checked()
        rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in out.splitlines()]
        partitions = {row["PartitionName"]: row for row in rows if "PartitionName" in row}
        sinfo = "sinfo", "--all", "--exact", "--noheader", "--format=%R %c %m"
        out = _query(*sinfo).checked() if with_nodes and partitions else ""
        for name, *sizes in re.findall(r"^(\S+) ([0-9]+) ([0-9]+)$", out, re.MULTILINE):
            row = partitions.get(name, {})
            for key, size in zip(("NodeCPUs", "NodeMemory"), sizes, strict=True):
                row[key] = max(row.get(key, "0"), size, key=int)
    return partitions


def _clusters(ids: Collection[str]) -> set[str]:
    return {job_id.partition(";")[2] for job_id in ids}


def _with_cluster(number: str, cluster: str) -> str:
    return f"{number};{cluster}" if cluster else number


def parse_submission(out: str) -> str | None:
    for line in reversed(out.splitlines()):
        pattern = r"([0-9]+)(?:;(\S+))?|Submitted batch job ([0-9]+)(?: on cluster (\S+))?"
        if match := re.fullmatch(pattern, line.strip()):
            return _with_cluster(match[1] or match[3], match[2] or match[4])
    return None


def parse_state(state: str, reason: str = "") -> JobStatus:
    reason = "" if reason == "None" else reason
    if state in _FINAL_STATES:
        return JobStatus(JobState.ENDED, _FINAL_STATES[state], f"{state} {reason}".strip())
    never_starts = state == "PENDING" and bool(re.fullmatch(_NEVER_STARTS, reason))
    if state not in ("PENDING", "RUNNING"):
        reason = f"{state} {reason}".strip()
    seen = JobStatus(_LIVE_STATES.get(state, JobState.UNKNOWN), None, reason, never_starts)
    return seen._replace(is_suspended=state in ("SUSPENDED", "STOPPED"))


def parse_history(out: str, number: str, token: str) -> JobStatus | None:
    rows = [line.split("|", 4) for line in out.splitlines() if line.count("|") >= 4]
    own = [row for row in rows if row[0] == number and token in row[4]]
    if not own:
        return None
    _, state, limit, used, _ = own[-1]
    # Often only a step says so. The later steps are those of tasks, which the job survives.
    ours = [row[1] for row in rows if row[0] in (f"{number}.batch", f"{number}.0")]
    if state in ("FAILED", "RUNNING") and "OUT_OF_MEMORY" in ours:
        state = "OUT_OF_MEMORY"
    seen = parse_state(state.partition(" ")[0])._replace(
        reason=state, time_limit=clock_seconds(limit), time_used=clock_seconds(used)
    )
    return seen if seen.state is JobState.ENDED else None


def parse_waiting(rows: Sequence[Sequence[str]]) -> list[Waiting]:
    """From rows of id, state, name and dependency. An array stands for all its elements."""
    jobs = [(re.split(r"[_+]", id)[0], *rest) for id, *rest in rows if rest[0] in _LIVE_STATES]
    waiting = []
    for id, state, name, dependency in jobs:
        if state != "PENDING":
            continue
        parents = set(re.findall(r":([0-9]+)[^,?(]*(?:\(unfulfilled\)|(?=[,?]|$))", dependency))
        if "singleton" in dependency:
            parents |= {job[0] for job in jobs if job[2] == name and int(job[0]) < int(id)}
        field = "any_of" if "?" in dependency else "all_of"
        waiting.append(Waiting(id, **{field: frozenset(parents)}))
    return waiting


class Slurm(BatchSystem):
    name = "slurm"
    title = "Slurm"
    prefix = "#SBATCH"
    launcher = staticmethod(launchers.slurm)
    lost_reply = (
        r"Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted"
        r"|controller in standby mode"
    )
    passing_refusal = (
        r"(Max|Grp)Submit|temporarily (unable to accept|unavailable|disabled)|Job table is full"
    )
    passing_launch = rf"srun: error: .*({lost_reply})"
    log_signs = (
        (Cause.OUT_OF_MEMORY, r"slurmstepd.*(exceeded|Exceeded).* memory limit"),
        (Cause.OUT_OF_MEMORY, r"(slurmstepd|srun|error:).*(oom[-_]kill|Out Of Memory)"),
        (Cause.WALLTIME, r"\*\*\* (JOB|STEP) .* DUE TO TIME LIMIT"),
        (Cause.NODE_FAILURE, r"\*\*\* (JOB|STEP) .* DUE TO NODE FAILURE|srun: error: Node failure"),
        (Cause.PREEMPTED, r"\*\*\* (JOB|STEP) .* DUE TO (PREEMPTION|JOB REQUEUE)"),
        (Cause.CANCELLED, r"\*\*\* JOB .* CANCELLED AT"),
    )

    def settings(self, directive: str) -> Iterator[tuple[str, str]]:
        for name, value in directives.long_settings("slurm_extra", directive, _SAME_OPTION):
            yield "gpus-per-node" if name == "gres" and "gpu" in value else name, value

    def own_directives(self, job: Job) -> list[str]:
        if job.log and "\\" in str(job.log):
            raise InvalidRequest("workdir: Slurm cannot write a log to a path with a backslash")
        after = ":".join(_split_id(job_id)[0] for job_id in job.after)
        all_memory = "0" if job.whole_nodes else None
        values = {
            "job-name": job.name,
            "account": job.account,
            "partition": job.queue,
            "nodes": job.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": job.cpus,
            "exclusive": job.whole_nodes,
            "mem": f"{mebibytes(job.memory)}M" if job.memory else all_memory,
            "gpus-per-node": job.gpus,
            "time": format_hms(job.walltime),
            "dependency": after and f"afterok:{after}",
            "kill-on-invalid-dep": after and "yes",
            "chdir": job.folder,
            "output": job.log and str(job.log).replace("%", "%%"),
            "open-mode": "append",
            "comment": job.token,
            "no-requeue": True,
        }
        return directives.long_options(values.items(), quote)

    def _partition(self, job: Job, partitions: dict[str, dict[str, str]]) -> dict[str, str]:
        settings = self.given(job)
        queue = settings.get("partition") or job.queue or os.environ.get("SBATCH_PARTITION")
        if not partitions or "clusters" in settings or "SLURM_CLUSTERS" in os.environ:
            return {}
        if queue is None:
            return next((row for row in partitions.values() if row.get("Default") == "YES"), {})
        for name in queue.split(","):
            check_name(self.title, name, partitions)
        return partitions.get(queue, {})

    def max_walltime(self, job: Job) -> int | None:
        return clock_seconds(self._partition(job, _partitions()).get("MaxTime", ""))

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        partitions = _partitions(with_nodes=any(job.cpus or job.memory for job in jobs))
        fitted = [self._fit(job, self._partition(job, partitions)) for job in jobs]
        if partitions:
            for job in fitted[1:]:  # the first is about to be submitted, which checks as much
                self._test_only(job)
        return fitted

    def _fit(self, job: Job, partition: dict[str, str]) -> Job:
        settings = self.given(job)
        if settings.get("nodes", str(job.nodes)) != str(job.nodes) or "array" in settings:
            raise InvalidRequest("slurm_extra: set the number of nodes with nworkers")
        job = job._replace(walltime=clock_seconds(settings.get("time", "")) or job.walltime)

        def limit(*keys: str, unit: int = 1) -> int | None:
            found = [int(partition[key]) for key in keys if partition.get(key, "").isdigit()]
            return unit * min(found, default=0) or None

        name, most_memory = partition.get("PartitionName"), limit("MaxMemPerNode", unit=MIB)
        if "mem" in settings or "mem" in self.options_in(*job.skip):
            job = job._replace(memory=None)  # the ranks ask Slurm what they were given
        elif job.memory is None and job.whole_nodes:
            job = job._replace(memory=most_memory)  # --mem=0 would be held for ever
        check_limits(job, name, memory=limit("NodeMemory", unit=MIB), cpus=limit("NodeCPUs"))
        if "qos" not in settings and "SBATCH_QOS" not in os.environ:  # which can lift these
            time, nodes = (
                clock_seconds(partition.get("MaxTime", "")),
                limit("MaxNodes", "TotalNodes"),
            )
            check_limits(job, name, memory=most_memory, walltime=time, nodes=nodes)
        return job

    def _test_only(self, job: Job) -> None:
        script = "\n".join(["#!/bin/sh", *self.directives(job._replace(folder=None)), ""])
        try:
            reply = runner.run(["sbatch", "--test-only"], env=self._submit_env(job), stdin=script)
        except Unanswered:
            return
        # Other complaints, such as nodes that are down, may well have passed when it is wanted.
        if reply.status and re.search(_NEVER, reply.complaint):
            asked = [
                line for line in self.own_directives(job) if re.match("--(mem|cpus|gpus)", line)
            ]
            raise SubmissionRefused(f"Slurm refuses {' '.join(asked)}:\n{reply.complaint}")

    def _submit_env(self, job: Job) -> dict[str, str]:
        dropped = ["SBATCH_WAIT", "SBATCH_ARRAY_INX"]
        for option in self.options_in(*(x.removeprefix(self.prefix) for x in self.directives(job))):
            dropped += _VARIABLES_OF.get(option, ())
        if "SLURM_JOB_ID" in os.environ:  # srun would read the outer job's as its options
            dropped += ["SLURM_", "SLURMD_", "SRUN_"]
        kept = {key: os.environ[key] for key in _SITE_VARIABLES if key in os.environ}
        return runner.environment(tuple(dropped)) | kept

    def submit(self, job: Job, script: Path) -> str:
        reply = runner.run(
            ["sbatch", "--parsable", "--ignore-pbs", str(script)],
            env=self._submit_env(job),
            timeout=runner.SUBMIT_TIMEOUT,
        )
        return self.submitted(reply, parse_submission(reply.out))

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        seen = {}
        for cluster in _clusters(ids):
            for id, state, reason, start, limit, used, comment, directory in _squeue(
                cluster, "%i", "%T", "%r", "%S", "%l", "%M", "%k", "%Z"
            ):
                seen[_with_cluster(id, cluster)] = parse_state(state, reason)._replace(
                    expected_start=start if state == "PENDING" and start[:1].isdigit() else None,
                    mark=f"{comment} {directory}",
                    directory=directory,
                    time_limit=clock_seconds(limit),
                    time_used=clock_seconds(used),
                )
        return seen

    def marks(self) -> dict[str, str]:
        return {id: " ".join(marks) for id, *marks in _squeue("", "%i", "%k", "%Z")}

    def history(self, job_id: str, token: str) -> JobStatus | None:
        number, cluster = _split_id(job_id)
        fields = "--format=JobID,State,Timelimit,Elapsed,WorkDir"
        reply = _query("sacct", "--noheader", "--parsable2", f"--jobs={number}", fields, *cluster)
        return parse_history(reply.out, number, token)

    def cancel(self, job_id: str) -> None:
        number, cluster = _split_id(job_id)
        _query("scancel", *cluster, number).checked(
            "Invalid job id|already completing or completed"
        )

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        def qualified(numbers: frozenset[str], cluster: str) -> frozenset[str]:
            return frozenset(_with_cluster(number, cluster) for number in numbers)

        return [
            Waiting(_with_cluster(id, at), qualified(all_of, at), qualified(any_of, at))
            for at in _clusters(ids)
            for id, all_of, any_of in parse_waiting(_squeue(at, "%i", "%T", "%j", "%E"))
        ]

    def sign_in_log(self, lines: Sequence[str]) -> tuple[Cause, list[str]] | None:
        """When it ends a job, Slurm goes on to list memory kills that the job had survived."""
        ends = (
            n + 1 for n, line in enumerate(lines) if re.search(r"\*\*\* JOB .* CANCELLED", line)
        )
        return super().sign_in_log(lines[: next(ends, None)])

    def plain_id(self, job_id: str) -> str:
        return job_id.partition(";")[0]

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        def number(name: str) -> int:
            return int(os.environ.get(name) or 0)

        on_node = number("SLURM_CPUS_ON_NODE")
        given = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * on_node
        cpus = number("SLURM_CPUS_PER_TASK") or on_node or job.cpus
        return cpus, job.memory or given * MIB or None


SYSTEM = Slurm()
