"""When each of a cluster's jobs waited and ran, and what it used."""

import time
from typing import NamedTuple

from ..base.states import JobState
from ..jobs import snapshot
from ..jobs.snapshot import Attempt, Info, Usage
from ..jobs.tracker import Observation


class JobRun(NamedTuple):
    """Moments are seconds since the epoch."""

    attempt: Attempt
    #: From when it could have started.
    queued_at: float
    started_at: float | None
    #: For how long it has waited, and run.
    waited: float | None
    seconds: float | None
    usage: Usage | None

    @property
    def ran_until(self) -> float | None:
        return None if self.started_at is None else self.started_at + (self.seconds or 0)

    @property
    def has_failed(self) -> bool:
        return self.attempt.cause is not None and self.attempt.cause.is_failure


def job_runs(observation: Observation, info: Info) -> list[JobRun]:
    """Return the jobs in their order."""
    views, head = observation.jobs, observation.head
    attempts = {view.launch: attempt for view, attempt in zip(views, info.jobs, strict=True)}
    runs = []
    # A continuation is queued from the start, but only waits for nodes after the head before it.
    last_head_end: float | None = 0.0
    for view in snapshot.in_order(views):
        launch, started = view.launch, view.launch.started()
        is_eligible = not launch.holds_head or last_head_end is not None
        queued_at = launch.plan.created or observation.record.stored.submitted
        if launch.holds_head:
            queued_at = max(queued_at, last_head_end or 0)
            last_head_end = snapshot.end_of(view, head)
        left_queue = started.time if started else snapshot.end_of(view, head)
        if left_queue is None and is_eligible and view.state is JobState.QUEUED:
            left_queue = time.time()
        run = JobRun(
            attempt=attempts[launch],
            queued_at=queued_at,
            started_at=started.time if started else None,
            waited=None if left_queue is None else max(0.0, left_queue - queued_at),
            seconds=snapshot.seconds_run(view, head),
            usage=snapshot.usage_of([view], observation),
        )
        runs.append(run)
    return runs
