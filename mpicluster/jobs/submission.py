"""Submits a cluster's jobs, and never one twice."""

import os
import time
from contextlib import suppress

from .. import batch
from ..base import files, records
from ..base.states import Cause, Verdict
from ..batch.runner import CommandMissing
from ..errors import ClusterError, SubmissionRefused, Unanswered
from ..store.formats import Plan
from ..store.record import Launch, Record
from . import poller

#: Pauses between looks for a job whose submission was not answered.
ADOPTION_PAUSES = (0.5, 1, 2, 4, 8, 15, 30)
#: So many listings without the job mean that it was not accepted.
LISTINGS_TO_BE_SURE = 3
NOT_ACCEPTED = Verdict(Cause.NOT_ACCEPTED, "was not accepted", remedy="Submit it again.")


def plan(
    record: Record,
    number: int,
    pool: str | None,
    rung: int,
    job: batch.Job,
    system: str,
    head: int = 0,
) -> Launch:
    fields = job._asdict()
    del fields["token"], fields["folder"]
    planned = Plan(
        number, pool, rung, system, fields, time.time(), host=os.uname().nodename, head=head
    )
    return Launch(record, record.launch_folder(number), planned)


def store(launch: Launch) -> None:
    """Before the submission, so that a crash leaves no job that we do not know of."""
    launch.folder.mkdir(mode=0o700, exist_ok=True)
    files.replace(launch.folder / "plan.json", records.to_json(launch.plan))


def submit(launch: Launch) -> str:
    """Never submits twice. Raises Unanswered if the job was not found, and may yet appear."""
    try:
        job_id = launch.system.submit(launch.job, launch.script)
    except CommandMissing as error:
        raise SubmissionRefused(str(error)) from None
    except Unanswered as error:
        job_id = _adopt(launch, error)
    launch.plan.job_id = job_id
    with suppress(OSError):  # on a full disk, others find the job by its token
        files.replace(launch.folder / "id", job_id)
    poller.of(launch.system).submitted(job_id)
    with suppress(ClusterError):  # it would also exit as soon as it started
        if launch.outcome() and not launch.started():  # a stop came while the job had no id
            launch.system.cancel(job_id)
    return job_id


def _adopt(launch: Launch, error: Unanswered) -> str:
    listings = 0
    for pause in ADOPTION_PAUSES:
        time.sleep(pause)
        with suppress(ClusterError):
            if job_id := launch.job_id() or launch.system.find(launch.token):
                return job_id
            listings += 1
        if listings == LISTINGS_TO_BE_SURE:
            break
    # Should the job turn up after all, it sees this and exits.
    launch.declare(NOT_ACCEPTED._replace(evidence=(str(error),)))
    if listings == LISTINGS_TO_BE_SURE:
        launch.conclude(NOT_ACCEPTED._replace(evidence=(str(error),)))
    raise Unanswered(
        f"{launch.system.name} did not confirm the submission: {error}\n"
        "If the job turns up, it exits as soon as it starts. It is safe to submit again."
    )
