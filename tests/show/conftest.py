from dataclasses import replace
from pathlib import Path

import pytest

from mpicluster.base.states import Cause, JobState
from mpicluster.base.units import GIB
from mpicluster.jobs.snapshot import Attempt, Info, PoolInfo, State, Usage
from mpicluster.request import Resources


@pytest.fixture(scope="session")
def infos():
    """A snapshot in each state."""
    asked = Resources(cpus_per_task=32, memory=64 * GIB, walltime=7200)
    job = Attempt("4711", "default", 4, asked, JobState.QUEUED, None, "Priority", Path("/w/log"))
    pool = PoolInfo("default", 0, 4, 4, 4, 0, 0, 0, None)
    queued = Info("era5", "slurm", Path("/w"), State.QUEUED, status="Q", job_id="4711", jobs=(job,))
    queued = replace(queued, pools=(pool,), nodes_wanted=4, workers_wanted=4)
    starting = replace(queued, state=State.STARTING, workers=1, time_used=187, time_left=7013)
    running = replace(starting, state=State.RUNNING, status="R", nodes=4, workers=4, cores=128)
    running = replace(running, memory=240 * GIB, usage=Usage(1.5, 900, 0.8, 16 * GIB, 64 * GIB))
    ended = replace(running, nodes=0, workers=0, cores=0, time_left=None)
    return {
        "queued": replace(queued, reason="Priority", expected_start="2030-01-02T03:04:05"),
        "starting": starting,
        "running": replace(running, ends_in=600, ends_because="no task for 10:00 (idle_timeout)"),
        "retrying": replace(
            running,
            pools=(
                replace(pool, name="simulate", retries=2, max_retries=5),
                replace(pool, name="post", minimum=0, failure="job 4713 was refused"),
            ),
            notices=("job 4712 ran out of memory at 16G; retrying",),
            failed_tasks=("member-7",),
        ),
        "ending": replace(running, state=State.ENDING, reason="COMPLETING"),
        "unknown": replace(queued, state=State.UNKNOWN, reason="slurm did not answer"),
        "failed": replace(
            ended,
            state=State.FAILED,
            status="F",
            cause=Cause.OUT_OF_MEMORY,
            reason="job 4711 ran out of memory",
            error="job 4711 ran out of memory.\n  oom-kill event\nAsk for more. Log: /w/log",
            log_lines=("oom-kill event",),
        ),
        "closed": replace(ended, state=State.CLOSED, status=None, reason="job 4711 was stopped"),
    }
