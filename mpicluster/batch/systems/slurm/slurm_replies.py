"""What Slurm says of jobs."""

import os
import re
from collections.abc import Collection, Sequence

from ....base.states import Cause, JobState, JobStatus
from ....base.units import clock_seconds
from ... import directives, runner
from ...dependents import Waiting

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
_NEVER_STARTS = r"DependencyNeverSatisfied|launch.failed.requeued.held"
#: Final too, unless the job has several partitions, of which the reason tells only one. Not among
#: them are InvalidAccount, InvalidQOS and PartitionConfig, which Slurm can take back.
_NOT_IN_ITS_PARTITION = (
    r"PartitionTimeLimit|MaxMemPerLimit|BadConstraints|(Account|QOS)NotAllowed"
    r"|\w*PerJob\w*|QOSMin\w*"
)
_OVER_QUOTA = r"(QOS|Assoc)(Max|Grp)Jobs\w*|MaxJobsPerAccount|QOSMaxNodePerUserLimit"
GONE = r"Invalid job id"
#: Between the fields of a reply, since a name, a reason or a path can hold any visible character.
_SEPARATOR = "\x1f"


def split_id(job_id: str) -> tuple[str, list[str]]:
    """Return the number, and the option that addresses its cluster."""
    number, _, cluster = job_id.partition(";")
    directives.checked_id("a Slurm", r"[0-9]+(_[0-9]+)?", number)
    return number, [f"--clusters={cluster}"] if cluster else []


def query(*command: str, timeout: float = runner.QUERY_TIMEOUT) -> runner.Reply:
    filters = ("SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_", "SLURM_TIME_FORMAT")
    return runner.run(command, env=runner.environment(filters), timeout=timeout)


def squeue(cluster: str, *fields: str) -> list[list[str]]:
    where = [f"--clusters={cluster}"] if cluster else []
    options = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
    out = query("squeue", *options, *where, "--format=" + _SEPARATOR.join(fields)).checked()
    rows = [line.split(_SEPARATOR) for line in out.split("\n")]
    return [row for row in rows if len(row) == len(fields)]


def clusters(ids: Collection[str]) -> set[str]:
    return {job_id.partition(";")[2] for job_id in ids}


def with_cluster(number: str, cluster: str) -> str:
    return f"{number};{cluster}" if cluster else number


def parse_submission(out: str) -> str | None:
    for line in reversed(out.splitlines()):
        pattern = r"([0-9]+)(?:;(\S+))?|Submitted batch job ([0-9]+)(?: on cluster (\S+))?"
        match = re.fullmatch(pattern, line.strip())
        if match:
            return with_cluster(match[1] or match[3], match[2] or match[4])
    return None


def parse_state(state: str, reason: str = "", partitions: str = "") -> JobStatus:
    reason = "" if reason == "None" else reason
    if state in _FINAL_STATES:
        return JobStatus(JobState.ENDED, _FINAL_STATES[state], f"{state} {reason}".strip())
    final = _NEVER_STARTS if "," in partitions else f"{_NEVER_STARTS}|{_NOT_IN_ITS_PARTITION}"
    never_starts = state == "PENDING" and bool(re.fullmatch(final, reason))
    if state not in ("PENDING", "RUNNING"):
        reason = f"{state} {reason}".strip()
    return JobStatus(
        _LIVE_STATES.get(state, JobState.UNKNOWN),
        reason=reason,
        never_starts=never_starts,
        is_suspended=state in ("SUSPENDED", "STOPPED"),
        is_over_quota=bool(re.fullmatch(_OVER_QUOTA, reason)),
    )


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
    """Read rows of id, state, name and dependency. An array stands for all its elements."""
    jobs = [(re.split(r"[_+]", id)[0], *rest) for id, *rest in rows if rest[0] in _LIVE_STATES]
    waiting = []
    for id, state, name, dependency in jobs:
        if state != "PENDING":
            continue
        parents = set(re.findall(r":([0-9]+)[^,?(]*(?:\(unfulfilled\)|(?=[,?]|$))", dependency))
        if "singleton" in dependency:
            parents |= {job[0] for job in jobs if job[2] == name and int(job[0]) < int(id)}
        if "?" in dependency:
            waiting.append(Waiting(id, any_of=frozenset(parents)))
        else:
            waiting.append(Waiting(id, all_of=frozenset(parents)))
    return waiting
