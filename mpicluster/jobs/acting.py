"""Acts on what was seen: cancels jobs."""

from ..base.errors import Unanswered
from ..base.states import Cause, JobState, JobStatus, Verdict
from . import poller
from .looking import JobView, is_ours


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
        launch.system.cancel(job_id)
    source.hurry((launch.token, "cancel"))


def cancel_if_pointless(view: JobView, head_has_ended: bool) -> JobView:
    """A job that can never start, or whose head is gone, would only wait, or burn its nodes."""
    if view.state is JobState.ENDED or view.launch.exit():
        return view
    if view.seen and view.seen.hopeless:
        evidence = (f"{view.launch.system.name}: {view.seen.reason}",)
        summary = f"can never start ({view.seen.reason.splitlines()[0]}), so it was cancelled"
        outcome = Verdict(Cause.REFUSED, summary, evidence, "Change the request.")
        if view.launch.record.is_legacy:
            return view
    elif head_has_ended and view.state is JobState.QUEUED:
        outcome = Verdict(Cause.HEAD_LOST, "was cancelled, as its head had ended")
    else:
        return view
    try:
        cancel(view, outcome)
    except Unanswered as error:
        return view._replace(seen=JobStatus(view.state, reason=f"cannot be cancelled yet: {error}"))
    return view._replace(state=JobState.ENDING, verdict=outcome)
