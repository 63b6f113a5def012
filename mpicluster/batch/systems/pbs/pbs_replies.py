"""What PBS says of jobs, as `qstat -f -w` text, since an odd variable makes its JSON invalid."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from ....base.states import Cause, JobState, JobStatus
from ....errors import Unanswered
from ... import directives, runner
from ...directives import integer

_LIVE_STATES = {
    **dict.fromkeys("QHWT", JobState.QUEUED),
    **dict.fromkeys("RBSU", JobState.RUNNING),
    "E": JobState.ENDING,
}
#: An exit status below zero is PBS's own.
_EXIT_STATUSES = {
    0: Cause.FINISHED,
    -29: Cause.WALLTIME,
    **dict.fromkeys([-26, -27], Cause.OUT_OF_MEMORY),
    **dict.fromkeys([-4, -14, -20, -30], Cause.NODE_FAILURE),
    **dict.fromkeys([-1, -2, -3, -10, -13, -16, -17, -21, -22, -23], Cause.COULD_NOT_START),
}
_DELETED_SUBSTATE = "91"
_HOLDS = {"u": "Held by the user", "o": "Held by an operator", "s": "Held by the system"}
#: Not "Can Never Run", which PBS judges by the nodes that it has just now.
_NEVER_STARTS = r"job held, too many failed attempts"
_OVER_QUOTA = r"Not Running: .*(running job|per-user|per-project) limit"
#: Seconds by which a running job's `resources_used` may be behind.
_USAGE_LAG = 120
GONE = r"Unknown Job Id|Job has finished"
TOKEN = "MPICLUSTER_PBS_TOKEN"

Attributes = Mapping[str, str]


def parse_size(text: str) -> int | None:
    """Return bytes, from powers of 1024 of bytes or of words."""
    match = re.fullmatch(r"([0-9]+)([kmgtp]?)([bw]?)", text.lower())
    if not match:
        return None
    scale: int = 1024 ** " kmgtp".index(match[2] or " ")
    return int(match[1]) * scale * (8 if match[3] == "w" else 1)


def checked_id(job_id: str) -> str:
    return directives.checked_id("a PBS", r"(?a)[0-9]+(\[[0-9]*\])?(\.[\w.-]+)?(@[\w.-]+)?", job_id)


def short_id(job_id: str) -> str:
    """Return the form `17.pbs1`, however the server's name is spelt."""
    return ".".join(job_id.partition("@")[0].split(".")[:2])


def parse_records(out: str) -> dict[str, dict[str, str]]:
    """Return jobs, queues, servers or nodes by name, each with its attributes."""
    records: dict[str, dict[str, str]] = {}
    record: dict[str, str] = {}
    for line in out.replace("\n\t", "").split("\n"):
        heading = re.fullmatch(r"(?:Job Id: |Queue: |Server: )?(\S+)", line)
        attribute = re.fullmatch(r" +(\S+) = (.*)", line)
        if heading:
            record = {}
            records[heading[1]] = record
        elif attribute:
            name, value = attribute.groups()
            if value.startswith("[") and name in record:  # each limit has a line of its own
                record[name] += value
            else:
                record[name] = value
    return records


def parse_jobs(reply: runner.Reply) -> dict[str, dict[str, str]]:
    """Read qstat's reply. It fails if any one job is gone, but still shows the others.

    A site's cache in front of it complains on stdout.
    """
    complaints = reply.err.strip().splitlines() + re.findall(r"^qstat: .*", reply.out, re.M)
    are_gone = complaints and all(re.search(GONE, line) for line in complaints)
    if reply.status and not are_gone:
        raise Unanswered(reply.complaint)
    jobs = {id: job for id, job in parse_records(reply.out).items() if "job_state" in job}
    if not jobs and not are_gone:  # such as the qstat of another batch system
        raise Unanswered(f"qstat showed no job, and no error: {reply.complaint[:200]}")
    return {short_id(id): job for id, job in jobs.items()}


def qstat(*arguments: str) -> runner.Reply:
    """Ask past a site's cache, which would not yet know a job that has just been submitted."""
    return runner.run(["qstat", *arguments], env=runner.environment() | {"QSCACHE_BYPASS": "true"})


def listed_jobs(ids: Sequence[str], *options: str) -> dict[str, dict[str, str]]:
    return parse_jobs(qstat(*options, "-f", "-w", *map(checked_id, ids))) if ids else {}


