"""IBM Spectrum LSF 10.1, from Fix Pack 9 on. Written from its manuals, and never run against it."""

import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ...base import files
from ...base.states import Cause, JobState, JobStatus
from ...base.units import mebibytes
from ...errors import ClusterError, InvalidOption, Unanswered
from .. import directives, launchers, runner
from ..dependents import Waiting
from ..job import Job
from ..limits import check_limits, check_name, longest
from ..system import BatchSystem

_LIVE_STATES = {
    **dict.fromkeys(["PEND", "PROV", "WAIT", "PSUSP"], JobState.QUEUED),
    **dict.fromkeys(["RUN", "USUSP", "SSUSP"], JobState.RUNNING),
}
_CAUSES = (
    (Cause.OUT_OF_MEMORY, r"TERM_(MEMLIMIT|SWAP)"),
    (Cause.WALLTIME, r"TERM_(RUNLIMIT|DEADLINE)"),
    (Cause.PREEMPTED, r"TERM_(PREEMPT|LOAD|WINDOW|RC_RECLAIM)"),
    (Cause.NODE_FAILURE, r"TERM_(ZOMBIE|REMOVE_HUNG_JOB)"),
    (Cause.COULD_NOT_START, r"TERM_(CWD_NOTEXIST|PRE_EXEC_FAIL|DATA|CSM_ALLOC)"),
    (Cause.CANCELLED, r"TERM_((FORCE_)?(OWNER|ADMIN)|BUCKET_KILL|ORPHAN_SYSTEM)"),
)
_SAME_OPTION = {"-oo": "-o", "-r": "-rn", "-nnodes": "-n"}
_PARTS_OF_R = {"-span": r"span\[(.*?)\]", "-rusage": r"rusage\[[^]]*?\bmem=([^]:,]*)"}
_FIELDS = (
    "jobid stat job_name job_description sub_cwd pend_reason exit_reason exit_code dependency "
    "runtimelimit run_time"
)


def quote(keyword: str, value: str) -> str:
    """Quote for a directive. The manuals know no escape, so what might need one is refused."""
    found = re.search(r"""["'\\$`]|^-""", value)
    if found:
        raise InvalidOption.of(keyword, f"LSF cannot take {found[0]!r} in {value!r}")
    return value if re.fullmatch(r"[\w.+=@/-]+", value, re.ASCII) else f'"{value}"'


def legal_name(name: str) -> str:
    """Replace what is special in a name: brackets would make an array, and * a pattern."""
    return re.sub(r"[^A-Za-z0-9_.+=-]|^-", "_", name)[:200]


def _number(job_id: str) -> str:
    """Refuse what is no job's id: `bkill 0` would end all of the user's jobs."""
    return directives.checked_id("an LSF", r"[1-9][0-9]*(\[[0-9]+\])?", job_id)


def parse_size(text: str, unit: str) -> int | None:
    """Return bytes. `unit` is the site's, for a bare number. All are powers of 1024."""
    match = re.match(r"([0-9]+(?:\.[0-9]+)?) ?([KMGTP]?)", text.upper())
    if not match:
        return None
    return int(float(match[1]) * 1024 ** (1 + "KMGTP".find(match[2] or unit[:1].upper())))


def _site_settings() -> dict[str, str] | None:
    with suppress(ClusterError):
        text = files.read_text(Path(os.environ.get("LSF_ENVDIR", "/etc"), "lsf.conf"))
        if text:
            return dict(re.findall(r"^\s*(\w+)=\"?(\w+(?: +\w+)*)", text, re.M))
    return None


def _limits_whole_job(site: dict[str, str] | None) -> bool:
    """Whether -M is for all of a job's hosts together, as where LSF and no cgroup enforces it."""
    if site is None:
        return True
    if "memory" in site.get("LSB_RESOURCE_ENFORCE", "").lower():
        return False
    keys = ("LSB_JOB_MEMLIMIT", "LSB_MEMLIMIT_ENFORCE")
    return any(site.get(key, "").upper() == "Y" for key in keys)


