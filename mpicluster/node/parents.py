"""Keeps a job from running behind one that failed, where the batch system cannot: its template
runs this module first."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from ..base import files
from ..base.notices import logger
from ..base.states import Cause, Verdict
from ..errors import Unanswered
from ..jobs import causes
from ..manage import after
from ..store import registry
from ..store.record import Launch

_PAUSE = 2.0
_ENDED_WELL = "ended well"


def _own_launch(child: Launch, job_id: str) -> Launch | None:
    for record in reversed(registry.records(ended_too=True)):
        for launch in record.launches():
            if launch.plan.system == child.system.name and launch.job_id() == job_id:
                return launch
    return None


def _from_own_record(parent: Launch) -> str | None:
    files.names(parent.folder)
    exit = parent.exit()
    if exit and exit.status == 0:
        return _ENDED_WELL
    if exit:
        return f"ended with exit status {exit.status}"
    if verdict := parent.verdict():
        return verdict.summary
    return None if parent.started() else "never started"


def _from_accounting(child: Launch, job_id: str) -> str | None:
    with suppress(Unanswered):
        if seen := child.system.history(job_id, ""):
            return _ENDED_WELL if seen.cause is Cause.FINISHED else f"ended with {seen.reason}"
    return None


def _ending(child: Launch, job_id: str) -> str:
    """Accounting is written late, and so is a file as another node sees it."""
    parent = _own_launch(child, job_id)
    deadline = time.monotonic() + child.system.settle_time
    while not (told := _from_own_record(parent) if parent else _from_accounting(child, job_id)):
        if time.monotonic() > deadline:
            return "left no record of its end that this node can read"
        time.sleep(_PAUSE)
    return told


def _ending_of_campaign(child: Launch, job_id: str) -> str:
    """All its jobs have ended, and the last that ran the script has said how."""
    parent = _own_launch(child, job_id)
    if parent is None:
        return "is of a campaign whose record is gone"
    last = parent.record.launches()[0]
    files.names(last.folder)
    verdict = last.outcome() or last.verdict() or causes.judge(last, None)
    if after.has_succeeded(parent.record, verdict.cause) and verdict != causes.NOT_NEEDED:
        return _ENDED_WELL
    return f"is of a campaign whose {last} {verdict.summary}"


def main(folder: str) -> int:
    launch = Launch.open(Path(folder))
    for job_id in launch.job.parents:
        if job_id in launch.job.campaigns_jobs:
            failure = _ending_of_campaign(launch, job_id)
        elif launch.system.waits_for_any_end:
            failure = _ending(launch, job_id)
        else:
            continue
        if failure != _ENDED_WELL:
            summary = f"did not run after {job_id}: a dependency did not end well"
            launch.declare(Verdict(Cause.CANCELLED, summary, (f"job {job_id} {failure}",)))
            logger.warning(f"this job {summary}: it {failure}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
