"""Finds out how jobs are. Nothing here writes a file or cancels a job: that is for `acting`."""

import os
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .. import batch
from ..base import files
from ..base.states import Cause, JobState, JobStatus, Verdict
from ..batch.runner import SUBMIT_TIMEOUT
from ..errors import Unanswered
from ..store.record import Launch
from . import causes, poller
from .submission import NOT_ACCEPTED

#: After its exit record, a job that the batch system still lists is judged by that record.
LINGERING, EPILOG_PATIENCE = 10.0, 2.0
#: For so long a job must be missing, unless its exit record or its silent head says the same.
LASTING_ABSENCE = 10.0
#: Some sites answer from a cache, which still shows a job as queued that has started.
LISTING_LAG = 30.0


class JobView(NamedTuple):
    launch: Launch
    state: JobState
    #: Why it ended, or is ending.
    verdict: Verdict | None = None
    seen: JobStatus | None = None
    #: Its verdict is stored, and so final.
    is_settled: bool = False
    #: A listing has lacked it before.
    was_missed: bool = False

    @property
    def is_missing(self) -> bool:
        """The batch system no longer lists it, but it has not been judged."""
        return self.state is JobState.ENDING and self.seen is None


_asked_at: dict[tuple[str, str], float] = {}
#: What this process has made of jobs that nobody has settled, as judging may ask accounting.
_judged: WeakKeyDictionary[Launch, Verdict] = WeakKeyDictionary()


def _is_due(question: tuple[str, str], interval: float) -> bool:
    """For the commands that are run for a single job."""
    if question in _asked_at and time.monotonic() - _asked_at[question] < interval:
        return False
    _asked_at[question] = time.monotonic()
    return True


def _without_id(launch: Launch, ask: bool, urgent: bool) -> JobView | None:
    """Its submitter is still at work, or died. None if the job has now been found."""
    unknown = JobView(
        launch, JobState.UNKNOWN, seen=JobStatus(JobState.UNKNOWN, reason="submitting")
    )
    if not (ask and _is_due((launch.token, "search"), 1 if urgent else 20)):
        return unknown
    try:
        job_id = launch.system.find(launch.token)
    except Unanswered as error:
        return unknown._replace(seen=JobStatus(JobState.UNKNOWN, reason=str(error)))
    if job_id:
        launch.plan.job_id = job_id
        return None
    outcome = launch.outcome()
    if outcome or time.time() - launch.plan.created > 2 * SUBMIT_TIMEOUT:
        return JobView(launch, JobState.ENDED, outcome or NOT_ACCEPTED)
    return unknown


def is_ours(launch: Launch, seen: JobStatus) -> bool:
    """Ids are reused, so a listed job must also carry our token."""
    return seen.mark is None or launch.token in seen.mark


def _submitted_elsewhere(launch: Launch) -> str | None:
    """Hosts that share a home folder need not share a batch system."""
    hosts = (
        [launch.plan.host, min(launch.record.launches(), key=lambda own: own.number).plan.host]
        if launch.plan.host
        else []
    )
    return None if not hosts or os.uname().nodename in hosts else hosts[-1]


def _absent(launch: Launch, is_trusted: bool, id_is_reused: bool) -> JobView | None:
    """A job that the listing lacks. None if there is evidence that it has ended."""
    system, started, exit = launch.system, launch.started(), launch.exit()
    if exit and (not system.settle_time or (exit.status < 128 and not exit.signal)):
        return None
    if is_trusted and not exit:
        state = JobState.RUNNING if started else JobState.QUEUED
        return JobView(launch, state, seen=JobStatus(state))
    if launch.outcome():
        return None
    source = poller.of(system)
    missing_for = source.hurry((launch.token, "missing"))
    if missed_at := files.read_text(launch.folder / "missed"):
        missing_for = time.time() - float(missed_at)
    is_borne_out = exit or (started and launch.holds_head) or not system.remote
    settle_time = max(system.settle_time, 0 if is_borne_out else LASTING_ABSENCE)
    is_overdue = started and time.time() > started.time + 2 * launch.job.walltime
    host = None if exit or is_overdue else _submitted_elsewhere(launch)
    if (not host and (id_is_reused or missing_for >= settle_time)) or (
        _is_due((launch.token, "accounting"), 2 if missing_for < 30 else 60)
        and causes.history(launch)
    ):
        return None
    if host:
        reason = f"it was submitted on {host}, and {system.name} here does not know it"
        return JobView(launch, JobState.UNKNOWN, seen=JobStatus(JobState.UNKNOWN, reason=reason))
    return JobView(launch, JobState.ENDING)


def _is_requeued(launch: Launch, seen: JobStatus) -> bool:
    if seen.state is not JobState.QUEUED or seen.mark is None or not launch.started():
        return False
    source, exit = poller.of(launch.system), launch.exit()
    if exit and exit.signal:
        return source.asked_after((launch.token, "exit"))
    return source.asked_after((launch.token, "started"), LISTING_LAG)


