"""What Grid Engine says of jobs."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from ....base.states import Cause, JobState, JobStatus
from ....errors import Unanswered
from ... import directives, runner

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

#: The `failed` codes of accounting, from sge_status(5).
_NOT_STARTED, _OVER_A_LIMIT, _KILLED = range(26, 30), 37, 100


def qstat(*options: str) -> "Element":
    from xml.etree import ElementTree

    out = runner.run(["qstat", "-xml", *options]).checked()
    try:
        root = ElementTree.fromstring(re.sub(r"[\x00-\x08\x0b-\x1f]", "", out[out.find("<") :]))
    except ElementTree.ParseError as error:
        raise Unanswered(f"qstat's reply is not XML ({error}): {out[:200]!r}") from None
    if root.tag != "job_info":  # it reports a lost master this way, with exit status 0
        raise Unanswered(" ".join("".join(root.itertext()).split()))
    return root


def own_jobs(*options: str) -> list[tuple[str, "Element"]]:
    rows = qstat("-u", runner.user(), "-s", "a", *options).iter("job_list")
    return [(row.findtext("JB_job_number", ""), row) for row in rows]


def parse_records(out: str) -> list[dict[str, str]]:
    """Read what `qstat -j` and qacct print: blocks of keys and values, which may go on indented."""
    records = []
    for block in re.split(r"^={20,}\n", out, flags=re.M)[1:]:
        pairs = re.findall(r"^(\w+(?: \w+)?)(?: +[0-9]+)?: +(.*(?:\n {8,}.*)*)", block, re.M)
        if not block.startswith("job_number:"):
            pairs = re.findall(r"^(\w+) +(.*)", block, re.M)
        records.append({key: re.sub(r"\n +", "\n", value.rstrip()) for key, value in pairs})
    return records


def job_details(ids: Collection[str]) -> dict[str, dict[str, str]]:
    """Return each job's details, as the listing shows neither its token nor why it waits."""
    if not ids:
        return {}
    reply = runner.run(["qstat", "-j", ",".join(sorted(ids))])
    if "jobs do not exist" in reply.complaint and not reply.out.startswith("="):
        return {}
    records = parse_records(reply.checked())
    if not records:
        raise Unanswered(f"qstat -j: {reply.complaint}")
    return {record["job_number"]: record for record in records if "job_number" in record}


def mark(details: dict[str, str]) -> str:
    return f"{details.get('context', '')} {details.get('cwd', '')}"


def parse_state(letters: str, details: dict[str, str]) -> JobStatus:
    seen = JobStatus(JobState.UNKNOWN, reason=letters, mark=mark(details))
    if "d" in letters:
        return seen._replace(state=JobState.ENDING, reason="being deleted")
    if "E" in letters:
        error = re.sub(r"^.*?\]: (error: )?", "", details.get("error reason", "in an error state"))
        if "can't chdir" in error:
            error = f"its workdir is not visible from the nodes\n{error}"
        return seen._replace(state=JobState.QUEUED, reason=f"{letters}: {error}", never_starts=True)
    if "q" in letters:
        why = details.get("scheduling info", "").splitlines()
        reason = "; ".join(line for line in why[:3] if not line.startswith("(Collecting"))
        if "h" in letters:
            reason = "Dependency" if details.get("jid_predecessor_list") else "held"
        is_over_quota = "because of user limitations" in details.get("scheduling info", "")
        return seen._replace(state=JobState.QUEUED, reason=reason, is_over_quota=is_over_quota)
    if set(letters) & set("rtsST"):
        reason = "suspended" if set(letters) & set("sST") else ""
        return seen._replace(state=JobState.RUNNING, reason=reason, is_suspended=bool(reason))
    return seen


def parse_ending(record: dict[str, str]) -> JobStatus:
    def leading(key: str) -> int:
        match = re.match("[0-9]+", record.get(key, ""))
        return int(match[0]) if match else 0

    failed = leading("failed")
    status = leading("exit_status")
    limit = re.search(r"\bh_rt=([0-9:]+)", record.get("category", ""))
    is_late = limit and leading("ru_wallclock") + 1 >= (directives.seconds(limit[1]) or 0)
    if not failed and not status:
        return JobStatus(JobState.ENDED, Cause.FINISHED)
    if failed in _NOT_STARTED:
        cause = Cause.COULD_NOT_START
    elif failed in (_OVER_A_LIMIT, _KILLED) and is_late:
        cause = Cause.WALLTIME
    elif failed == _OVER_A_LIMIT:  # without h_rt of our own, it may be the queue's
        cause = Cause.OUT_OF_MEMORY if limit else Cause.CRASH
    elif failed == _KILLED and status in (137, 140):
        cause = Cause.CANCELLED
    else:
        cause = Cause.CRASH
    why = f", failed {' '.join(record['failed'].split())}" if failed else ""
    return JobStatus(JobState.ENDED, cause, f"exit status {status}{why}")
