"""Keeps an exception in a job as the reason for its end."""

import os
import traceback

from ..base.notices import logger
from ..base.states import Cause, Verdict
from ..errors import ClusterError
from ..store.record import Launch


def _origin(error: BaseException) -> BaseException:
    """Dask wraps it in several of "failed to start"."""
    while type(error) is RuntimeError and error.__cause__:
        error = error.__cause__
    return error


def declare_fault(launch: Launch, error: BaseException) -> None:
    if isinstance(error, ClusterError):
        problem, evidence = str(error).rstrip("."), []
        logger.warning(error)
    else:
        logger.error("The job failed", exc_info=error)
        error = _origin(error)
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        problem += f" (on {os.uname().nodename})"
        evidence = "".join(traceback.format_exception(error)).splitlines()[-8:]
    if launch.is_up():
        launch.declare(Verdict(Cause.CRASH, f"crashed: {problem}", tuple(evidence)))
    else:
        launch.declare(
            Verdict(Cause.COULD_NOT_START, f"could not start: {problem}", tuple(evidence))
        )


def cut_off(host: str) -> Verdict:
    """Both ends of a connection that has timed out say this."""
    summary = f"was lost, as the network between {host} and the head stayed down"
    return Verdict(Cause.NODE_FAILURE, summary, remedy="Submit it again.")
