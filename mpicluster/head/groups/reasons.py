"""Why a running group's nodes are paid for. Pure, like the policy."""

from enum import Enum, auto

from .policy_records import Group, History, Observed, Phase, Target


class Reason(Enum):
    RUNNING_TASKS = auto()
    WAITING_TASKS = auto()
    #: The user has asked for so many nodes.
    ORDER = auto()
    RESULTS = auto()
    #: It has more nodes than are wanted, but cannot go.
    HEAD = auto()
    #: Under `adapt`, it waits a while for more work.
    IDLE = auto()


def of_group(group: Group, target: Target, history: History, seen: Observed) -> Reason | None:
    """Return why the group is kept, or None if it is to go now."""
    if group.busy:
        return Reason.RUNNING_TASKS
    staying = [g for g in seen.groups if g.number not in history.leaving and g.phase != Phase.ENDED]
    is_ordered = sum(other.nodes for other in staying) <= target.minimum
    if group.holds_head:
        return Reason.ORDER if group.nodes <= target.minimum else Reason.HEAD
    if group.number in history.leaving or target.stopped:
        return Reason.RESULTS if group.holds_results else None
    if is_ordered and not (history.dormant and history.has_renewed):
        return Reason.ORDER
    if seen.has_work:
        return Reason.WAITING_TASKS
    return Reason.RESULTS if group.holds_results else Reason.IDLE
