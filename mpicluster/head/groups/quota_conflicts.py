"""Notices a group that can never start because the head's own job is in its way."""

from functools import cache

from ... import batch
from ...base.states import Cause, JobState, JobStatus, Verdict
from ...store.record import Launch


@cache
def _rule(system: batch.BatchSystem, running: batch.Job, waiting: batch.Job) -> str | None:
    with batch.runner.remembering():
        return system.blocks(running, waiting)


def verdict(head: Launch, group: Launch, seen: JobStatus | None) -> Verdict | None:
    """The site is asked only once the group is seen to wait, and once for each kind of group."""
    if seen is None or seen.state is not JobState.QUEUED or head.system is not group.system:
        return None
    if not (seen.is_over_quota or (head.pool is None and seen.reason)):
        return None
    if not (rule := _rule(head.system, head.job, group.job._replace(token="", folder=None))):
        return None
    summary = f"cannot start while {head} holds the head: {rule}"
    remedy = 'Use head="here", or give the head a job in another queue with head_options.'
    return Verdict(Cause.REFUSED, summary, (f"{head.system.name}: {seen.reason}",), remedy)
