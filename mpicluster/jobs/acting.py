"""Acts on what was seen. Only the head, a waiting driver, `load`, `stop` and `clean` do."""

import time
from collections.abc import Sequence
from contextlib import suppress

from ..base import files
from ..base.states import JobState, JobStatus, Verdict
from ..errors import Unanswered
from ..store import registry
from . import causes, poller
from .looking import JobView, is_ours, lost_purpose


def cancel(view: JobView, outcome: Verdict) -> None:
    """Only a job that a listing has shown to be ours. Raises Unanswered."""
    launch = view.launch
    if not launch.exit():
        launch.declare(outcome)
    if view.state is JobState.ENDED:
        return
    job_id = launch.job_id()
    if job_id is None:
        raise Unanswered("its submission has not been confirmed")
    source = poller.of(launch.system)
    source.refresh([job_id], longest=1)
    seen = source.answer(job_id)
    if seen and seen.state is JobState.UNKNOWN and seen.mark is None:
        raise Unanswered(seen.reason)
    if seen and seen.state is not JobState.ENDED and is_ours(launch, seen):
        if launch.exit():  # or our cancel would pass for the cause of its end
            is_requeued = seen.state is JobState.QUEUED
            launch.declare(causes.REQUEUED if is_requeued else causes.judge(launch, None))
        launch.system.cancel(job_id)
    source.hurry((launch.token, "cancel"))


def _settle_one(view: JobView, views: Sequence[JobView]) -> JobView:
    launch = view.launch
    if view.state is JobState.ENDED and view.verdict and not view.is_settled:
        launch.conclude(view.verdict)  # should the job turn up after all, it sees this and exits
        poller.of(launch.system).forget(launch.job_id() or "")
        return view._replace(verdict=launch.verdict() or view.verdict, is_settled=True)
    with suppress(OSError):  # this process then keeps the time by itself
        if view.is_missing and not view.was_missed:
            files.claim(launch.folder / "missed", str(time.time()))
        elif view.was_missed and view.seen and view.seen.mark is not None:
            (launch.folder / "missed").unlink()
    if why := lost_purpose(view, views):
        launch.declare(why._replace(summary=f"{why.summary}, so it was cancelled"))
        outcome = launch.outcome() or why
        try:
            cancel(view, outcome)
        except Unanswered as error:
            reason = f"cannot be cancelled yet: {error}"
            return view._replace(seen=JobStatus(view.state, reason=reason))
        return view._replace(state=JobState.ENDING, verdict=outcome)
    return view


def settle(views: Sequence[JobView]) -> list[JobView]:
    """For some of one cluster's jobs, in their order: stores the verdicts on those that have ended,
    cancels those that have lost their purpose, and takes an ended cluster off the live list."""
    if views and views[0].launch.holds_head and views[0].state is JobState.RUNNING:
        return list(views)  # the head knows best, and settles its groups itself
    views = [_settle_one(view, views) for view in views]
    if views and all(view.state is JobState.ENDED for view in views):
        record = views[0].launch.record
        if len(record.launches()) == len(views):
            registry.mark_ended(record.id)
    return list(views)
