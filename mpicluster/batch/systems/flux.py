"""Flux, 0.71 or later.

A batch job is a Flux instance of its own, which a plain `flux` inside it addresses. So the ranks
are started with a plain `flux`, and all else goes to the outermost instance with `flux --root`.
"""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from ...base.errors import InvalidRequest, SubmissionRefused, Unanswered, did_you_mean
from ...base.states import Cause, JobState, JobStatus
from ...base.units import format_hms, format_memory, parse_walltime
from .. import runner
from ..dependents import Waiting
from ..system import BatchSystem, Job, Launcher, Mpi

_LIVE_STATES = {
    **dict.fromkeys(["NEW", "DEPEND", "PRIORITY", "SCHED"], JobState.QUEUED),
    "RUN": JobState.RUNNING,
    "CLEANUP": JobState.ENDING,
}
_RESULTS = {
    "COMPLETED": Cause.FINISHED,
    "CANCELED": Cause.CANCELLED,
    "TIMEOUT": Cause.WALLTIME,
    "FAILED": Cause.CRASH,
}
#: What made a job FAILED.
_EXCEPTIONS = {
    "alloc": Cause.REFUSED,
    "dependency": Cause.CANCELLED,
    "node-failure": Cause.NODE_FAILURE,
    "preempt": Cause.PREEMPTED,
}
_SAME_OPTION = {
    "B": "bank",
    "c": "cores-per-slot",
    "g": "gpus-per-slot",
    "N": "nodes",
    "n": "nslots",
    "o": "setopt",
    "q": "queue",
    "S": "setattr",
    "t": "time-limit",
    "x": "exclusive",
}
#: The broker went away while we spoke to it.
_TRANSIENT = r"timed out|Connection reset|Broken pipe|No route to host|disconnect"
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_OUR_ID = rf"f[{_BASE58}]{{1,11}}"

Listing = Mapping[str, Any]


def quote(value: str) -> str:
    """For Flux's directives, where triple quotes are special and a backslash always escapes."""
    if re.search(r"""['"\\]""", value):
        return re.sub(r"([^\w@%+=:,./-])", r"\\\1", value)
    return shlex.quote(value)


def f58(number: int) -> str:
    """An id as Flux shows it, but in ASCII: `f` for `ƒ`."""
    rest, digit = divmod(number, 58)
    return (f58(rest) if rest else "f") + _BASE58[digit]


def _checked_id(job_id: str) -> str:
    """Flux has many spellings of an id, and judges them itself; this keeps out other syntax."""
    if not re.fullmatch(r"[^\s:?&,#'\"\\-][^\s:?&,#'\"\\]*", job_id):
        raise InvalidRequest(f"{job_id!r} is not a Flux job id")
    return job_id


def _settings(directive: str) -> Iterator[tuple[str, str]]:
    """Each option by its long name, with its value. `-o` and `-S` count once for each key."""
    try:
        words = shlex.split(directive, comments=True)
    except ValueError as error:
        raise InvalidRequest(f"flux_extra: {directive!r}: {error}") from None
    if words and not words[0].startswith("-"):
        words[0] = "--" + words[0]  # skip_directives=["bank"]
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if match := re.fullmatch(r"--([\w-]+)=?(.*)|-(\w)=?(.*)", word):
            name, value = match[1] or match[3], match[2] or match[4] or following
            name = _SAME_OPTION.get(name, name)
            if name in ("setopt", "setattr"):
                key, _, value = value.partition("=")
                name = f"{name} {key}"
            yield name, value


def _flux(*arguments: str, timeout: float = runner.QUERY_TIMEOUT) -> runner.Reply:
    return runner.run(["flux", "--root", *arguments], timeout=timeout)


def _json(out: str) -> Listing:
    try:
        parsed = json.loads(out)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise Unanswered(f"flux's reply cannot be read: {out[:200]!r}")
    return parsed


