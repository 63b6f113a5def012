"""Does for one local job what a batch system would: waits for its parents, keeps its walltime,
and ends every process that it started."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from ...base import files
from ...base.processes import adopt_orphans, identity, prctl
from ...base.states import Cause, JobState
from . import local

KILL_WAIT = 3.0
_LOOK_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
_SIGNALS = {signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM}


def _next_signal(seconds: float) -> int:
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    return signal.sigwait(_SIGNALS)


class _Orders:
    """Learns that the job is to end: by a signal, or from another host by a file."""

    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._touched_at = time.monotonic()
        self._enclosing_file = os.environ.pop(local.LASTS_AS_LONG_AS, "")

    def has_enclosing_ended(self) -> bool:
        return bool(self._enclosing_file) and not os.path.exists(self._enclosing_file)

    def wait(self, seconds: float) -> str | None:
        """Wait up to so long. Return None, or if the job is cancelled, any words on why."""
        if _next_signal(min(seconds, _LOOK_SECONDS)) == signal.SIGTERM:
            return ""
        if time.monotonic() - self._touched_at > local.TOUCH_SECONDS:
            self._touched_at = time.monotonic()
            with suppress(OSError):  # the file system may come back
                path = local.entry_path(self._job_id)
                os.utime(path)
                files.names(path.parent)
        if self.has_enclosing_ended():
            return local.ENCLOSING_ENDED
        return "" if os.path.exists(local.cancel_path(self._job_id)) else None


def _wait_for(parents: Mapping[str, str], orders: _Orders) -> tuple[Cause, str] | None:
    """Wait until the job may start. Return how it ends instead, if it does."""
    for parent, kind in parents.items():
        seen = local.look(parent)
        while seen and seen.state is not JobState.ENDED:
            why = orders.wait(0.2)
            if why is not None:
                return Cause.CANCELLED, why
            seen = local.look(parent)
        if kind == "afterok" and (seen is None or seen.cause is not Cause.FINISHED):
            return Cause.CANCELLED, f"job {parent}, which it waited for, did not end well"
    return None


def _reap(script: int) -> int | None:
    """Collect ended children, orphans too. Return the script's status once it has ended."""
    status = None
    with suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            if pid == script:
                status = os.waitstatus_to_exitcode(wait_status)
    return status


def _kill_descendants(script: int) -> None:
    import psutil

    with suppress(ProcessLookupError, PermissionError):
        os.killpg(script, signal.SIGKILL)
    deadline = time.monotonic() + KILL_WAIT
    while time.monotonic() < deadline:
        left = psutil.Process().children(recursive=True)
        if not left:
            return
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        _next_signal(0.05)
        _reap(script)


def _prepare_script() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _run(script: str, job_id: str, *, walltime: float, orders: _Orders) -> tuple[Cause, str]:
    adopt_orphans()
    process = subprocess.Popen(
        ["bash", script],
        env=os.environ | {"MPICLUSTER_LOCAL_JOB": job_id},
        start_new_session=True,
        preexec_fn=_prepare_script,
    )
    deadline = time.monotonic() + walltime
    ending: tuple[Cause, str] | None = None
    while (status := _reap(process.pid)) is None:
        why = orders.wait(deadline - time.monotonic())
        is_late = time.monotonic() >= deadline
        if ending is None and (why is not None or is_late):
            ending = (Cause.WALLTIME, "") if why is None else (Cause.CANCELLED, why)
            os.kill(process.pid, signal.SIGTERM)
            deadline = time.monotonic() + KILL_WAIT
        elif is_late:
            break
    _kill_descendants(process.pid)
    if ending:
        return ending
    return (Cause.FINISHED if status == 0 else Cause.CRASH), ""


def main(script: str, token: str, walltime: str, dependencies: str) -> None:
    if os.fork():
        os._exit(0)  # so that the submitter has no child to collect
    signal.signal(signal.SIGCHLD, lambda *_: None)  # by default it is discarded, even if blocked
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    parents = json.loads(dependencies)
    entry = local.Entry(
        token=token,
        host=os.uname().nodename,
        pid=os.getpid(),
        identity=identity(os.getpid()),
        after=tuple(parents),
        state=JobState.QUEUED if parents else JobState.RUNNING,
        reason="Dependency" if parents else "",
        started=time.time(),
        walltime=float(walltime),
    )
    prefix = os.environ.pop(local.ID_PREFIX, "")
    while True:
        job_id = prefix + str(100_000 + int.from_bytes(os.urandom(4), "big") % 900_000)
        path = local.entry_path(job_id)
        if files.claim(path, str(entry)):
            break
    os.write(1, job_id.encode())
    os.dup2(2, 1)

    orders = _Orders(job_id)
    ending = _wait_for(parents, orders)
    if ending is None:
        if parents:
            entry.state = JobState.RUNNING
            entry.reason = ""
            files.replace(path, str(entry))
        ending = _run(script, job_id, walltime=float(walltime), orders=orders)
    entry.state = JobState.ENDED
    entry.cause, entry.reason = ending
    if entry.cause is Cause.CRASH and orders.has_enclosing_ended():  # which has killed its ranks
        entry.reason = local.ENCLOSING_ENDED
    files.replace(path, str(entry))


if __name__ == "__main__":
    main(*sys.argv[1:])
