import os
import sys
from pathlib import Path

from mpicluster import batch
from mpicluster.base.states import JobState

SYSTEM = batch.get("local")


def is_available():
    return True


def submit_plain(script, after=None):
    folder = Path.cwd() / f"plain-{os.urandom(4).hex()}"
    folder.mkdir()
    (folder / "job.sh").write_text(script)
    job = batch.Job(folder.name, folder, sys.argv[0], after=(after,) if after else ())
    return SYSTEM.submit(job, folder / "job.sh")


def has_job(job_id):
    return any(seen.state is not JobState.ENDED for seen in SYSTEM.poll([job_id]).values())


def cancel(job_id):
    SYSTEM.cancel(job_id)


def state(job_id):
    return SYSTEM.poll([job_id])[job_id].cause
