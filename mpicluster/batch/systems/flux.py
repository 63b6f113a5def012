"""Flux, 0.71 or later.

A batch job is a Flux instance of its own, which a plain `flux` inside it addresses. So the ranks
are started with a plain `flux`, and all else goes to the outermost instance with `flux --root`.
"""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from ...base.states import Cause, JobState, JobStatus
from ...base.units import format_memory, parse_walltime
from ...errors import InvalidOption, InvalidRequest, Unanswered
from .. import directives, launchers, runner
from ..dependents import Waiting
from ..job import Job
from ..limits import check_limits, check_name
from ..system import BatchSystem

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
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_OUR_ID = rf"f[{_BASE58}]{{1,11}}"


class Listing(msgspec.Struct):
    """One job of `flux jobs --json`."""

    id: int
    name: str = ""
    status: str = ""
    cwd: str = ""
    urgency: int | None = None
    t_run: float = 0
    expiration: float = 0
    runtime: float | None = None
    dependencies: list[str] = []
    exception: dict[str, str | int | bool] = {}
    #: Free-form, as the site's scheduler writes them.
    annotations: dict[str, Any] = {}


def quote(value: str) -> str:
    """Quote for Flux's directives, where triple quotes are special and a backslash escapes."""
    if re.search(r"""['"\\]""", value):
        return re.sub(r"([^\w@%+=:,./-])", r"\\\1", value)
    return shlex.quote(value)


def f58(number: int) -> str:
    """Return an id as Flux shows it, but in ASCII: `f` for `ƒ`."""
    rest, digit = divmod(number, 58)
    return (f58(rest) if rest else "f") + _BASE58[digit]


def _checked_id(job_id: str) -> str:
    """Refuse other syntax than an id. Flux has many spellings of one, and judges them itself."""
    return directives.checked_id("a Flux", r"[^\s:?&,#'\"\\-][^\s:?&,#'\"\\]*", job_id)


def _flux(*arguments: str, timeout: float = runner.QUERY_TIMEOUT) -> runner.Reply:
    return runner.run(["flux", "--root", *arguments], timeout=timeout)


def parse_jobs(reply: runner.Reply) -> dict[str, Listing]:
    """Read `flux jobs --json`, which leaves out unknown ids, and fails if that is all of them."""
    complaints = [line for line in reply.err.strip().splitlines() if "WARNING" not in line]
    unknown = [line for line in complaints if re.fullmatch(r"JobID \S+ unknown", line)]
    if unknown and unknown == complaints and not reply.out.strip():
        return {}
    out = reply.checked()
    # A job that could not be looked up for another reason must not pass for one that is gone.
    failed = [line for line in complaints if line.startswith("rpc: ")]
    if failed:
        raise Unanswered(failed[0])
    try:
        listed = msgspec.convert(json.loads(out), dict[str, object])
        return {f58(j.id): j for j in msgspec.convert(listed.get("jobs", [listed]), list[Listing])}
    except ValueError:
        raise Unanswered(f"flux's reply cannot be read: {reply.out[:200]!r}") from None


def _jobs(*selection: str) -> dict[str, Listing]:
    return parse_jobs(_flux("jobs", "--json", *selection))


def _own_jobs(*filters: str) -> dict[str, Listing]:
    return _jobs(f"--user={os.getuid()}", "--count=0", *filters)


def parse_submission(out: str) -> str | None:
    ids = [re.sub("^ƒ", "f", line.strip()) for line in out.splitlines()]
    return next((id for id in reversed(ids) if re.fullmatch(_OUR_ID, id)), None)


def _ended(job: Listing) -> JobStatus:
    kind, note = (str(job.exception.get(key, "")) for key in ("type", "note"))
    cause = _RESULTS[job.status]
    if cause is Cause.CRASH:
        if note.startswith("node failure"):  # the loss of a job's only node is filed under "exec"
            kind = "node-failure"
        cause = _EXCEPTIONS.get(kind, cause)
    return JobStatus(JobState.ENDED, cause, f"{job.status} {note}".strip())


