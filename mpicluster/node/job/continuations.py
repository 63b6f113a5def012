"""`--resubmit`: a chain of jobs, queued beforehand, each of which waits for any end of the one
before it. So each must see for itself whether it is needed."""

import time
from contextlib import suppress

from ...base import files, records
from ...base.notices import logger
from ...base.states import Cause, JobState, Verdict
from ...base.timeouts import LEAVE_SECONDS
from ...errors import ClusterError
from ...jobs import acting, causes, looking
from ...store.record import Launch

#: For the batch system to say why the job before has ended.
VERDICT_SECONDS = 60.0


def _verdict_on(launch: Launch) -> Verdict | None:
    """None if it has not ended."""
    deadline = time.monotonic() + VERDICT_SECONDS
    while True:
        (view,) = looking.observe([launch], doubted=[(launch.token, "ended")])
        if view.verdict:
            return view.verdict
        if view.state is JobState.UNKNOWN or time.monotonic() > deadline:
            is_alive = view.seen and view.seen.state in (JobState.QUEUED, JobState.RUNNING)
            return None if is_alive else causes.judge(launch, None)
        time.sleep(0.5)


def _await_groups(head: Launch) -> None:
    """Their programs may still be saving the state from which the next run is to go on."""
    groups = [
        own for own in head.record.launches() if own.plan.head == head.number and not own.holds_head
    ]
    deadline = time.monotonic() + LEAVE_SECONDS
    for group in groups:
        while group.started() and not (group.exit() or group.verdict()):
            if time.monotonic() > deadline:
                return
            time.sleep(0.5)


def take_over(launch: Launch) -> bool:
    record = launch.record
    (before,) = [other for other in record.launches() if other.number == launch.number - 1]
    verdict = _verdict_on(before)
    if verdict is None or verdict.cause not in causes.CONTINUED or record.order("drain"):
        launch.declare(causes.NOT_NEEDED)
        return False
    before.conclude(verdict)
    _await_groups(before)
    report = record.head().for_next_head()
    text = (
        f"{before} {verdict.summary}; {launch} runs the script again "
        f"({launch.number} of at most {record.stored.resubmit} times)"
    )
    text = ". ".join([text, *causes.cut_short(before)])
    logger.warning(text)
    report.add_notice(text)
    files.replace(record.folder / "head.json", records.to_json(report))
    (record.folder / "wish-finish.json").unlink(missing_ok=True)
    files.replace(launch.folder / "took-over", "yes")
    return True


def cancel_unless_needed(launch: Launch, is_signalled: bool) -> None:
    """At the end of a job. In doubt they stay, as they can tell later."""
    cause, _ = causes.signs(launch, files.tail(launch.log))
    if launch.was_preempted():
        cause = causes.judge(launch, None, ask=False).cause
    elif outcome := launch.outcome():
        cause = outcome.cause
    is_signalled = is_signalled or launch.was_signalled()
    if cause in causes.CONTINUED or cause is None or (is_signalled and cause is Cause.CRASH):
        return
    later = [
        own for own in launch.record.launches() if own.holds_head and own.number > launch.number
    ]
    for view in reversed(looking.observe(later)):  # or each would release the next
        with suppress(ClusterError):
            acting.cancel(view, causes.NOT_NEEDED)
