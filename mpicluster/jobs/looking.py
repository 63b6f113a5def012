"""Finds out how jobs are. Nothing here writes a file or cancels a job: that is for `acting`."""

import os
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .. import batch
from ..base import files
from ..base.errors import Unanswered
from ..base.states import Cause, JobState, JobStatus, Verdict
from ..batch.runner import SUBMIT_TIMEOUT
from ..store.record import Launch
from . import causes, poller
from .submission import NOT_ACCEPTED

#: After its exit record, a job that the batch system still lists is judged by that record.
LINGERING = 10.0


class JobView(NamedTuple):
    launch: Launch
    state: JobState
    #: Why it ended, or is ending.
    verdict: Verdict | None = None
    seen: JobStatus | None = None
    #: Its verdict is stored, and so final.
    is_settled: bool = False

    @property
    def is_missing(self) -> bool:
        """The batch system no longer lists it, but it has not been judged."""
        return self.state is JobState.ENDING and self.seen is None


_searched_at: dict[str, float] = {}
#: What this process has made of jobs that nobody has settled, as judging may ask accounting.
_judged: dict[str, Verdict] = {}


def _without_id(launch: Launch, ask: bool, urgent: bool) -> JobView | None:
    """Its submitter is still at work, or died. None if the job has now been found."""
    unknown = JobView(
        launch, JobState.UNKNOWN, seen=JobStatus(JobState.UNKNOWN, reason="submitting")
    )
    searched_at = _searched_at.get(launch.token)
    if not ask or (searched_at and time.monotonic() - searched_at < (1 if urgent else 20)):
        return unknown
    _searched_at[launch.token] = time.monotonic()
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
    if launch.record.is_legacy:
        places = (str(launch.record.stored.workdir), str(launch.record.workdir))
        return os.path.realpath(seen.directory or "") in map(os.path.realpath, places)
    return seen.mark is None or launch.token in seen.mark


def _is_surely_gone(launch: Launch) -> bool:
    """A job that has just vanished may be missing from one listing, or not yet in accounting."""
    if not launch.system.settle_time or launch.outcome():
        return True
    exit = launch.exit()
    if exit and exit.status < 128 and not exit.signal:
        return True
    missing_for = poller.of(launch.system).hurry((launch.token, "missing"))
    if missed_at := files.read_text(launch.folder / "missed"):
        missing_for = time.time() - float(missed_at)
    return missing_for > launch.system.settle_time or bool(causes.history(launch))


def _view(launch: Launch, job_id: str, ask: bool, judge: bool) -> JobView:
    source = poller.of(launch.system)
    seen = source.answer(job_id)
    if seen and not is_ours(launch, seen):
        seen = None
    if seen is None or seen.state is JobState.ENDED:
        if launch.token not in _judged:
            if not ask or (seen is None and not _is_surely_gone(launch)):
                return JobView(launch, JobState.ENDING, seen=seen)
            if not judge:
                return JobView(launch, JobState.ENDED, seen=seen)
            _judged[launch.token] = causes.judge(launch, seen)
        return JobView(launch, JobState.ENDED, _judged[launch.token], seen)
    _judged.pop(launch.token, None)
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
    longest: float = poller.WAITING_INTERVAL,
) -> list[JobView]:
    """At most one query for each batch system, and with `ask` false no command at all.
    With `judge` false, the causes of ends are not worked out.

    A `trusted` token's job is watched by other means, so it needs few queries. `doubted` holds
    tokens, each with a hint that its job has changed.
    """
    views: dict[str, JobView] = {}
    open_jobs: dict[batch.BatchSystem, list[tuple[Launch, str]]] = {}
    hints = dict(doubted)
    for launch in launches:
        present = files.names(launch.folder)
        if "verdict.json" in present and (verdict := launch.verdict()):
            views[launch.token] = JobView(launch, JobState.ENDED, verdict, is_settled=True)
            poller.of(launch.system).forget(launch.job_id() or "")
        elif not launch.job_id() and (view := _without_id(launch, ask, launch.token in hints)):
            views[launch.token] = view
        else:
            open_jobs.setdefault(launch.system, []).append((launch, launch.job_id() or ""))
            if "exit" in present:
                hints[launch.token] = "exit"

    for system, pairs in open_jobs.items():
        tokens = {launch.token for launch, _ in pairs}
        for token in tokens & hints.keys():
            poller.of(system).hurry((token, hints[token]))
        if ask:
            healthy = tokens.issubset(trusted) and tokens.isdisjoint(hints)
            poller.of(system).refresh([id for _, id in pairs], healthy=healthy, longest=longest)
        views.update((launch.token, _view(launch, job_id, ask, judge)) for launch, job_id in pairs)
    return [views[launch.token] for launch in launches]


def lost_purpose(view: JobView, views: Sequence[JobView]) -> Verdict | None:
    """Why a job would only wait, or burn its nodes: it can never start, or its head is gone."""
    launch, seen = view.launch, view.seen
    if view.state is not JobState.QUEUED or launch.record.is_legacy:
        return None
    if seen and seen.never_starts:
        summary = f"can never start ({seen.reason.splitlines()[0]})"
        evidence = (f"{launch.system.name}: {seen.reason}",)
        return Verdict(Cause.REFUSED, summary, evidence, "Change the request.")
    if views[0].launch.holds_head and views[0].state is JobState.ENDED:
        return Verdict(Cause.HEAD_LOST, "was still queued when its head ended")
    return None
