"""Works out why a job ended, from its own record, its log and the batch system."""

import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..base import files
from ..base.states import Cause, JobState, JobStatus, Verdict
from ..base.units import format_clock, format_hms, format_memory
from ..errors import Unanswered
from ..store.formats import TaskReport
from ..store.record import Exit, Launch

EVIDENCE_LINES = 12
#: A job that dies this close to its walltime has met it.
WALLTIME_SLACK = 3
#: A job writes this to its log when the signs of an end that stand above it did not end it.
OUTLIVED = "the job has outlived the errors above"
REQUEUED = Verdict(
    Cause.PREEMPTED,
    "was requeued, and cannot take up its work again",
    remedy="Submit it again.",
)
NOT_NEEDED = Verdict(Cause.STOPPED, "was a continuation that was not needed")
#: After these, `--resubmit` starts the script again.
CONTINUED = (Cause.WALLTIME, Cause.PREEMPTED, Cause.NODE_FAILURE)
_RAN_BEFORE = "mpicluster: this job has run before"  # from our template
_VAGUE = (None, Cause.FINISHED, Cause.CRASH)
#: What the processes of a job make of it when some of them are signalled.
_OF_A_SIGNAL = (Cause.CRASH, Cause.COULD_NOT_START, Cause.HEAD_LOST)
_NOISE = r"^\s*$| - (INFO|DEBUG) - |^\s*[\^~]+\s*$|^mpicluster: "
_NO_HOME = r"^mpicluster: the home folder (.*) is not on "  # from our template
_HOME_REMEDY = (
    "Set MPICLUSTER_HOME (or workdir) to a folder on a shared file system, such as your work or "
    "scratch space, and keep your Python environment there too."
)


def evidence_lines(log: Sequence[str]) -> tuple[str, ...]:
    lines = [line[:400] for line in log if not re.search(_NOISE, line)]
    return tuple(lines[-EVIDENCE_LINES:])


def more_memory(memory: int | None) -> str:
    if memory is None:
        return "Ask for more with memory=, or use smaller chunks or fewer threads."
    now, twice = format_memory(memory), format_memory(2 * memory)
    return f'Ask for more, or let it retry: memory=["{now}", "{twice}"].'


def history(launch: Launch) -> JobStatus | None:
    job_id = launch.job_id()
    with suppress(Unanswered):  # accounting is optional: our own record has to do
        return launch.system.history(job_id, launch.token) if job_id else None
    return None


def signs(launch: Launch, log: Sequence[str]) -> tuple[Cause | None, list[str]]:
    outlived = [number for number, line in enumerate(log) if line.endswith(OUTLIVED)]
    return launch.system.sign_in_log(log[max(outlived, default=0) :]) or (None, [])


def judge(launch: Launch, seen: JobStatus | None, *, ask: bool = True) -> Verdict:
    """`seen` is None for a job that the batch system has forgotten. `ask` allows accounting."""
    outcome = launch.outcome()
    if launch.was_preempted() and (outcome is None or outcome.cause in _OF_A_SIGNAL):
        summary, remedy = _words(launch, Cause.PREEMPTED, launch.exit(), (), None)
        return Verdict(Cause.PREEMPTED, summary, (), remedy)
    if outcome and outcome.cause not in (Cause.COULD_NOT_START, Cause.CRASH):
        return outcome
    log, exit = files.tail(launch.log), launch.exit()
    if _RAN_BEFORE in log:
        return REQUEUED
    logged, lines = signs(launch, log)
    if ask and (seen is None or (logged is None and seen.cause in _VAGUE)):
        seen = history(launch) or seen
    reported, reason = (seen.cause, seen.reason) if seen else (None, "")

    cause = logged if reported in _VAGUE else reported
    if outcome and cause is not Cause.OUT_OF_MEMORY:
        return outcome
    if cause in (None, Cause.COULD_NOT_START) and launch.started() is None:
        return _never_ran(launch, seen)
    cause = cause or _from_own_record(launch, exit, seen)

    evidence = tuple(lines[:3]) if cause is logged else ()
    if cause in (Cause.CRASH, Cause.COULD_NOT_START):
        evidence = evidence_lines(log)
    if cause is Cause.WALLTIME and launch.holds_head:
        evidence += cut_short(launch)
    if reason and not evidence and cause.is_failure:
        evidence = (f"{launch.system.name}: {reason}",)
    summary, remedy = _words(launch, cause, exit, evidence, seen and seen.time_limit)
    if cause is Cause.COULD_NOT_START and (lacking := re.search(_NO_HOME, "\n".join(log), re.M)):
        remedy = f"The nodes lack your home folder, {lacking[1]}. {_HOME_REMEDY} {remedy}"
    return Verdict(cause, summary, evidence, remedy)


def cut_short(head: Launch) -> tuple[str, ...]:
    tasks = head.record.head().tasks or TaskReport()
    return tuple(
        f"Task {tasks.calls.get(key, key)} had been running for {format_clock(seconds)}"
        for key, seconds in tasks.cut_short
    )