def _query(*command: str) -> runner.Reply:
    """Run a command with one try, as it would otherwise wait for as long as LSF is down."""
    return runner.run(command, env=runner.environment() | {"LSB_NTRIES": "1"})


def parse_jobs(reply: runner.Reply) -> list[dict[str, str]]:
    """Read bjobs's reply. The exit status is the site's choice, so only the text counts."""
    try:
        listing, _ = json.JSONDecoder(strict=False).raw_decode(reply.out, reply.out.index("{"))
        rows = [{key: str(value) for key, value in row.items()} for row in listing["RECORDS"]]
    except (ValueError, KeyError, TypeError, AttributeError):
        lines = (reply.out + reply.err).strip().splitlines()
        if lines and all(re.search(r"No (\w+ )?job found|is not found", line) for line in lines):
            return []
        raise Unanswered(reply.complaint) from None
    for row in rows:
        if "STAT" not in row and "not found" not in row.get("ERROR", ""):
            raise Unanswered(row.get("ERROR") or f"bjobs gave no state in {row}")
    return [row for row in rows if "STAT" in row]


def _bjobs(*ids: str) -> list[dict[str, str]]:
    return parse_jobs(_query("bjobs", "-a", "-json", "-o", _FIELDS, *map(_number, ids)))


def _mark(row: dict[str, str]) -> str:
    return f"{row.get('JOB_DESCRIPTION', '')} {row.get('SUB_CWD', '')}"


def _failure(reason: str) -> JobStatus:
    cause = next((cause for cause, sign in _CAUSES if re.search(sign, reason)), Cause.CRASH)
    return JobStatus(JobState.ENDED, cause, reason)


def parse_state(row: dict[str, str]) -> JobStatus:
    state = row["STAT"]
    if state == "DONE":
        seen = JobStatus(JobState.ENDED, Cause.FINISHED)
    elif state == "EXIT":
        seen = _failure(row.get("EXIT_REASON") or f"exit status {row.get('EXIT_CODE') or '?'}")
    elif state == "ZOMBI":
        seen = JobStatus(JobState.ENDED, Cause.NODE_FAILURE, "ZOMBI: its host was out of contact")
    elif state == "PEND":
        reason = " ".join(row.get("PEND_REASON", "").split()).rstrip(";")
        seen = JobStatus(JobState.QUEUED, reason=reason, never_starts="never satisfied" in reason)
    else:
        reason = "" if state == "RUN" else state
        seen = JobStatus(_LIVE_STATES.get(state, JobState.UNKNOWN), reason=reason)
    minutes = re.match(r"[0-9]+(\.[0-9]+)?", row.get("RUNTIMELIMIT", ""))
    return seen._replace(
        mark=_mark(row),
        time_limit=60 * float(minutes[0]) if minutes else None,
        time_used=directives.integer(row.get("RUN_TIME", "").partition(" ")[0]),
        is_suspended=state in ("USUSP", "SSUSP"),
    )


def parse_history(out: str, token: str) -> JobStatus | None:
    """Read `bhist -l`, which breaks its lines anywhere, and shows every job that had the id."""
    for job in re.split(r"^-{20,}$", re.sub(r"\n {21}", "", out), flags=re.M):
        events = "\n".join(re.findall(r"^\w{3} \w{3} +[0-9]+ [0-9: ]+: (.*)", job, re.M))
        if token not in job:
            continue
        for pattern in (r"\bTERM_\w+: [^;.\n]*", r"^Exited[^;.\n]*"):
            reason = re.search(pattern, events, re.M)
            if reason:
                return _failure(reason[0])
        if re.search("^Done successfully", events, re.M):
            return JobStatus(JobState.ENDED, Cause.FINISHED)
    return None