def _queued(job: Listing) -> JobStatus:
    scheduler = job.annotations.get("sched", {})
    reason = scheduler.get("reason_pending", "")
    if job.status == "DEPEND":
        reason = f"Dependency {', '.join(job.dependencies)}".strip()
    elif job.urgency == 0:
        reason = "Held"
    estimate = scheduler.get("t_estimate", 0)
    start = datetime.fromtimestamp(estimate).isoformat(timespec="seconds") if estimate > 0 else None
    return JobStatus(JobState.QUEUED, reason=reason, expected_start=start)


def parse_state(job: Listing) -> JobStatus:
    status = job.status
    state = _LIVE_STATES.get(status, JobState.UNKNOWN)
    if status in _RESULTS:
        seen = _ended(job)
    elif state is JobState.QUEUED:
        seen = _queued(job)
    else:
        seen = JobStatus(state, reason="" if state is JobState.RUNNING else status)
    mark = f"{job.name} {os.path.basename(job.cwd)}"
    limit = round(job.expiration - job.t_run) if job.expiration and job.t_run else None
    return seen._replace(mark=mark, time_limit=limit, time_used=job.runtime)


def _typed_parents(job: Listing) -> list[str]:
    return [id.partition("=")[2] for id in job.dependencies if id.startswith("after")]


def parse_waiting(jobs: Mapping[str, Listing], spellings: Mapping[str, str]) -> list[Waiting]:
    """Return those that wait. `spellings` has our form of each id that a submitter typed."""
    waiting = []
    for id, job in jobs.items():
        parents = {spellings[typed] for typed in _typed_parents(job)}
        if "singleton" in job.dependencies:
            earlier = (other for other in jobs.values() if other.id < job.id)
            parents |= {f58(other.id) for other in earlier if other.name == job.name}
        if parents:
            waiting.append(Waiting(id, frozenset(parents)))
    return waiting


def _configuration() -> dict[str, Any] | None:
    """Return Flux's, or None if it does not answer: then the submission has the last word."""
    with suppress(Unanswered, ValueError):
        return msgspec.json.decode(_flux("config", "get").checked(), type=dict[str, Any])
    return None


def _table(table: dict[str, Any], path: str) -> dict[str, Any]:
    for key in path.split("."):
        table = table.get(key, {})
    return table


def _seconds(duration: object) -> int | None:
    """Read a time of the configuration, where a bare number is seconds. 0 or "inf" is no limit."""
    try:
        return parse_walltime(re.sub(r"^[0-9.]+$", r"\g<0>s", str(duration)))
    except InvalidRequest:
        return None