def own_jobs(*options: str) -> dict[str, dict[str, str]]:
    """Return the user's jobs by their full ids. `qstat -f -u` would print a table instead."""
    out = runner.run(["qselect", "-u", runner.user(), *options]).checked()
    ids = re.findall(r"^[0-9]+(?:\[\])?\.\S+$", out, re.MULTILINE)
    jobs = {}
    for start in range(0, len(ids), 1000):
        jobs.update(listed_jobs(ids[start : start + 1000]))
    return {id: jobs[short_id(id)] for id in ids if short_id(id) in jobs}


def parse_submission(out: str) -> str | None:
    ids = re.findall(r"^\s*([0-9]+\.[A-Za-z][\w.-]*)\s*$", out, re.MULTILINE)
    return ids[-1] if ids else None


def parents_of(job: Attributes) -> list[str]:
    """Read the ids in `afterok:14.login@login:15.login@login,beforeany:20.login@login`."""
    entries = [entry for entry in job.get("depend", "").split(",") if entry.startswith("after")]
    # The colon before a server's port is escaped.
    return re.findall(r"(?<!\\):([0-9]+(?:\[\])?\.[\w.-]+)", ",".join(entries), re.ASCII)


def _cause(job: Attributes) -> Cause:
    status = integer(job.get("Exit_status", ""))
    if re.search("terminated by Scheduler@|preempted", job.get("comment", "")):
        return Cause.PREEMPTED
    if status and status in _EXIT_STATUSES:
        return _EXIT_STATUSES[status]
    # With no status it never ran: someone deleted it, or PBS did, over a dependency.
    if status is None or job.get("substate") == _DELETED_SUBSTATE:
        return Cause.CANCELLED
    return _EXIT_STATUSES.get(status, Cause.CRASH)


def _expected_start(job: Attributes) -> str | None:
    with suppress(ValueError):
        return datetime.strptime(job.get("estimated.start_time", ""), "%c").isoformat()
    return None


def parse_state(job: Attributes) -> JobStatus:
    letter = job.get("job_state", "")
    comment = job.get("comment", "")
    state = _LIVE_STATES.get(letter, JobState.UNKNOWN)
    if letter in ("F", "X"):
        status = f" (Exit_status {job['Exit_status']})" if "Exit_status" in job else ""
        seen = JobStatus(JobState.ENDED, _cause(job), f"{comment}{status}".strip())
    elif state is JobState.QUEUED:
        never_starts = bool(re.match(_NEVER_STARTS, comment))
        if letter == "H" and not never_starts:
            hold = job.get("Hold_Types", "")[:1]
            comment = "Dependency" if hold == "s" and parents_of(job) else _HOLDS.get(hold, "Held")
        seen = JobStatus(
            state,
            reason=comment,
            never_starts=never_starts,
            expected_start=_expected_start(job),
            is_over_quota=bool(re.match(_OVER_QUOTA, comment)),
        )
    else:
        words = {"R": "", "S": "Suspended", "U": "Suspended", "E": "Exiting"}
        seen = JobStatus(state, reason=words.get(letter, f"state {letter}"))
    token = re.search(rf"(?:^|(?<!\\),){TOKEN}=([\w-]+)", job.get("Variable_List", ""))
    used = directives.seconds(job.get("resources_used.walltime", ""))
    if used is not None and letter == "R":
        used += _USAGE_LAG
    return seen._replace(
        mark=token[1] if token else "",
        time_limit=directives.seconds(job.get("Resource_List.walltime", "")),
        time_used=used,
        is_suspended=letter in ("S", "U"),
    )


def stranded(jobs: Mapping[str, Attributes], listed: Collection[str]) -> dict[str, str]:
    """Return the jobs that PBS holds for ever, each with the parent that never ran."""

    def missing(job: Attributes, present: Collection[str]) -> list[str]:
        parents = parents_of(job) if job.get("job_state") == "H" else []
        return [parent for parent in parents if short_id(parent) not in present]

    doubted = [id for id, job in jobs.items() if missing(job, listed)]
    parents = sorted({parent for id in doubted for parent in missing(jobs[id], listed)})
    try:
        present = {*listed, *listed_jobs(parents)}
        # A parent that ended just now has released or deleted its dependents: look again.
        again = listed_jobs([id for id in doubted if missing(jobs[id], present)])
    except Unanswered:  # a parent's server may be another, and down
        return {}
    return {id: lost for id in doubted for lost in missing(again.get(short_id(id), {}), present)}
