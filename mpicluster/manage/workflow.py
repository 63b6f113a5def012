"""Stopping a cluster from inside it, where we cannot wait for our own job to be gone."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from ..base import files
from ..base.notices import logger
from ..errors import ClusterNotFound
from ..jobs import tracker
from ..jobs.tracker import Observation
from ..net import control
from ..store.formats import StopOrder
from ..store.record import Record
from .stopping import Stop, caller


def current() -> Record:
    folder = os.environ.get("MPICLUSTER_CURRENT")
    if not folder:
        raise ClusterNotFound(
            "Cluster has not been created. This process is not a task of a cluster, nor a script "
            "under `mpicluster run`."
        )
    return Record.in_folder(Path(folder))


def is_current(record: Record) -> bool:
    """Whether this process is that cluster's script, or one of its tasks."""
    return os.environ.get("MPICLUSTER_CURRENT") == str(record.folder)


def runs_in(record: Record) -> bool:
    """Whether this process is inside one of that cluster's jobs."""
    return is_current(record) and "MPICLUSTER_JOB_START" in os.environ


def _calling_thread(worker: int) -> int | None:
    """Return the worker's thread that runs the calling task, or that started this shell step."""
    if os.getpid() == worker:
        return threading.get_native_id()
    import psutil

    ancestors = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    for thread in files.names(Path(f"/proc/{worker}/task")):
        children = files.read_kernel_text(Path(f"/proc/{worker}/task/{thread}/children"))
        if ancestors.intersection(map(int, children.split())):
            return int(thread)
    return None


def _stop_from_inside(act: Stop, observation: Observation, dependents: bool) -> None:
    if dependents:
        act.cancel_dependents(observation.jobs)
    if act.drain:
        act.order_drain([observation])
        return
    order = StopOrder(act.by, inside=True)
    worker = os.environ.get("MPICLUSTER_WORKER")
    if worker:
        pid, _, name = worker.partition(" ")
        order.worker = name
        order.thread = _calling_thread(int(pid))
        # Stored only if the head cannot be told: from the file it would not wait for this task.
        if control.deliver(observation.record, "stop", order, timeout=60):
            return
    observation.record.store_order("stop", order)
    control.deliver(observation.record, "stop", order)


def run_stop(act: Stop, observations: Sequence[Observation], dependents: bool) -> None:
    """Stop the clusters. If this process runs in one of them, that one goes last."""
    act.inside |= all(is_current(observation.record) for observation in observations)
    is_whole = not act.dry_run and act.pool is None
    own = [observation for observation in observations if is_whole and runs_in(observation.record)]
    act.run([observation for observation in observations if observation not in own], dependents)
    for observation in own:
        _stop_from_inside(act, observation, dependents)


def stop_workflow(dependents: bool = False) -> None:
    """End the cluster that this task or script runs in, once the calling task has finished.

    That task's result still arrives. No new task starts, and other running tasks are cut short.

    Args:
        dependents: First cancel your jobs that wait for the cluster, which would otherwise start.

    Raises:
        ClusterNotFound: This process runs in no cluster.
        StopFailed: A dependent job could not be cancelled, or they could not be listed.

    Example:
        >>> def check(residual):
        ...     if residual < 1e-6:
        ...         mpicluster.stop_workflow()
        ...     return residual
    """
    act = Stop(caller("stop_workflow()"))
    run_stop(act, tracker.survey([current()]), dependents)
    report_left(act)
    act.raise_problems()


stop_workflow.__module__ = "mpicluster"  # a worker of any release can then unpickle it


def report_left(act: Stop) -> None:
    for job_id in act.dependents_left:
        logger.warning(f"job {job_id} is left, as it can run by another branch")
