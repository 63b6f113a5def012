"""Says why each of a pool's jobs is kept: in `status`, and in a notice where nobody would guess."""

import time
from collections.abc import Callable

from ...base.units import count, format_time_of_day
from ..groups.group_state import GroupState
from ..groups.policy_records import Target
from ..groups.reasons import Reason

#: A reason that lasts for less is only a step of a handover.
_LASTING_SECONDS = 3.0


def _until(group: GroupState) -> str:
    return f"until {format_time_of_day(time.time() + group.deadline - time.monotonic())}"


def _results(group: GroupState) -> str:
    return count(sum(len(worker.has_what) for worker in group.workers.values()), "result")


def in_few_words(reason: Reason | None, group: GroupState, target: Target) -> str:
    match reason:
        case Reason.RUNNING_TASKS:
            return "it runs tasks"
        case Reason.WAITING_TASKS:
            return "it is kept for the tasks to come"
        case Reason.ORDER:
            return f"idle; you asked for {count(target.minimum, 'node')}, {_until(group)}"
        case Reason.RESULTS:
            return f"idle; it holds {_results(group)}, {_until(group)}"
        case Reason.HEAD:
            return f"idle; it holds the head, {_until(group)}"
        case Reason.IDLE:
            return "idle; it goes unless tasks come"
    return "it is being given back"


class Upkeep:
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce

    def note(
        self, group: GroupState, reason: Reason | None, target: Target, has_work: bool
    ) -> None:
        now = time.monotonic()
        if reason is not group.reason:
            group.reason, group.reason_since = reason, now
        group.kept_for = in_few_words(reason, group, target)
        nodes = count(group.launch.nodes, "node")
        has_results = any(worker.has_what for worker in group.workers.values())
        is_lasting = has_results and now - group.reason_since > _LASTING_SECONDS
        if group.launch.holds_head and group.launch.nodes > target.maximum:
            text = (
                f"{group.launch} keeps its {nodes}, though you asked for {target.maximum}: it "
                "holds the head, and a job cannot shrink. To free them, close the cluster. One "
                'that is started with head="job" can give back all its workers.'
            )
            self._tell_once(group, (Reason.HEAD, target), text)
        elif reason is Reason.RESULTS and is_lasting and (not has_work or target.maximum == 0):
            text = (
                f"{group.launch} keeps its {nodes} only to hold {_results(group)}, "
                f"{_until(group)}. To free it, fetch what you need and delete the futures, or "
                "close the cluster."
            )
            self._tell_once(group, (reason, target), text)

    def _tell_once(self, group: GroupState, about: object, text: str) -> None:
        if about != group.told_of:
            group.told_of = about
            self._announce(text)
