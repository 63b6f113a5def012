"""What to do about one pool. Pure: a target and observations go in, and actions come out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from .request import GroupRequest
from .states import Cause

#: Node failures and pre-emptions in a row that are retried on the same rung.
MAX_MISHAPS = 10
#: Under `adapt`, a group goes after being unwanted for so long.
IDLE_SECONDS = 5.0
#: A failed group keeps its results for its successor so long. It may hold the very nodes that the
#: successor is waiting for.
HANDOVER_PATIENCE = 120.0
_CLIMB = (Cause.OUT_OF_MEMORY, Cause.WALLTIME, Cause.CRASH)
_MISHAPS = (Cause.NODE_FAILURE, Cause.PREEMPTED, Cause.NOT_ACCEPTED)


class Phase(Enum):
    #: Also while it is being submitted, and while the batch system does not answer.
    QUEUED = auto()
    STARTING = auto()
    RUNNING = auto()
    #: It has fallen silent, and the cause is not known yet.
    SILENT = auto()
    ENDED = auto()


class Leave(Enum):
    REPLACED = auto()
    EXPIRING = auto()
    SPENT = auto()
    SURPLUS = auto()


@dataclass(frozen=True)
class Target:
    request: GroupRequest
    minimum: int
    maximum: int
    stopped: bool = False


@dataclass(frozen=True)
class Group:
    """A group as observed. One that has ended is shown once, and one that was let go, never."""

    number: int
    nodes: int = 1
    rung: int = 0
    phase: Phase = Phase.RUNNING
    #: Why it has just ended, or lost a worker.
    trouble: Cause | None = None
    #: Whether tasks were running when the trouble came.
    had_tasks: bool = False
    holds_head: bool = False
    busy: bool = False
    holds_results: bool = False
    #: It has done its `tasks_max`.
    spent: bool = False
    idle_for: float = 0.0
    time_left: float = math.inf


@dataclass(frozen=True)
class Observed:
    groups: Sequence[Group] = ()
    #: Tasks that this pool could run are waiting or running.
    has_work: bool = False
    #: Nodes that Dask would like.
    demand: int = 0
    head_time_left: float = math.inf


@dataclass(frozen=True)
class Memory:
    """What one decision hands to the next."""

    #: Retries in a row, which is also the rung of the next launch.
    rung: int = 0
    mishaps: int = 0
    #: Set when a group was given up: the pool does not grow past this until it is scaled anew.
    ceiling: int | None = None
    #: A group ran out of time with nothing to do, so the next waits for work.
    dormant: bool = False
    leaving: Mapping[int, Leave] = field(default_factory=dict)


@dataclass(frozen=True)
class Submit:
    rung: int
    nodes: int = 1


@dataclass(frozen=True)
class Retry:
    """Announces a retry. If it is `in_place`, the group now stands for `rung`."""

    group: int
    cause: Cause
    rung: int
    in_place: bool = False


@dataclass(frozen=True)
class Exhaust:
    """Fail the tasks to blame. If it is `in_place`, the group now stands for the first rung."""

    group: int
    cause: Cause
    in_place: bool = False


@dataclass(frozen=True)
class GiveUp:
    group: int
    cause: Cause


@dataclass(frozen=True)
class Drain:
    """Give it no new tasks."""

    group: int


@dataclass(frozen=True)
class Retire:
    """Move its results off, and let it go. With `force`, also if some cannot be moved."""

    group: int
    force: bool = False


@dataclass(frozen=True)
class Cancel:
    group: int


Action = Submit | Retry | Exhaust | GiveUp | Drain | Retire | Cancel


def lead_time(walltime: float) -> float:
    """How long before a walltime the successor is submitted, or the clients are warned."""
    return min(900.0, max(walltime / 4, min(30.0, walltime / 2)))


def wanted_nodes(target: Target, memory: Memory, seen: Observed) -> int:
    if target.stopped:
        return 0
    wanted = max(target.minimum, min(target.maximum, seen.demand))
    if memory.dormant and not seen.has_work:
        wanted = min(wanted, _nodes(_staying(memory.leaving, seen.groups)))
    return wanted if memory.ceiling is None else min(wanted, memory.ceiling)


def _staying(leaving: Mapping[int, Leave], groups: Sequence[Group]) -> list[Group]:
    return [g for g in groups if g.number not in leaving and g.phase is not Phase.ENDED]


def _nodes(groups: Sequence[Group]) -> int:
    return sum(group.nodes for group in groups)


def decide(
    target: Target, memory: Memory, seen: Observed, *, recipient_elsewhere: bool = False
) -> tuple[Memory, list[Action]]:
    """`recipient_elsewhere`: another pool has a group that could take over results."""
    step = _Step(target, memory, seen)
    if target.stopped:
        step.dismiss_all()
    else:
        step.answer_troubles()
        step.notice_normal_ends()
        step.resize()
        step.see_off(recipient_elsewhere)
    alive = {group.number for group in seen.groups if group.phase is not Phase.ENDED}
    leaving = {number: why for number, why in step.leaving.items() if number in alive}
    return replace(step.memory, leaving=leaving), step.actions


class _Step:
    def __init__(self, target: Target, memory: Memory, seen: Observed) -> None:
        self.target, self.request, self.seen = target, target.request, seen
        self.memory = replace(memory, dormant=memory.dormant and not seen.has_work)
        self.leaving = dict(memory.leaving)
        self.actions: list[Action] = []

    def remember(self, **changes: object) -> None:
        self.memory = replace(self.memory, **changes)  # type: ignore[arg-type]

    def staying(self) -> list[Group]:
        return _staying(self.leaving, self.seen.groups)

    def wanted(self) -> int:
        return wanted_nodes(self.target, replace(self.memory, leaving=self.leaving), self.seen)

    def dismiss_all(self) -> None:
        for group in self.seen.groups:
            if group.phase is Phase.RUNNING and not group.holds_head:
                self.actions.append(Retire(group.number, force=True))
            elif group.phase is not Phase.ENDED and not group.holds_head:
                self.actions.append(Cancel(group.number))

    def answer_troubles(self) -> None:
        for group in self.seen.groups:
            cause = group.trouble
            if cause is None or not cause.is_failure:
                continue
            if group.number in self.leaving:
                continue  # it was going anyway, and its successor is already counted
            if cause is Cause.WALLTIME and not (self.seen.has_work or group.had_tasks):
                self.end_normally(group)
                self.remember(dormant=True)
            elif cause in _MISHAPS and self.memory.mishaps < MAX_MISHAPS:
                self.remember(mishaps=self.memory.mishaps + 1)
                self.actions.append(Retry(group.number, cause, self.memory.rung))
            elif cause in _CLIMB and self.request.max_retries:
                self.climb(group, cause)
            elif group.phase is Phase.ENDED:
                self.give_up(group, cause)

    def climb(self, group: Group, cause: Cause) -> None:
        is_behind = group.rung < self.memory.rung  # a sibling has already paid for this rung
        is_exhausted = not is_behind and group.rung >= self.request.max_retries
        if is_exhausted and not group.had_tasks:
            self.leaving[group.number] = Leave.REPLACED
            self.give_up(group, cause)
            return
        rung = 0 if is_exhausted else max(self.memory.rung, group.rung + 1)
        self.remember(rung=rung)
        same_job = self.request.rung(rung).needs_same_job(self.request.rung(group.rung))
        in_place = same_job and group.phase is not Phase.ENDED
        if not in_place:
            self.leaving[group.number] = Leave.REPLACED
        if is_exhausted:
            self.actions.append(Exhaust(group.number, cause, in_place))
        else:
            self.actions.append(Retry(group.number, cause, rung, in_place))

    def give_up(self, group: Group, cause: Cause) -> None:
        self.remember(ceiling=_nodes(self.staying()))
        self.actions.append(GiveUp(group.number, cause))

    def end_normally(self, group: Group) -> None:
        if group.rung >= self.memory.rung:  # else a larger sibling is still on trial
            self.remember(rung=0, mishaps=0)

    def notice_normal_ends(self) -> None:
        # One handover at a time, or each successor would be spent before it took the results.
        handing_over = any(
            g.number in self.leaving and not g.holds_head and g.phase is not Phase.ENDED
            for g in self.seen.groups
        )
        for group in self.staying():
            if group.phase is not Phase.RUNNING or group.holds_head or group.trouble:
                continue
            if group.spent and not handing_over:
                self.leaving[group.number] = Leave.SPENT
                self.end_normally(group)
                handing_over = True
            elif group.time_left < lead_time(self.request.rung(group.rung).walltime):
                self.prepare_succession(group)

    def prepare_succession(self, group: Group) -> None:
        head_outlives = self.seen.head_time_left > group.time_left + 30
        if not head_outlives or not (self.seen.has_work or group.holds_results):
            return
        if self.seen.has_work and self.request.max_retries:
            if group.rung >= self.request.max_retries:
                return  # its tasks may still finish; if not, the walltime exhausts them
            self.remember(rung=max(self.memory.rung, group.rung + 1))
        self.leaving[group.number] = Leave.EXPIRING
        self.actions.append(Retry(group.number, Cause.WALLTIME, self.memory.rung))

    def resize(self) -> None:
        staying = self.staying()
        surplus = _nodes(staying) - self.wanted()
        is_fixed = self.target.minimum == self.target.maximum
        excess = _nodes(staying) - self.target.maximum
        movable = [g for g in staying if not g.holds_head and g.phase is not Phase.SILENT]
        # Queued groups go first, then those whose going costs least.
        movable.sort(
            key=lambda g: (g.phase is not Phase.QUEUED, g.busy, g.holds_results, -g.number)
        )
        for must_fit in (True, False):
            for group in movable:
                if surplus <= 0 or group.number in self.leaving:
                    continue
                is_queued = group.phase is Phase.QUEUED
                if must_fit and group.nodes > surplus and not (is_queued and is_fixed):
                    continue
                # A group that is too large is replaced by a smaller one, but not just to adapt.
                is_idle = not group.busy and group.idle_for >= IDLE_SECONDS
                if excess > 0 or (must_fit and is_idle):
                    self.leaving[group.number] = Leave.SURPLUS
                    surplus, excess = surplus - group.nodes, excess - group.nodes
                    if not is_queued or not self.seen.has_work:
                        self.end_normally(group)
        if surplus < 0:
            self.actions.append(Submit(self.memory.rung, -surplus))

    def see_off(self, recipient_elsewhere: bool) -> None:
        running = [group for group in self.staying() if group.phase is Phase.RUNNING]
        is_succeeded = _nodes(running) >= self.wanted()
        has_recipient = bool(running) or recipient_elsewhere
        for group in self.seen.groups:
            why = self.leaving.get(group.number)
            if why is None or group.holds_head or group.phase in (Phase.SILENT, Phase.ENDED):
                continue
            if group.phase is not Phase.RUNNING:
                self.actions.append(Cancel(group.number))
                continue
            if is_succeeded or why in (Leave.SPENT, Leave.SURPLUS):
                self.actions.append(Drain(group.number))
            lead = lead_time(self.request.rung(group.rung).walltime)
            is_last_moment = group.time_left < min(60.0, lead / 3)
            is_stale = why is Leave.REPLACED and group.idle_for > HANDOVER_PATIENCE
            if is_stale or (is_last_moment and has_recipient):
                self.actions.append(Retire(group.number, force=True))
            elif not group.busy and (has_recipient or not group.holds_results):
                self.actions.append(Retire(group.number))