class Queue(NamedTuple):
    is_default: bool
    longest: int | None
    #: Hosts and groups of them. Empty for all.
    hosts: tuple[str, ...] = ()


def _queues() -> dict[str, Queue]:
    """Return them by name, or none if LSF does not answer."""
    queues = {}
    out = ""
    with suppress(Unanswered):
        out = _query("bqueues", "-l").checked()
    for block in re.split(r"^QUEUE: *", out, flags=re.M)[1:]:
        limits = block.rpartition("MAXIMUM LIMITS")[2]  # the default limits come first
        minutes = re.search(r"^ *RUNLIMIT *\n *([0-9]+(?:\.[0-9]+)?) min", limits, re.M)
        longest = int(float(minutes[1]) * 60) if minutes else None
        listed = "".join(re.findall(r"^HOSTS: *(.*)", block, re.M))
        hosts = re.findall(r"(?<!\S)(?!all\b|others\b)\w[\w.-]*", listed)
        is_default = "is the default queue" in block
        queues[block.partition("\n")[0].strip()] = Queue(is_default, longest, tuple(hosts))
    return queues


def _usual_slots(queues: Collection[Queue]) -> int | None:
    """Return the slots of the commonest kind of host that serves these queues."""
    hosts = []
    if all(queue.hosts for queue in queues):
        hosts = [host for queue in queues for host in queue.hosts]
    try:
        out = _query("bhosts", "-X", "-w", *hosts).checked()
    except Unanswered:
        return None
    rows = [line.split() for line in out.splitlines()]
    slots = [int(row[3]) for row in rows if len(row) > 3 and row[3].isdigit()]
    return max(sorted(set(slots) - {0}), key=slots.count, default=None)


def _split(expression: str, operator: str) -> list[str]:
    """Split at the operator, outside parentheses and quotes."""
    parts = [""]
    depth = 0
    for piece in re.findall(r""""[^"]*"|'[^']*'|&&|\|\||.""", expression, re.S):
        if piece == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
        if piece == operator and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def parse_dependency(
    expression: str, ids_named: Callable[[str], set[str]]
) -> tuple[frozenset[str], frozenset[str]]:
    """Return the jobs that it needs all of, and those that it needs one of.

    Where that cannot say it exactly, it errs towards leaving a job alone.
    """
    nothing: frozenset[str] = frozenset()
    expression = expression.strip()
    branches = _split(expression, "||")
    if len(branches) > 1:
        needs = [parse_dependency(branch, ids_named) for branch in branches]
        # A branch that needs no job stands in as a job that never ends.
        any_of = nothing.union(*(all_of | any_of or {""} for all_of, any_of in needs))
        return frozenset.intersection(*(all_of for all_of, _ in needs)), any_of
    terms = _split(expression, "&&")
    if len(terms) > 1:
        needs = [parse_dependency(term, ids_named) for term in terms]
        return nothing.union(*(n[0] for n in needs)), nothing.union(*(n[1] for n in needs))
    if expression.startswith("(") and expression.endswith(")"):
        return parse_dependency(expression[1:-1], ids_named)
    match = re.match(r"""(?:\w+ *\( *)?(?:"([^"]+)"|'([^']+)'|([^\s,()!]+))""", expression)
    if not match:  # a negation holds without waiting for the job
        return nothing, nothing
    number = re.fullmatch(r"([0-9]+)(\[.*)?", match[3] or "")
    if number:
        return frozenset({number[1]}), nothing
    name = match[1] or match[2] or match[3]
    return frozenset(ids_named(name.partition("[")[0])), nothing


def _only_newest_name_counts() -> bool:
    """Whether a name means only its newest job. If LSF does not say, that cancels the fewest."""
    return not re.search(r"JOB_DEP_LAST_SUB *= *0", _query("bparams", "-a").out)


