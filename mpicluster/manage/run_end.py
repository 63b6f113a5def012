"""Ends a run whose script or driver is through, with the verdict on its work."""

from contextlib import suppress

from ..base.states import Verdict
from ..errors import ClusterError
from ..jobs import outcome
from ..net import control
from ..net.messages import AskUnheard
from ..store.formats import StopOrder, Unheard
from ..store.record import Launch
from .stopping import stopped_by

#: For the head to say which errors nobody has fetched: at `close()`, and after a script.
CLOSE_PATIENCE, SCRIPT_PATIENCE = 3.0, 120.0


def _unheard(head: Launch, patience: float) -> Unheard:
    """Ask the head for the errors that nobody has fetched. Its report may be seconds old."""
    if head.started() and not head.exit():
        with suppress(ClusterError):
            return control.call(head.record, AskUnheard(), patience).unheard or Unheard()
    return head.record.head().unheard


def declare(head: Launch, as_told: Verdict, patience: float) -> Verdict | None:
    """Store the verdict on the run, and return it. None if the job's own end has to tell."""
    if head.exit() or head.outcome():
        return None
    unheard = Unheard() if as_told.cause.is_failure else _unheard(head, patience)
    verdict = outcome.of_run(head, as_told, unheard)
    if verdict:
        head.declare(verdict)
    return verdict


def judge_after_end(head: Launch, as_told: Verdict) -> None:
    """For a script that has ended its own cluster and gone on. If it has failed, so has the run."""
    so_far = head.outcome()
    if as_told.cause.is_failure and so_far and not so_far.cause.is_failure:
        head.overrule(as_told)


def from_inside(head: Launch, as_told: Verdict, by: str) -> None:
    """End the run from the head's job, which cannot wait for itself.

    The groups are told at once, or they would take it for a fault if a busy head had to be ended.
    """
    if not declare(head, as_told, SCRIPT_PATIENCE):
        return
    for launch in head.record.launches():
        if not launch.holds_head and not (launch.verdict() or launch.exit()):
            launch.declare(stopped_by(by))
    order = StopOrder(by)
    with suppress(OSError):
        head.record.store_order("stop", order)
    control.deliver(head.record, "stop", order)
