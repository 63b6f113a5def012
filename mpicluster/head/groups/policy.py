"""What to do about one pool. Pure: a target and observations go in, and actions come out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...base.states import Cause
from .policy_records import (
    Action,
    Cancel,
    Drain,
    DropResults,
    Exhaust,
    Expire,
    GiveUp,
    Group,
    History,
    Leave,
    Observed,
    Phase,
    Resume,
    Retire,
    Retry,
    Submit,
    Target,
)

#: Node failures and pre-emptions in a row that are retried on the same rung.
MAX_INTERRUPTIONS = 10
#: Under `adapt`, a group that is larger than wanted is exchanged after having no work for so long.
SHRINK_SECONDS = 120.0
#: While work waits, a group idles so long for its successor, whose nodes it may be holding.
HANDOVER_PATIENCE = 120.0
#: And so long if the site's limit on jobs keeps that successor from starting beside it.
QUOTA_PATIENCE = 2.0
#: A group that was bought for large tasks makes way for a small one after having none so long.
OVERSIZED_SECONDS = 10.0
_CLIMB = (Cause.OUT_OF_MEMORY, Cause.CRASH)
_INTERRUPTIONS = (Cause.NODE_FAILURE, Cause.PREEMPTED, Cause.NOT_ACCEPTED)


def lead_time(walltime: float) -> float:
    """How long before a walltime the successor is submitted, or the clients are warned."""
    return min(900.0, max(walltime / 4, min(30.0, walltime / 2)))


def last_moment(walltime: float) -> float:
    """How long before a walltime its tasks are cut short."""
    return min(60.0, lead_time(walltime) / 3)


def outlives(head_time_left: float, group_time_left: float) -> bool:
    """Whether the head could use that group's successor."""
    return head_time_left > group_time_left + 30


def wanted_nodes(target: Target, history: History, seen: Observed) -> int:
    if target.stopped:
        return 0
    own = _nodes([group for group in seen.groups if group.holds_head])
    beside_head = own + seen.reserved.widest if seen.reserved.widest > own else 0
    demand = max(seen.demand, seen.reserved.nodes, beside_head)
    wanted = max(target.minimum, min(target.maximum, demand))
    if history.dormant and not seen.has_work:
        wanted = min(wanted, _nodes(_staying(history.leaving, seen.groups)))
        if history.has_renewed and not any(group.holds_results for group in seen.groups):
            wanted = min(wanted, own)
    return wanted if history.ceiling is None else min(wanted, history.ceiling)


def _staying(leaving: Mapping[int, Leave], groups: Sequence[Group]) -> list[Group]:
    return [g for g in groups if g.number not in leaving and g.phase is not Phase.ENDED]


def _nodes(groups: Sequence[Group]) -> int:
    return sum(group.nodes for group in groups)


def decide(
    target: Target, history: History, seen: Observed, *, recipient_elsewhere: bool = False
) -> tuple[History, list[Action]]:
    """`recipient_elsewhere`: another pool has a group that could take over results."""
    step = _Step(target, history, seen, recipient_elsewhere)
    if target.stopped:
        step.release_all()
    else:
        step.answer_troubles()
        step.notice_normal_ends()
        step.resize()
        step.retire_leaving()
        if step.history.dormant and any(isinstance(action, Submit) for action in step.actions):
            step.remember(has_renewed=True)
    alive = {group.number for group in seen.groups if group.phase is not Phase.ENDED}
    leaving = {number: why for number, why in step.leaving.items() if number in alive}
    standing_in = frozenset(step.standing_in & alive)
    return replace(step.history, leaving=leaving, standing_in=standing_in), step.actions