def _view(launch: Launch, job_id: str, ask: bool, judge: bool, is_trusted: bool) -> JobView:
    source = poller.of(launch.system)
    seen = source.answer(job_id)
    if id_is_reused := bool(seen and not is_ours(launch, seen)):
        seen = None
    if seen and seen.state is JobState.ENDING and launch.exit():
        # What remains is the site's epilog. Without one, the job is gone in a moment.
        patience = EPILOG_PATIENCE if launch.outcome() else LINGERING
        if source.hurry((launch.token, "exit")) > patience:
            seen = seen._replace(state=JobState.ENDED, reason="")
    if seen is None or seen.state is JobState.ENDED:
        if (judged := _judged.get(launch)) is None or (is_trusted and seen is None):
            if not ask and not (is_trusted and seen is None and not launch.exit()):
                return JobView(launch, JobState.ENDING, seen=seen)
            if seen is None and (doubt := _absent(launch, is_trusted, id_is_reused)):
                return doubt
        if judged is None:
            if not judge and seen:
                return JobView(launch, JobState.ENDED, seen=seen)
            judged = _judged[launch] = causes.judge(launch, seen)
        return JobView(launch, JobState.ENDED, judged, seen)
    _judged.pop(launch, None)
    if seen.state is not JobState.UNKNOWN:
        source.disregard((launch.token, "missing"))
    if (launch.exit() or not is_trusted) and _is_requeued(launch, seen):
        return JobView(launch, JobState.ENDING, causes.REQUEUED, seen)
    if launch.exit():
        lingers = source.hurry((launch.token, "exit")) > LINGERING
        is_late = ask and (lingers or seen.state is JobState.UNKNOWN)
        judged = causes.judge(launch, None) if is_late else None
        return JobView(launch, JobState.ENDING, judged, seen)
    if seen.state in (JobState.QUEUED, JobState.UNKNOWN) and launch.started():
        unasked = seen.state is JobState.QUEUED or not ask
        return JobView(
            launch, JobState.RUNNING, seen=JobStatus(JobState.RUNNING) if unasked else seen
        )
    return JobView(launch, seen.state, seen=seen)


def observe(
    launches: Sequence[Launch],
    *,
    ask: bool = True,
    judge: bool = True,
    trusted: Collection[str] = (),
    doubted: Collection[tuple[str, Any]] = (),
    longest: float | None = None,
) -> list[JobView]:
    """At most one query for each batch system, and with `ask` false no command at all.
    With `judge` false, the causes of ends are not worked out.

    A `trusted` token's job gives signs of life, or has a head that does. It needs few queries,
    and is not judged by a listing that lacks it. `doubted` holds
    tokens, each with a hint that its job has changed.
    """
    views: dict[str, JobView] = {}
    open_jobs: dict[batch.BatchSystem, list[tuple[Launch, str]]] = {}
    hints, missed = dict(doubted), set()
    for launch in launches:
        present = ["verdict.json"] if launch.is_settled else files.names(launch.folder)
        may_search = ask and (launch.token not in trusted or launch.token in hints)
        if "verdict.json" in present and (verdict := launch.verdict()):
            views[launch.token] = JobView(launch, JobState.ENDED, verdict, is_settled=True)
            poller.of(launch.system).forget(launch.job_id() or "")
        elif not launch.job_id() and (
            view := _without_id(launch, may_search, launch.token in hints)
        ):
            views[launch.token] = view
        else:
            open_jobs.setdefault(launch.system, []).append((launch, launch.job_id() or ""))
            if "exit" in present:
                hints[launch.token] = "exit"
            if "missed" in present:
                missed.add(launch.token)

    for system, pairs in open_jobs.items():
        tokens = {launch.token for launch, _ in pairs}
        for token in tokens & hints.keys():
            poller.of(system).hurry((token, hints[token]))
        if ask:
            healthy = tokens.issubset(trusted) and tokens.isdisjoint(hints)
            poller.of(system).refresh([id for _, id in pairs], healthy=healthy, longest=longest)
        for launch, job_id in pairs:
            head = views.get(launch.head_folder.name)  # while it runs, it judges
            is_trusted = launch.token in trusted or bool(head and head.state is JobState.RUNNING)
            view = _view(launch, job_id, ask, judge, is_trusted)
            views[launch.token] = view._replace(was_missed=launch.token in missed)
    return [views[launch.token] for launch in launches]


def lost_purpose(view: JobView, views: Sequence[JobView]) -> Verdict | None:
    """Why a job would only wait, or burn its nodes: it can never start, was stopped or requeued, or
    its head is gone."""
    launch, seen = view.launch, view.seen
    if view.verdict is causes.REQUEUED and view.state is not JobState.ENDED:
        return view.verdict
    if view.state is not JobState.QUEUED:
        return None
    if launch.holds_head and (outcome := launch.outcome()):
        return outcome
    if seen and seen.never_starts:
        summary = f"can never start ({seen.reason.splitlines()[0]})"
        evidence = (f"{launch.system.name}: {seen.reason}",)
        return Verdict(Cause.REFUSED, summary, evidence, "Change the request.")
    if views[0].launch.holds_head and views[0].state is JobState.ENDED:
        if launch.holds_head:
            return causes.NOT_NEEDED
        return Verdict(Cause.HEAD_LOST, "was still queued when its head ended")
    return None