def _from_own_record(launch: Launch, exit: Exit | None, seen: JobStatus | None) -> Cause:
    seen = seen or JobStatus(JobState.ENDED)
    if exit is None:  # killed so hard that no trap ran
        return seen.cause or Cause.NODE_FAILURE
    left = seen.time_left(launch.job.walltime, exit.seconds)
    # One that ran on for long had been given more time.
    if exit.status and left <= WALLTIME_SLACK and (exit.signal or left > -60):
        return Cause.WALLTIME
    if exit.signal:
        return Cause.CANCELLED
    if not launch.is_up():
        return Cause.COULD_NOT_START
    return Cause.CRASH if exit.status else Cause.FINISHED


def _is_full(folder: Path) -> bool:
    with suppress(OSError):
        room = os.statvfs(folder)
        return bool((room.f_blocks and not room.f_bavail) or (room.f_files and not room.f_favail))
    return False


def _never_ran(launch: Launch, seen: JobStatus | None) -> Verdict:
    evidence = evidence_lines(files.tail(launch.log))
    if seen and seen.reason:
        evidence += (f"{launch.system.name}: {seen.reason}",)
    if "started" in files.names(launch.folder) or _is_full(launch.folder):
        summary = (
            f"could not write to its workdir: the disk or quota of {launch.record.workdir} is full"
        )
        remedy = "Free some space there, or choose another workdir."
        return Verdict(Cause.COULD_NOT_START, summary, evidence, remedy)
    hidden = f"the workdir {launch.record.workdir} is not visible from the nodes"
    remedy = "Choose a workdir on a shared file system; /tmp is usually private to each node."
    if launch.record.workdir.is_relative_to(home := os.path.expanduser("~")):
        remedy = f"The nodes may lack your home folder, {home}. {_HOME_REMEDY}"
    if seen is None:
        summary = f"left the queue without a trace: it was cancelled, or {hidden}"
        return Verdict(Cause.COULD_NOT_START, summary, evidence, remedy)
    summary = f"could not start, and wrote nothing: most likely {hidden}"
    return Verdict(Cause.COULD_NOT_START, summary, evidence, remedy)


def _how(exit: Exit | None) -> str:
    if exit is None:
        return "killed, and left no exit record"
    with suppress(ValueError):
        return f"exit status {exit.status}, {signal.Signals(exit.status - 128).name}"
    return f"exit status {exit.status}"


def _words(
    launch: Launch,
    cause: Cause,
    exit: Exit | None,
    evidence: Sequence[str],
    time_limit: float | None,
) -> tuple[str, str]:
    job = launch.job
    after = f" after {format_clock(exit.seconds)}" if exit else ""
    if cause is Cause.OUT_OF_MEMORY:
        node = re.search(r"stepd-([\w.-]+):", "\n".join(evidence))
        where = f" on {node[1]}" if node else ""
        limit = f" ({format_memory(job.memory)} per node)" if job.memory else ""
        remedy = more_memory(job.memory) if launch.pool else 'Raise head_options={"memory": ...}.'
        return f"ran out of memory{where}{after}{limit}", remedy
    if cause is Cause.WALLTIME:
        limit = f" of {format_hms(int(time_limit or job.walltime))}"
        where = "walltime=, or a list of them to retry" if launch.pool else "head_options"
        where = where if launch.system.submits else "the allocation, or with walltime="
        remedy = f"Ask for longer with {where}."
        if launch.holds_head and launch.record.stored.resubmit:
            remedy += " A task that outlasts it starts afresh in each continuation."
        elif launch.holds_head and launch.record.stored.script:
            remedy += (
                " To start the script again in a new job, use --resubmit, and "
                "mpicluster.checkpoint to keep its results."
            )
        if launch.holds_head and launch.pool:
            remedy += (
                ' A head in a job of its own outlives its workers: head_options={"walltime": ...}.'
            )
        return f"reached its walltime{limit}", remedy
    if cause is Cause.CANCELLED and job.after and not job.after_any and launch.started() is None:
        parents = ", ".join(map(launch.system.plain_id, job.parents))
        return f"was cancelled while it waited for {parents}: a dependency did not end well", ""
    if cause is Cause.NODE_FAILURE and not evidence:
        return "vanished with no exit record, as in a node failure", "Submit it again."
    return {
        Cause.STOPPED: (f"ended with the job that it ran in{after}", ""),
        Cause.NODE_FAILURE: (f"was ended by a node failure{after}", "Submit it again."),
        Cause.REFUSED: ("can never start, so the batch system ended it", "Change the request."),
        Cause.PREEMPTED: (f"was preempted{after}", "Submit it again, or use another queue."),
        Cause.CANCELLED: (f"was cancelled{after}, by a user or an administrator", ""),
        Cause.COULD_NOT_START: (
            f"could not start ({_how(exit)})",
            "Check job_extra and python, or run `mpicluster doctor`.",
        ),
        Cause.CRASH: (f"crashed{after} ({_how(exit)})", ""),
    }.get(cause, (f"finished{after}", ""))


def explain(launch: Launch, verdict: Verdict) -> str:
    """What happened, the evidence, and what to do."""
    lines = [f"{launch} {verdict.summary}.", *(f"  {line}" for line in verdict.evidence)]
    log = f"Log: {launch.log}" if launch.log.exists() else ""
    return "\n".join([*lines, f"{verdict.remedy} {log}".strip()]).strip()