class _Step:
    def __init__(
        self, target: Target, history: History, seen: Observed, recipient_elsewhere: bool
    ) -> None:
        self.target, self.request, self.seen = target, target.request, seen
        self.recipient_elsewhere = recipient_elsewhere
        dormant = history.dormant and not seen.has_work
        rung = max(history.rung, seen.needed_rung)
        has_renewed = history.has_renewed and not seen.has_new_work
        self.history = replace(history, dormant=dormant, rung=rung, has_renewed=has_renewed)
        self.leaving = dict(history.leaving)
        self.standing_in = set(history.standing_in)
        #: With those that are about to be retried, and less those that are given up.
        self.owed = _nodes([group for group in seen.groups if group.number not in self.leaving])
        self.actions: list[Action] = []

    def remember(self, **changes: object) -> None:
        self.history = replace(self.history, **changes)  # type: ignore[arg-type]

    def staying(self) -> list[Group]:
        return _staying(self.leaving, self.seen.groups)

    def departing(self) -> list[Group]:
        groups = [g for g in self.seen.groups if g.phase is Phase.RUNNING and not g.holds_head]
        return [group for group in groups if group.number in self.leaving]

    def wanted(self) -> int:
        history = replace(self.history, leaving=self.leaving)
        return max(wanted_nodes(self.target, history, self.seen), self.wanted_for_results())

    def holders(self) -> list[Group]:
        """The leaving groups whose results only this pool can take over."""
        if self.recipient_elsewhere:
            return []
        return [group for group in self.departing() if group.holds_results]

    def nodes_to_hold_results(self) -> int:
        return max(1, math.ceil(sum(group.results_size for group in self.seen.groups)))

    def wanted_for_results(self) -> int:
        """Return the nodes that must take over leaving groups' results, whatever the demand."""
        holders, needed = self.holders(), self.nodes_to_hold_results()
        if not holders:
            return 0
        if self.target.maximum == 0:
            nodes = needed if self.is_cheaper_to_exchange(needed) else 0
        elif any(self.leaving[group.number] is Leave.EXPIRING for group in holders):
            nodes = min(needed, self.target.maximum)
        else:
            nodes = 1
        if self.history.has_renewed and self.history.dormant:
            nodes = min(nodes, _nodes(self.staying()))
        return nodes if self.history.ceiling is None else min(nodes, self.history.ceiling)

    def keepers(self) -> list[Group]:
        """In a pool that is scaled to nothing: the fewest nodes that can hold all results."""
        needed = self.nodes_to_hold_results()
        by_size = sorted(self.holders(), key=lambda group: (group.nodes, -group.time_left))
        if large_enough := [group for group in by_size if group.nodes >= needed]:
            return large_enough[:1]
        keepers: list[Group] = []
        while by_size and _nodes(keepers) < needed:
            keepers.append(by_size.pop())
        return keepers

    def is_cheaper_to_exchange(self, needed: int) -> bool:
        keepers = self.keepers()
        if _nodes(keepers) <= needed:
            return False
        node_seconds = sum(group.nodes * group.time_left for group in keepers)
        return node_seconds > needed * self.request.rung(0).walltime

    def release_all(self) -> None:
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
            if group.number in self.leaving:  # its successor is already counted
                if self.has_failed_anew(group):
                    self.climb(group, cause)
            elif cause is Cause.WALLTIME:
                self.expire(group)
                self.remember(dormant=not (self.seen.has_work or group.had_tasks))
            elif cause in _INTERRUPTIONS and self.count_interruption(group):
                self.actions.append(Retry(group.number, cause, self.history.rung))
            elif cause in _CLIMB and self.request.max_retries:
                self.climb(group, cause)
            elif group.phase is Phase.ENDED:
                self.give_up(group, cause)

    def has_failed_anew(self, group: Group) -> bool:
        """A leaving group takes tasks until its successor runs, and for good if it holds the head.
        Unless a larger group is on its way, a task could go on killing its workers unnoticed."""
        is_fatal = group.had_tasks and group.trouble in (Cause.OUT_OF_MEMORY, Cause.CRASH)
        is_last_resort = group.rung >= self.history.rung or self.history.ceiling == 0
        return is_fatal and is_last_resort and self.request.max_retries > 0

    def count_interruption(self, group: Group) -> bool:
        if group.number <= self.history.newest_at_interruption:
            return True
        if self.history.interruptions >= MAX_INTERRUPTIONS:
            return False
        newest = max(other.number for other in self.seen.groups)
        self.remember(interruptions=self.history.interruptions + 1, newest_at_interruption=newest)
        return True

    def climb(self, group: Group, cause: Cause) -> None:
        is_behind = group.rung < self.history.rung  # a sibling has already paid for this rung
        is_exhausted = not is_behind and group.rung >= self.request.max_retries
        if group.number in self.leaving and self.history.ceiling == 0:
            is_exhausted = True
        if is_exhausted and not group.had_tasks:
            self.leaving[group.number] = Leave.REPLACED
            self.give_up(group, cause)
            return
        rung = 0 if is_exhausted else max(self.history.rung, group.rung + 1)
        self.remember(rung=rung)
        same_job = self.request.rung(rung).needs_same_job(self.request.rung(group.rung))
        in_place = same_job and group in self.staying()
        if in_place:
            groups = [replace(g, rung=rung) if g == group else g for g in self.seen.groups]
            self.seen = replace(self.seen, groups=groups)
        else:
            self.leaving[group.number] = Leave.REPLACED
        if is_exhausted:
            self.actions.append(Exhaust(group.number, cause, in_place))
        else:
            self.actions.append(Retry(group.number, cause, rung, in_place))

    def give_up(self, group: Group, cause: Cause) -> None:
        self.owed -= group.nodes
        self.remember(ceiling=self.owed)
        self.actions.append(GiveUp(group.number, cause))

    def end_normally(self, group: Group) -> None:
        if group.rung >= self.history.rung:  # else a larger sibling is still on trial
            self.remember(rung=self.seen.needed_rung, interruptions=0)

    def expire(self, group: Group) -> None:
        """A walltime is a normal end. Whether a task has failed by it is judged for each task."""
        if not self.seen.is_retrying:
            self.end_normally(group)

    def notice_normal_ends(self) -> None:
        # One handover at a time, or each successor would be spent before it took the results.
        # A busy group is not waited for, as its task may be waiting for those of the next group.
        handing_over = any(not group.busy for group in self.departing())
        for group in self.staying():
            if group.phase is not Phase.RUNNING or group.holds_head or group.trouble:
                continue
            if group.spent and not handing_over:
                self.leaving[group.number] = Leave.SPENT
                self.end_normally(group)
                handing_over = True
            elif group.time_left < self.lead_time(group) or (group.is_late and not group.busy):
                self.prepare_succession(group)

    def lead_time(self, group: Group) -> float:
        return lead_time(self.request.rung(group.rung).walltime)

    def prepare_succession(self, group: Group) -> None:
        if not self.seen.may_buy or not outlives(self.seen.head_time_left, group.time_left):
            return
        if not self.seen.has_work:
            if not group.holds_results:
                return
            self.remember(dormant=True)
            if self.history.has_renewed and not self.has_heir(group):
                if group.time_left < self.last_moment(group):
                    self.actions.append(DropResults(group.number))
                return
        self.expire(group)
        self.leaving[group.number] = Leave.EXPIRING
        self.actions.append(Expire(group.number))

    def has_heir(self, group: Group) -> bool:
        return self.recipient_elsewhere or any(
            other.time_left > group.time_left + self.lead_time(group) for other in self.staying()
        )

    def last_moment(self, group: Group) -> float:
        return last_moment(self.request.rung(group.rung).walltime)

    def resize(self) -> None:
        self.give_up_oversized()
        self.shrink()
        self.keep_group_on_rung()
        self.make_way_for_large()
        if self.seen.reserved.widest > 1 and not self.wide_enough():
            if any(group.phase is Phase.SILENT for group in self.staying()):
                return  # until its nodes are free, a new job could only be too narrow
            self.make_way_for_widest()
        if not self.seen.may_buy:
            return
        missing = self.wanted() - _nodes(self.staying())
        if (large := min(missing, self.large_nodes_lacking())) > 0:
            self.actions.append(Submit(self.rung, large, is_for_size=True))
            missing -= large
        if missing > 0:
            self.actions.append(Submit(self.history.rung, missing))

    @property
    def rung(self) -> int:
        """The highest rung that a task waits for."""
        return max(self.history.rung, self.seen.reserved.rung)

    def able(self) -> list[Group]:
        return [group for group in self.staying() if group.rung >= self.rung]

    def large_nodes_lacking(self) -> int:
        reserved = self.seen.reserved
        if reserved.rung <= self.history.rung:
            return 0
        lacking = reserved.large_nodes - _nodes(self.able())
        return lacking if self.wide_enough() else max(lacking, reserved.widest)

    def give_up_oversized(self) -> None:
        for group in self.staying():
            if group.rung > self.rung and group.oversized_for > OVERSIZED_SECONDS:
                self.leaving[group.number] = Leave.OVERSIZED

    def make_way_for_large(self) -> None:
        """Small groups that have nothing to do are exchanged, while large tasks wait."""
        for group in self.cheapest_first():
            if self.wanted() - _nodes(self.staying()) >= self.large_nodes_lacking():
                return
            is_idle = not group.busy and group.idle_for > self.target.idle
            if is_idle and group.rung < self.rung and not group.holds_head:
                self.leaving[group.number] = Leave.SURPLUS

    def cheapest_first(self) -> list[Group]:
        """Return the groups in the order to give them up: queued first, unless awaited."""
        able = self.able() if self.rung and self.seen.has_work else []
        awaited = able[:1] if all(group.phase is not Phase.RUNNING for group in able) else []
        return sorted(
            (group for group in self.staying() if group.phase is not Phase.SILENT),
            key=lambda g: (
                g.holds_head,
                g in awaited,
                g.phase is not Phase.QUEUED,
                g.busy,
                g.holds_results,
                -g.number,
            ),
        )

    def shrink(self) -> None:
        surplus = _nodes(self.staying()) - self.wanted()
        excess = _nodes(self.staying()) - max(self.target.maximum, self.wanted_for_results())
        if surplus <= 0:
            return
        movable = [group for group in self.cheapest_first() if not group.holds_head]
        if self.seen.reserved.widest > 1 and len(wide := self.wide_enough()) == 1 and excess <= 0:
            movable = [group for group in movable if group not in wide]
        for must_fit in (True, False):
            for group in movable:
                if surplus <= 0 or group.number in self.leaving:
                    continue
                is_queued = group.phase is Phase.QUEUED
                if must_fit and group.nodes > surplus and not (is_queued and excess > 0):
                    continue
                # A group that is too large is replaced by a smaller one.
                if excess > 0 or self.can_be_spared(group, fits=must_fit):
                    self.leaving[group.number] = Leave.SURPLUS
                    surplus, excess = surplus - group.nodes, excess - group.nodes
                    if group.phase is Phase.RUNNING or not self.seen.has_work:
                        self.end_normally(group)

    def can_be_spared(self, group: Group, *, fits: bool) -> bool:
        if group.busy or group.idle_for < max(self.target.idle, 0 if fits else SHRINK_SECONDS):
            return False
        if group.phase is not Phase.QUEUED and self.cheapest_first()[0].phase is Phase.QUEUED:
            return False  # that one has not been unwanted for so long yet, but goes first
        if self.seen.has_work and (not fits or (self.rung and self.able() == [group])):
            return False
        # The last to hold results would only have to be succeeded by another of its size.
        is_last = self.staying() == [group] and not self.recipient_elsewhere
        return not (is_last and group.holds_results and group.nodes == 1)

    def keep_group_on_rung(self) -> None:
        """Make room in a full pool for a group on the rung that failed tasks wait for."""
        is_full = 0 < self.wanted() <= _nodes(self.staying())
        if is_full and self.seen.has_work and self.history.ceiling is None and not self.able():
            for group in self.cheapest_first():
                if _nodes(self.staying()) >= self.wanted():
                    self.leaving[group.number] = Leave.REPLACED

    def wide_enough(self) -> list[Group]:
        reserved = self.seen.reserved
        on_rung = [group for group in self.staying() if group.rung >= reserved.rung]
        return [group for group in on_rung if group.nodes >= reserved.widest]

    def make_way_for_widest(self) -> None:
        """One task's ranks cannot span groups, so small ones are exchanged for a large one."""
        widest = self.seen.reserved.widest
        for group in self.cheapest_first():
            if not group.holds_head and self.wanted() - _nodes(self.staying()) < widest:
                self.leaving[group.number] = Leave.SURPLUS

    def retire_leaving(self) -> None:
        running = [group for group in self.staying() if group.phase is Phase.RUNNING]
        is_succeeded = _nodes(running) >= self.wanted()
        has_recipient = bool(running) or self.recipient_elsewhere
        is_stalled = self.seen.has_work and {g.phase for g in self.staying()} == {Phase.QUEUED}
        keepers = self.keepers() if self.target.maximum == 0 and not running else []
        for group in self.seen.groups:
            why = self.leaving.get(group.number)
            if why is None or group.holds_head or group.phase in (Phase.SILENT, Phase.ENDED):
                continue
            if group.phase is not Phase.RUNNING:
                self.actions.append(Cancel(group.number))
                continue
            is_done = why in (Leave.SPENT, Leave.SURPLUS) and group.number not in self.standing_in
            if is_succeeded or is_done:
                self.standing_in.discard(group.number)
                self.actions.append(Drain(group.number))
            is_last_moment = group.time_left < self.last_moment(group)
            is_awaited = any(other.over_quota for other in self.staying())
            is_overdue = group.idle_for > (QUOTA_PATIENCE if is_awaited else HANDOVER_PATIENCE)
            is_stale = is_overdue and why is Leave.REPLACED and not group.busy
            if has_recipient and (is_last_moment or is_stale):
                self.actions.append(Retire(group.number, force=True))
            elif not group.busy and (has_recipient or not group.holds_results):
                self.actions.append(Retire(group.number))
            elif group in keepers and is_last_moment:
                self.actions.append(DropResults(group.number))
            elif keepers and group not in keepers and not group.busy:
                self.actions.append(Retire(group.number, into=tuple(k.number for k in keepers)))
            elif is_stalled and is_overdue:
                self.break_stall(group, is_awaited)

    def break_stall(self, group: Group, is_awaited: bool) -> None:
        """Retire or resume a group whose successor may be waiting for its nodes."""
        is_too_small = self.history.rung > 0 or group.rung < self.rung
        is_unable = is_too_small or (group.is_late and is_awaited)
        if is_unable and not group.busy:  # to do the work that waits
            self.actions.append(Retire(group.number, force=True))
        elif self.history.rung == 0 and group.number not in self.standing_in:
            self.standing_in.add(group.number)
            self.actions = [action for action in self.actions if action != Drain(group.number)]
            self.actions.append(Resume(group.number))