def parse_jobs(reply: runner.Reply) -> dict[str, Listing]:
    """From `flux jobs --json`, which leaves out unknown ids, and fails if that is all of them."""
    complaints = [line for line in reply.err.strip().splitlines() if "WARNING" not in line]
    unknown = [line for line in complaints if re.fullmatch(r"JobID \S+ unknown", line)]
    if unknown and unknown == complaints and not reply.out.strip():
        return {}
    listed = _json(reply.checked())
    # A job that could not be looked up for another reason must not pass for one that is gone.
    if failed := [line for line in complaints if line.startswith("rpc: ")]:
        raise Unanswered(failed[0])
    try:
        return {f58(job["id"]): job for job in listed.get("jobs", [listed])}
    except (KeyError, TypeError):
        raise Unanswered(f"flux's reply cannot be read: {reply.out[:200]!r}") from None


def _jobs(*selection: str) -> dict[str, Listing]:
    return parse_jobs(_flux("jobs", "--json", *selection))


def _own_jobs(*filters: str) -> dict[str, Listing]:
    return _jobs(f"--user={os.getuid()}", "--count=0", *filters)


def parse_submission(out: str) -> str | None:
    ids = [re.sub("^ƒ", "f", line.strip()) for line in out.splitlines()]
    return next((id for id in reversed(ids) if re.fullmatch(_OUR_ID, id)), None)


def _ended(job: Listing) -> JobStatus:
    exception = job.get("exception", {})
    kind, note = exception.get("type", ""), exception.get("note", "")
    cause = _RESULTS[job["status"]]
    if cause is Cause.CRASH:
        # The loss of a job's only node is filed under "exec".
        cause = _EXCEPTIONS.get("node-failure" if note.startswith("node failure") else kind, cause)
    return JobStatus(JobState.ENDED, cause, f"{job['status']} {note}".strip())


def _queued(job: Listing) -> JobStatus:
    scheduler = job.get("annotations", {}).get("sched", {})
    reason = scheduler.get("reason_pending", "")
    if job["status"] == "DEPEND":
        reason = f"Dependency {', '.join(job.get('dependencies', ()))}".strip()
    elif job.get("urgency") == 0:
        reason = "Held"
    estimate = scheduler.get("t_estimate", 0)
    start = datetime.fromtimestamp(estimate).isoformat(timespec="seconds") if estimate > 0 else None
    return JobStatus(JobState.QUEUED, reason=reason, expected_start=start)


def parse_state(job: Listing) -> JobStatus:
    status = job.get("status", "")
    state = _LIVE_STATES.get(status, JobState.UNKNOWN)
    if status in _RESULTS:
        seen = _ended(job)
    elif state is JobState.QUEUED:
        seen = _queued(job)
    else:
        seen = JobStatus(state, reason="" if state is JobState.RUNNING else status)
    directory = job.get("cwd", "")
    mark = f"{job.get('name', '')} {os.path.basename(directory)}"
    return seen._replace(mark=mark, directory=directory)


def _typed_parents(job: Listing) -> list[str]:
    return [id.partition("=")[2] for id in job.get("dependencies", ()) if id.startswith("after")]


def parse_waiting(jobs: Mapping[str, Listing], spellings: Mapping[str, str]) -> list[Waiting]:
    """`spellings` gives our form of each parent's id, which is listed as its submitter typed it."""
    waiting = []
    for id, job in jobs.items():
        parents = {spellings[typed] for typed in _typed_parents(job)}
        if "singleton" in job.get("dependencies", ()):
            earlier = (other for other in jobs.values() if other["id"] < job["id"])
            parents |= {f58(other["id"]) for other in earlier if other["name"] == job["name"]}
        if parents:
            waiting.append(Waiting(id, frozenset(parents)))
    return waiting


def _nested(table: Listing, path: str) -> Any:
    for key in path.split("."):
        table = table.get(key, {})
    return table or None


def _seconds(duration: object) -> int | None:
    """In the configuration a bare number is seconds, and 0 or "inf" is no limit."""
    try:
        return parse_walltime(re.sub(r"^[0-9.]+$", r"\g<0>s", str(duration)))
    except InvalidRequest:
        return None