class Lsf(BatchSystem):
    name = "lsf"
    title = "LSF"
    prefix = "#BSUB"
    launcher = staticmethod(launchers.lsf)
    lost_reply = r"LSF is down|Cannot connect to LSF|not responding|[Tt]imed? ?out|LSF library call"
    passing_refusal = r"[Pp]ending (job|slot)s? threshold"
    size_options = r"-(n|x|M|hl|gpu|span|rusage)"
    #: A live job can be missing from one listing.
    settle_time = 30.0

    def settings(self, directive: str) -> Iterator[tuple[str, str]]:
        """Yield each option with its value. Several -R add up, but for the span and the memory."""
        words = directives.words("lsf_extra", directive, "-", commenters="")
        for word, following in pairwise([*words, ""]):
            joined = re.fullmatch(r"(-[nMW])([0-9].*)|(-R)(.+)", word)
            option, value = filter(None, joined.groups()) if joined else (word, following)
            if option == "-R":
                for name, pattern in _PARTS_OF_R.items():
                    found = re.search(pattern, value)
                    if found:
                        yield name, found[1]
                    elif not value:  # skip_directives=["-R"]
                        yield name, ""
            elif re.fullmatch(r"-[A-Za-z_]+", option):
                yield _SAME_OPTION.get(option, option), value

    def own_directives(self, job: Job) -> list[str]:
        lines = [f"-J {legal_name(job.name)}"]
        if job.account:
            lines.append(f"-P {quote('account', job.account)}")
        if job.queue:
            lines.append(f"-q {quote('queue', job.queue)}")
        lines += self._resources(job)
        if job.after:
            words = {"afterany": "ended", "afterok": "done"}
            conditions = [f"{words[kind]}({_number(id)})" for id, kind in job.parents.items()]
            lines.append(f'-w "{" && ".join(conditions)}" -ti')
        # The script keeps its own log; with no -o, LSF would send a report by mail.
        lines.append("-o /dev/null" if job.folder else "-o mpicluster-%J.out")
        lines.append("-rn")
        if job.token:
            lines.append(f"-Jd {job.token}")
        return lines

    def _resources(self, job: Job) -> list[str]:
        slots = job.cpus or 1
        lines = [f"-n {job.nodes * slots}", f'-R "span[ptile={slots}]"']
        if job.whole_nodes:
            lines.append("-x")
        if job.memory:
            lines.append(f'-R "rusage[mem={mebibytes(job.memory)}MB/host]"')
        lines += self._memory_limit(job, None) if job.site is None else job.site
        if job.gpus:
            model = f":gmodel={job.gpu_type}" if job.gpu_type else ""
            lines.append(f'-gpu "num={job.gpus}/host{model}"')
        hours, minutes = divmod(math.ceil(job.walltime / 60), 60)
        lines.append(f"-W {hours}:{minutes:02}")
        return lines

    def _memory_limit(self, job: Job, site: dict[str, str] | None) -> tuple[str, ...]:
        if job.memory is None:
            return ()
        hosts = job.nodes if _limits_whole_job(site) else 1
        return f"-M {mebibytes(job.memory) * hosts}MB", "-hl"

    def _serving(self, job: Job, queues: dict[str, Queue]) -> list[Queue]:
        named = self.given(job).get("-q") or job.queue
        names = (named or os.environ.get("LSB_DEFAULTQUEUE", "")).split()
        if not names:
            return [queue for queue in queues.values() if queue.is_default]
        if queues and named:
            for name in names:
                check_name(self.title, name, queues)
        return [queue for name, queue in queues.items() if name in names]

    def max_walltime(self, job: Job) -> int | None:
        return longest([queue.longest for queue in self._serving(job, _queues())])

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        site = _site_settings()
        queues = _queues()
        fitted = []
        for job in jobs:
            serving = self._serving(job, queues)
            if job.whole_nodes and not job.cpus and "-span" not in self.given(job):
                # Even with -x, a site may bind a job to as many cores as it has slots.
                job = job._replace(cpus=_usual_slots(serving), exclusive=True)
            fitted.append(self._fit(job, site))
            check_limits(fitted[-1], None, walltime=longest([queue.longest for queue in serving]))
        return fitted

    def _fit(self, job: Job, site: dict[str, str] | None) -> Job:
        given = self.given(job)
        if "-n" in given or "[" in given.get("-J", ""):
            raise InvalidOption.of(
                "lsf_extra", "set the job's size with nworkers and cpus_per_task"
            )
        if "-w" in given and job.after:
            raise InvalidOption.of("lsf_extra", "a job has one -w, so it cannot go with after")
        for option in given:
            if re.fullmatch(r"-(K|I\w*)", option):
                raise InvalidOption.of("lsf_extra", f"with {option}, bsub would not return in time")
        minutes = math.ceil(job.walltime / 60)
        limit = re.match(r"(?:([0-9]+):)?([0-9]+)", given.get("-W", ""))
        if limit:
            minutes = int(limit[1] or 0) * 60 + int(limit[2])
        job = job._replace(walltime=60 * minutes)
        text = given.get("-rusage") or given.get("-M")
        if text:
            size = parse_size(text, (site or {}).get("LSF_UNIT_FOR_LIMITS", "KB")) or 0
            if text.endswith("/task"):
                size *= job.cpus or 1
            elif text.endswith("/job"):
                size //= job.nodes
            if size and ("-rusage" in given or job.memory is None):
                job = job._replace(memory=size)
        return job._replace(site=self._memory_limit(job, site))

    def submit(self, job: Job, script: Path) -> str:
        """Submit the script on standard input, the only place where bsub reads directives."""
        reply = runner.run(
            ["bsub"],
            stdin=script.read_text(encoding="utf-8", errors="replace"),
            env=runner.environment(("BSUB_QUIET", "BSUB_BLOCK")),
            cwd=job.folder,
            timeout=runner.SUBMIT_TIMEOUT,
        )
        found = re.search(r"Job <([0-9]+)> is submitted", reply.out + reply.err)
        if found:
            return found[1]
        wants_all = job.whole_nodes and "exclusive" in reply.complaint
        hint = "\nTo share nodes with other jobs, give cpus_per_task." if wants_all else ""
        return self.submitted(reply, None, hint)

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        return {row["JOBID"]: parse_state(row) for row in _bjobs(*sorted(ids))} if ids else {}

    def marks(self) -> dict[str, str]:
        return {row["JOBID"]: _mark(row) for row in _bjobs()}

    def history(self, job_id: str, token: str) -> JobStatus | None:
        return parse_history(_query("bhist", "-l", "-n", "0", _number(job_id)).out, token)

    def cancel(self, job_id: str) -> None:
        _query("bkill", _number(job_id)).checked("already finished|No matching job found")

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        """Return the jobs that wait for others. An array stands for all its elements."""
        rows = _bjobs()
        only_newest = cache(_only_newest_name_counts)
        names = {row["JOBID"]: row.get("JOB_NAME", "").partition("[")[0] for row in rows}

        def earlier_jobs(child: str, name: str) -> set[str]:
            pattern = re.compile(".*".join(map(re.escape, name.split("*"))))
            found = [id for id in names if int(id) < int(child) and pattern.fullmatch(names[id])]
            newest = {names[id]: id for id in sorted(found, key=int)}.values()
            if len(newest) < len(found) and only_newest():
                return set(newest)
            return set(found)

        conditions = {
            row["JOBID"]: row["DEPENDENCY"]
            for row in rows
            if row["STAT"] in ("PEND", "PSUSP") and row.get("DEPENDENCY")
        }
        return [
            Waiting(id, *parse_dependency(condition, partial(earlier_jobs, id)))
            for id, condition in conditions.items()
        ]


SYSTEM = Lsf()
