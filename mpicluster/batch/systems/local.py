"""This machine as a batch system. Each job has a detached process (_local_job.py), and a file in
MPICLUSTER_HOME/local that only that process changes."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ...base import files
from ...base.processes import identity
from ...base.states import Cause, JobState, JobStatus
from ...base.units import format_clock
from ...errors import (
    ClusterError,
    InvalidRequest,
    RefusedOption,
    SubmissionRefused,
    Unanswered,
)
from .. import launchers, runner
from ..dependents import Waiting
from ..job import Job
from ..system import BatchSystem

#: Tell the job's process what its id starts with, and with which file it is to end.
ID_PREFIX, LASTS_AS_LONG_AS = "MPICLUSTER_LOCAL_PREFIX", "MPICLUSTER_LOCAL_FILE"
ENCLOSING_ENDED = "the enclosing job has ended"
#: That process touches its file so often, for other hosts, which doubt it after the first silence
#: and take it for lost after the second. NFS can hide a touch for a minute.
TOUCH_SECONDS, DOUBTED_AFTER, LOST_AFTER = 10.0, 90.0, 900.0


class Entry(msgspec.Struct, omit_defaults=True):
    token: str
    host: str
    pid: int
    identity: str | None
    after: tuple[str, ...]
    state: JobState
    reason: str
    cause: Cause | None = None
    #: When it began to run, and for how long it may.
    started: float | None = None
    walltime: float | None = None

    def __str__(self) -> str:
        return json.dumps(msgspec.to_builtins(self)) + "\n"


def entry_path(job_id: str) -> Path:
    return files.home() / "local" / f"{job_id}.json"


def cancel_path(job_id: str) -> Path:
    return entry_path(job_id).with_name(f".{job_id}.cancel")


def read_entry(job_id: str) -> Entry | None:
    text = files.read_text(entry_path(job_id))
    try:
        return msgspec.convert(json.loads(text), Entry) if text else None
    except ValueError as error:
        raise ClusterError(f"{entry_path(job_id)} is damaged: {error}") from None


def _from_another_host(job_id: str, entry: Entry) -> JobStatus:
    unknown = JobStatus(JobState.UNKNOWN, reason=f"it runs on {entry.host}", mark=entry.token)
    with suppress(OSError):
        silence = time.time() - entry_path(job_id).stat().st_mtime
        if silence < DOUBTED_AFTER:
            return unknown._replace(state=entry.state, reason=entry.reason)
        unknown = unknown._replace(
            reason=f"{entry.host} has been silent for {format_clock(silence)}"
        )
        if silence > LOST_AFTER:
            return unknown._replace(state=JobState.ENDED, cause=Cause.NODE_FAILURE)
    return unknown


def look(job_id: str) -> JobStatus | None:
    entry = read_entry(job_id)
    if entry is None:
        return None
    if entry.state is not JobState.ENDED:
        if entry.host != os.uname().nodename:
            return _from_another_host(job_id, entry)
        if identity(entry.pid) != entry.identity:
            entry = read_entry(job_id) or entry  # it may have just ended well
            if entry.state is not JobState.ENDED:
                entry.state = JobState.ENDED
                entry.cause = Cause.CRASH
                entry.reason = "its process was killed"
    return JobStatus(entry.state, entry.cause, entry.reason, mark=entry.token)


def _entries() -> dict[str, Entry]:
    entries = {}
    for name in files.names(files.home() / "local"):
        if name.startswith("."):
            continue
        job_id = name.removesuffix(".json")
        entry = read_entry(job_id)
        if entry:
            entries[job_id] = entry
    return entries


class Local(BatchSystem):
    name = "local"
    prefix = "#"
    launcher = staticmethod(launchers.local)
    remote = False

    def own_directives(self, job: Job) -> list[str]:
        given = {"account": job.account, "queue": job.queue, "local_extra": job.extra}
        for keyword, value in given.items():
            if value:
                raise InvalidRequest(
                    f"{keyword} means nothing on local, which has no batch system; name the system"
                )
        return []

    def settings(self, directive: str) -> Iterable[tuple[str, str]]:
        return ()

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        for job in jobs:
            self.own_directives(job)
            for parent in job.parents:
                if not parent.isdigit() or look(parent) is None:
                    raise RefusedOption.of("after", f"there is no local job {parent!r}")
        return list(jobs)

    def job_environment(self, job: Job) -> dict[str, str]:
        return runner.environment() | {"MPICLUSTER_HOME": str(files.home())}

    def enforced_walltime(self, job: Job) -> int:
        return job.walltime

    def submit(self, job: Job, script: Path) -> str:
        assert job.folder and job.log
        files.make_folders(entry_path("").parent, 0o700)
        command = [sys.executable, "-m", f"{__package__}._local_job", str(script), job.token]
        with open(job.log, "ab") as log:
            started = subprocess.run(
                [*command, str(self.enforced_walltime(job)), json.dumps(job.parents)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self.job_environment(job),
                start_new_session=True,
                text=True,
            )
        if not started.stdout.strip():
            raise SubmissionRefused(
                "\n".join(["The job did not start:", *files.tail(job.log)[-5:]])
            )
        return started.stdout.strip()

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        statuses = {id: look(id) for id in ids}
        return {id: seen for id, seen in statuses.items() if seen}

    def marks(self) -> dict[str, str]:
        return {id: entry.token for id, entry in _entries().items() if self.is_own_id(id)}

    def is_own_id(self, job_id: str) -> bool:
        """The folder also holds the entries of clusters in allocations."""
        return job_id.isdigit()

    def cancel(self, job_id: str) -> None:
        entry = read_entry(job_id)
        if entry is None or entry.state == JobState.ENDED:
            return
        if entry.host != os.uname().nodename:
            try:
                files.claim(cancel_path(job_id), "")
            except OSError as error:
                raise Unanswered(f"{entry.host} cannot be told: {error}") from None
        elif identity(entry.pid) == entry.identity:
            with suppress(ProcessLookupError):
                os.kill(entry.pid, signal.SIGTERM)

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        queued = {id: entry for id, entry in _entries().items() if entry.state == "queued"}
        return [Waiting(id, frozenset(entry.after)) for id, entry in queued.items()]

    def forget(self, job_id: str, token: str) -> None:
        seen = look(job_id)
        if seen and seen.mark == token:
            entry_path(job_id).unlink(missing_ok=True)
            cancel_path(job_id).unlink(missing_ok=True)

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        from dask.system import CPU_COUNT
        from distributed.system import MEMORY_LIMIT

        cpus = job.cpus or max(1, CPU_COUNT // job.nodes)
        memory = job.memory or MEMORY_LIMIT // job.nodes
        return cpus, memory


SYSTEM = Local()