class Flux(BatchSystem):
    name = "flux"
    prefix = "# flux:"
    log_signs = (
        (Cause.OUT_OF_MEMORY, r"flux-shell.*Memory cgroup out of memory"),
        (Cause.WALLTIME, r"job\.exception.* type=timeout"),
        (Cause.NODE_FAILURE, r"job\.exception.* type=node-failure"),
    )

    def own_directives(self, job: Job) -> list[str]:
        if "{{" in str(job.folder):
            raise InvalidRequest("workdir: Flux would take {{ in a log's path for a template")
        values = {
            "job-name": job.name,
            "bank": job.account,
            "queue": job.queue,
            "nodes": job.nodes,
            "nslots": job.nodes,
            "cores-per-slot": job.cpus,
            "gpus-per-slot": job.gpus,
            "exclusive": job.whole_nodes,
            "time-limit": f"{job.walltime}s",
            "cwd": job.folder,
            "output": job.log,
            "setopt": job.log and "output.mode=append",
        }
        pairs = [
            *values.items(),
            *(("dependency", f"afterok:{_checked_id(id)}") for id in job.after),
        ]
        return [
            f"--{option}" if value is True else f"--{option}={quote(str(value))}"
            for option, value in pairs
            if value
        ]

    def options_in(self, directive: str) -> set[str]:
        # Dependencies add up, so the user's do not replace `after`.
        return {name for name, _ in _settings(directive)} - {"dependency"}

    def _user_settings(self, job: Job) -> dict[str, str]:
        return dict(pair for line in self.user_directives(job) for pair in _settings(line))

    def directives(self, job: Job) -> list[str]:
        """A listing shows the token in the job's folder, or else in its name."""
        settings = self._user_settings(job)
        if "cwd" in settings or any("cwd" in self.options_in(line) for line in job.skip):
            raise InvalidRequest(
                "--cwd cannot be changed or skipped, as the job is recognised by it. "
                "To run elsewhere, put cd in job_extra"
            )
        if job.folder is None and job.token:
            name = quote(f"{settings.get('job-name', job.name)}.{job.token}")
            job = job._replace(extra=(*job.extra, f"--job-name={name}"))
        return super().directives(job)

    def _configuration(self) -> Listing | None:
        """None if Flux does not answer: then the submission has the last word."""
        try:
            return _json(_flux("config", "get").checked())
        except Unanswered:
            return None

    def _limit(self, job: Job, configuration: Listing | None, path: str) -> Any:
        """The queue's own, or else the site's."""
        if configuration is None:
            return None
        queues = configuration.get("queues", {})
        queue = self._user_settings(job).get("queue") or job.queue
        if queue and queue not in queues:
            raise SubmissionRefused(
                f"There is no queue {queue!r}{did_you_mean(queue, queues) or '.'} "
                f"Flux has: {', '.join(queues) or 'no named queues'}."
            )
        queue = queue or _nested(configuration, "policy.jobspec.defaults.system.queue")
        *table, key = f"policy.limits.{path}".split(".")
        for place in (queues.get(queue, {}), configuration):
            if key in (limits := _nested(place, ".".join(table)) or {}):
                return limits[key]
        return None

    def max_walltime(self, job: Job) -> int | None:
        return _seconds(self._limit(job, self._configuration(), "duration"))

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        configuration = self._configuration()
        return [self._fit(job, configuration) for job in jobs]

    def _fit(self, job: Job, configuration: Listing | None) -> Job:
        settings = self._user_settings(job)
        if any(settings.get(key, str(job.nodes)) != str(job.nodes) for key in ("nodes", "nslots")):
            raise InvalidRequest("flux_extra: set the number of nodes with nworkers")
        if cores := re.fullmatch("[0-9]+", settings.get("cores-per-slot", "")):
            job = job._replace(cpus=int(cores[0]), exclusive=job.whole_nodes)
        if gpus := re.fullmatch("[0-9]+", settings.get("gpus-per-slot", "")):
            job = job._replace(gpus=int(gpus[0]))
        time_limit = re.sub(r"^[0-9.]+$", r"\g<0>m", settings.get("time-limit", ""))
        job = job._replace(walltime=_seconds(time_limit) or job.walltime)

        def refuse(asked: str, allowed: str) -> SubmissionRefused:
            return SubmissionRefused(
                f"{asked} is above the limit of its queue, {allowed}, so the job would never "
                "start. Ask for less, or choose another queue."
            )

        longest = _seconds(self._limit(job, configuration, "duration"))
        if longest and job.walltime > longest:
            raise refuse(f"walltime={format_hms(job.walltime)}", format_hms(longest))
        for key, keyword, each in (
            ("nodes", "nworkers", 1),
            ("cores", "cpus_per_task", job.cpus or 0),
            ("gpus", "gpus", job.gpus or 0),
        ):
            most = self._limit(job, configuration, f"job-size.max.n{key}")
            if most is not None and 0 <= most < job.nodes * each:  # -1 is no limit
                asked = job.nodes if key == "nodes" else each
                raise refuse(f"{keyword}={asked}", f"{most} {key} for a job")
        return job

    def submit(self, job: Job, script: Path) -> str:
        reply = _flux("batch", str(script), timeout=runner.SUBMIT_TIMEOUT)
        if reply.status == 0 and (job_id := parse_submission(reply.out)):
            return job_id
        if reply.status <= 0 or re.search(_TRANSIENT, reply.complaint):
            raise Unanswered(reply.complaint)
        raise SubmissionRefused(f"Flux refused the job:\n{reply.complaint}")

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        jobs = _jobs(*map(_checked_id, sorted(ids))) if ids else {}
        return {id: parse_state(job) for id, job in jobs.items()}

    def find(self, token: str) -> str | None:
        # A job that Flux ended at once counts too, so that its cause is told.
        jobs = _own_jobs("--filter=active,inactive", "--since=-1d")
        return next((id for id, job in jobs.items() if token in str(parse_state(job).mark)), None)

    def cancel(self, job_id: str) -> None:
        reply = _flux("cancel", _checked_id(job_id))
        if not re.search("job is inactive|unknown job id", reply.err):
            reply.checked()

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        jobs = _own_jobs("--filter=active")
        typed = sorted({id for job in jobs.values() for id in _typed_parents(job)})
        numbers = _flux("job", "id", *typed).checked().split() if typed else []
        if len(numbers) != len(typed) or not all(map(str.isdecimal, numbers)):
            raise Unanswered(f"flux's reply cannot be read: {' '.join(numbers)[:200]!r}")
        return parse_waiting(jobs, {id: f58(int(n)) for id, n in zip(typed, numbers, strict=True)})

    def launcher(self, job: Job, mpi: Mpi) -> Launcher:
        # "Exclusive" within the job's own instance: each rank gets all that its node was given.
        command = ["flux", "run", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--exclusive"]
        command += ["--setopt=exit-timeout=none", "--setopt=exit-on-error"]
        if job.gpus:
            command.append(f"--gpus-per-task={job.gpus}")
        if mpi.is_open_mpi and int(mpi.version.partition(".")[0]) >= 5:
            command.append("--setopt=pmi=pmix")  # it no longer speaks Flux's own PMI
        return Launcher(command)

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        """Flux hands out cores but not memory, so the workers' own limits are all there is."""
        import psutil

        total = psutil.virtual_memory().total
        if job.memory and job.memory > total:
            raise InvalidRequest(
                f"memory={format_memory(job.memory)} is more than {os.uname().nodename} has, "
                f"{format_memory(total)}, and Flux cannot choose nodes by their memory. Ask for "
                "less, or choose larger nodes with queue, or --requires in flux_extra"
            )
        if job.whole_nodes:
            return job.cpus, job.memory
        cpus = job.cpus or 1
        cores = max(cpus, psutil.cpu_count(logical=False) or 1)
        return cpus, job.memory or total * cpus // cores


SYSTEM = Flux()
