"""Events for the log of tasks."""

from benchmarks.stored_clusters import SUBMITTED
from mpicluster.store.task_log import Attempt, AttemptState


def attempt(call, state="done", **fields):
    """By default its key is its call, and it took a minute in the first job."""
    usual = {"key": call, "kind": call.partition("(")[0], "job": 0, "node": "node1"}
    usual |= {"start": SUBMITTED + 100, "seconds": None if state == "running" else 60}
    return Attempt(call=call, state=AttemptState(state), **usual | fields)