class Flux(BatchSystem):
    name = "flux"
    title = "Flux"
    prefix = "# flux:"
    launcher = staticmethod(launchers.flux)
    #: The broker went away while we spoke to it.
    lost_reply = r"timed out|Connection reset|Broken pipe|No route to host|disconnect"
    passing_refusal = r"max.active.jobs|job submission is (currently )?disabled"
    size_options = r"nodes|nslots|(cores|gpus)-per-slot|exclusive"
    log_signs = (
        (Cause.OUT_OF_MEMORY, r"flux-shell.*Memory cgroup out of memory"),
        (Cause.WALLTIME, r"job\.exception.* type=timeout"),
        (Cause.NODE_FAILURE, r"job\.exception.* type=node-failure"),
    )

    def settings(self, directive: str) -> Iterator[tuple[str, str]]:
        for name, value in directives.long_settings("flux_extra", directive, _SAME_OPTION):
            if name in ("setopt", "setattr"):  # these count once for each key
                key, _, value = value.partition("=")
                yield f"{name} {key}", value
            elif name != "dependency":  # these add up, so the user's do not replace `after`
                yield name, value

    def own_directives(self, job: Job) -> list[str]:
        if "{{" in str(job.folder):
            raise InvalidOption.of("workdir", "Flux would take {{ in a log's path for a template")
        if job.gpu_type:
            raise InvalidOption.of(
                "gpus",
                "Flux has no types of GPU. Give just their number, and choose the nodes with "
                "queue, or with --requires in flux_extra",
            )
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
            "setopt": "output.mode=append" if job.log else None,
        }
        after = [("dependency", f"{kind}:{_checked_id(id)}") for id, kind in job.parents.items()]
        return directives.long_options([*values.items(), *after], quote)

    def directives(self, job: Job) -> list[str]:
        """Return them such that a listing has the token in the job's folder or its name."""
        settings = self.given(job)
        if "cwd" in settings or "cwd" in self.options_in(*job.skip):
            raise InvalidRequest(
                "--cwd cannot be changed or skipped, as the job is recognised by it. "
                "To run elsewhere, put cd in job_extra"
            )
        if job.folder is None and job.token:
            name = quote(f"{settings.get('job-name', job.name)}.{job.token}")
            job = job._replace(extra=(*job.extra, f"--job-name={name}"))
        return super().directives(job)

    def _limits(self, job: Job, configuration: dict[str, Any] | None) -> dict[str, Any]:
        """Return the queue's own over the site's, such as `duration` and `nnodes`."""
        if configuration is None:
            return {}
        queues = configuration.get("queues", {})
        queue = self.given(job).get("queue") or job.queue
        if queue:
            check_name(self.title, queue, queues)
        queue = queue or _table(configuration, "policy.jobspec.defaults.system").get("queue")
        site = _table(configuration, "policy.limits")
        own = _table(queues.get(queue, {}), "policy.limits")
        return site | own | _table(site, "job-size.max") | _table(own, "job-size.max")

    def max_walltime(self, job: Job) -> int | None:
        return _seconds(self._limits(job, _configuration()).get("duration"))

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        configuration = _configuration()
        return [self._fit(job, self._limits(job, configuration)) for job in jobs]

    def takes_whole_node(self, job: Job) -> bool:
        scheduler = (_configuration() or {}).get("sched-fluxion-resource", {})
        return str(scheduler.get("match-policy")).endswith("nodex")

    def _fit(self, job: Job, limits: dict[str, Any]) -> Job:
        settings = self.given(job)
        if any(settings.get(key, str(job.nodes)) != str(job.nodes) for key in ("nodes", "nslots")):
            raise InvalidOption.of("flux_extra", "set the number of nodes with nworkers")
        cores = directives.integer(settings.get("cores-per-slot"))
        if cores:
            job = job._replace(cpus=cores, exclusive=job.whole_nodes)
        gpus = directives.integer(settings.get("gpus-per-slot"))
        if gpus is not None:
            job = job._replace(gpus=gpus)
        time_limit = re.sub(r"^[0-9.]+$", r"\g<0>m", settings.get("time-limit", ""))
        job = job._replace(walltime=_seconds(time_limit) or job.walltime)
        queue = settings.get("queue", job.queue)
        check_limits(
            job, queue, walltime=_seconds(limits.get("duration")), nodes=limits.get("nnodes")
        )
        check_limits(job, queue, total_cpus=limits.get("ncores"), total_gpus=limits.get("ngpus"))
        return job

    def submit(self, job: Job, script: Path) -> str:
        reply = _flux("batch", str(script), timeout=runner.SUBMIT_TIMEOUT)
        return self.submitted(reply, parse_submission(reply.out))

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        jobs = _jobs(*map(_checked_id, sorted(ids))) if ids else {}
        return {id: parse_state(job) for id, job in jobs.items()}

    def marks(self) -> dict[str, str]:
        # A job that Flux ended at once counts too, so that its cause is told.
        jobs = _own_jobs("--filter=active,inactive", "--since=-1d")
        return {id: parse_state(job).mark or "" for id, job in jobs.items()}

    def cancel(self, job_id: str) -> None:
        _flux("cancel", _checked_id(job_id)).checked("job is inactive|unknown job id")

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        jobs = _own_jobs("--filter=active")
        typed = sorted({id for job in jobs.values() for id in _typed_parents(job)})
        numbers = _flux("job", "id", *typed).checked().split() if typed else []
        if len(numbers) != len(typed) or not all(map(str.isdecimal, numbers)):
            raise Unanswered(f"flux's reply cannot be read: {' '.join(numbers)[:200]!r}")
        return parse_waiting(jobs, {id: f58(int(n)) for id, n in zip(typed, numbers, strict=True)})

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        """Return its share. Flux hands out no memory, so the workers' own limits are all."""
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
