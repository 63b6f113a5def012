"""Ends a cluster from a handle: its clients first, then the verdict on its work, then its jobs."""

from ..base.notices import logger
from ..base.states import Cause, Verdict
from ..engine import clients
from ..jobs import causes
from ..jobs.tracker import Observation
from ..manage import run_end, workflow
from ..manage.stopping import Stop, stopped_by
from ..store.record import Launch


def close(
    act: Stop, observation: Observation, *, dependents: bool, as_told: Verdict | None
) -> None:
    """Return once the jobs are gone. `as_told` is how the driver's own work went, if it knows."""
    record = observation.record
    if not workflow.runs_in(record):
        if act.drain:  # while our clients still want those tasks
            act.await_drain([observation])
        clients.close(clients.of(record))
        if dependents:  # first, as nothing is to be stopped if they cannot be listed
            act.cancel_dependents(observation.jobs)
            dependents = False
        if observation.is_live:
            _judge_run(observation.jobs[0].launch, as_told or stopped_by(act.by))
    clients.dismiss_ended(record)
    workflow.run_stop(act, [observation], dependents)
    workflow.report_left(act)
    act.raise_problems()


def _judge_run(head: Launch, as_told: Verdict) -> None:
    is_script = as_told.cause is Cause.FINISHED
    patience = run_end.SCRIPT_PATIENCE if is_script else run_end.CLOSE_PATIENCE
    verdict = run_end.declare(head, as_told, patience)
    if verdict and verdict.cause is Cause.TASKS_FAILED:
        logger.warning(causes.explain(head, verdict))
