"""Keeps a job from running behind one that failed, where the batch system cannot: its template
runs this module first."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from .. import registry
from ..errors import Unanswered
from ..record import Launch
from ..states import Cause, Verdict

_PAUSE = 2.0


def _own_launch(child: Launch, job_id: str) -> Launch | None:
    for record in reversed(registry.records(ended_too=True)):
        for launch in record.launches():
            if launch.plan["system"] == child.system.name and launch.job_id() == job_id:
                return launch
    return None


def _own_failure(parent: Launch) -> str | None:
    exit = parent.exit()
    if exit and exit.status == 0:
        return None
    if verdict := parent.verdict() or parent.outcome():
        return verdict.summary
    return f"ended with exit status {exit.status}" if exit else "left no exit record"


def _failure(child: Launch, job_id: str) -> str | None:
    """Why the parent does not count as having ended well."""
    if parent := _own_launch(child, job_id):
        return _own_failure(parent)
    deadline = time.monotonic() + child.system.settle_time
    while True:
        with suppress(Unanswered):
            if seen := child.system.history(job_id, ""):
                return None if seen.cause is Cause.FINISHED else f"ended with {seen.reason}"
        if time.monotonic() > deadline:
            return "is not in the accounting that this node can read, so it may never have run"
        time.sleep(_PAUSE)


def main(folder: str) -> int:
    launch = Launch.open(Path(folder))
    for job_id in launch.job.after:
        if failure := _failure(launch, job_id):
            summary = f"did not run after {job_id}: a dependency did not end well"
            launch.declare(Verdict(Cause.CANCELLED, summary, (f"job {job_id} {failure}",)))
            print(f"mpicluster: this job {summary}: it {failure}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
