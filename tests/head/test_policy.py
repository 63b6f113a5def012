"""Single decisions of the policy."""

import math
from dataclasses import replace

import pytest

from mpicluster.base.states import Cause
from mpicluster.head.groups import policy
from mpicluster.head.groups.policy_records import (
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
from mpicluster.request import GroupRequest, Resources

OOM = Cause.OUT_OF_MEMORY
PLAIN = GroupRequest()
LADDER = GroupRequest(tuple(Resources(memory=size) for size in (16, 32, 64)), max_retries=5)
LONG_IDLE = policy.HANDOVER_PATIENCE + 1


class Pool:
    """Hands the memory from one decision to the next."""

    def __init__(self, request=LADDER, size=1, stopped=False, **memory):
        minimum, maximum = size if isinstance(size, tuple) else (size, size)
        self.target, self.history = Target(request, minimum, maximum, stopped), History(**memory)

    def sees(self, *groups, work=True, demand=0, head=math.inf, elsewhere=False, **more):
        seen = Observed(groups, work, demand, head, **more)
        self.history, actions = policy.decide(
            self.target, self.history, seen, recipient_elsewhere=elsewhere
        )
        return actions


def ended(number, cause, **fields):
    return Group(number, phase=Phase.ENDED, trouble=cause, **{"had_tasks": True} | fields)


def queued(number, **fields):
    return Group(number, phase=Phase.QUEUED, **fields)


def lost_worker(number, cause=OOM, **fields):
    return Group(number, trouble=cause, **{"had_tasks": True, "holds_results": True} | fields)


# Why a group ended, and what comes next


@pytest.mark.parametrize("cause", [OOM, Cause.CRASH])
def test_memory_and_crashes_climb_until_the_retries_are_used_up(cause):
    pool = Pool()
    for rung in range(5):
        actions = pool.sees(ended(rung, cause, rung=rung))
        assert actions == [Retry(rung, cause, rung + 1), Submit(rung + 1)]
    assert pool.sees(ended(5, cause, rung=5)) == [Exhaust(5, cause), Submit(0)]


def test_a_nannys_kill_gets_a_larger_job_at_once_and_the_results_wait_for_it():
    pool = Pool()
    assert pool.sees(lost_worker(1)) == [Retry(1, OOM, 1), Submit(1)]
    old = Group(1, holds_results=True)
    assert pool.sees(old, queued(2, rung=1)) == []
    assert pool.sees(old, Group(2, rung=1)) == [Drain(1), Retire(1)]


def test_a_ladder_that_only_repeats_itself_restarts_in_place():
    pool = Pool(rung=2)
    assert pool.sees(lost_worker(1, rung=2)) == [Retry(1, OOM, 3, in_place=True)]


def test_siblings_that_fail_on_one_rung_pay_for_it_once():
    actions = Pool(size=2).sees(ended(1, OOM), ended(2, OOM))
    assert actions == [Retry(1, OOM, 1), Retry(2, OOM, 1), Submit(1, 2)]


def test_without_retries_a_lost_worker_is_left_to_dask_and_a_lost_job_is_given_up():
    pool = Pool(PLAIN)
    assert pool.sees(lost_worker(1)) == []
    assert pool.sees(ended(1, OOM)) == [GiveUp(1, OOM)]
    assert pool.sees() == []


def test_a_group_that_keeps_failing_with_no_task_to_blame_is_given_up():
    assert Pool(rung=5).sees(ended(1, OOM, rung=5, had_tasks=False)) == [GiveUp(1, OOM)]


@pytest.mark.parametrize("cause", [Cause.NODE_FAILURE, Cause.PREEMPTED, Cause.NOT_ACCEPTED])
@pytest.mark.parametrize(("asked", "rung"), [(LADDER, 1), (PLAIN, 0)])
def test_mishaps_are_retried_on_the_same_rung_ten_times_in_a_row(cause, asked, rung):
    pool = Pool(asked, rung=rung)
    for number in range(10):
        actions = pool.sees(ended(number, cause, rung=rung))
        assert actions == [Retry(number, cause, rung), Submit(rung)]
    assert pool.sees(ended(10, cause, rung=rung)) == [GiveUp(10, cause)]


def test_many_groups_that_are_preempted_together_are_one_mishap():
    pool = Pool(size=12)
    assert pool.sees(*(ended(n, Cause.PREEMPTED) for n in range(12)))[-1] == Submit(0, 12)
    assert pool.history.interruptions == 1


@pytest.mark.parametrize("cause", [Cause.CANCELLED, Cause.COULD_NOT_START, Cause.REFUSED])
def test_what_a_person_cancelled_or_could_not_start_is_not_retried(cause):
    pool = Pool(size=2)
    assert pool.sees(Group(1), ended(2, cause)) == [GiveUp(2, cause)]
    assert pool.sees(Group(1)) == []


def test_giving_up_one_group_does_not_cost_its_sibling_the_retry():
    actions = Pool(size=3).sees(ended(1, Cause.CANCELLED), ended(2, OOM, nodes=2))
    assert actions == [GiveUp(1, Cause.CANCELLED), Retry(2, OOM, 1), Submit(1, 2)]


def test_an_idle_end_under_adapt_resets_the_ladder():
    pool = Pool(size=(0, 2), rung=2, interruptions=4)
    assert pool.sees(Group(1, rung=2, idle_for=6), work=False) == [Drain(1), Retire(1)]
    assert pool.sees(demand=1) == [Submit(0)]
    assert pool.history.interruptions == 0


def test_the_group_that_holds_the_head_climbs_again_after_a_reset():
    pool = Pool(leaving={0: Leave.REPLACED})
    actions = pool.sees(lost_worker(0, holds_head=True), Group(3))
    assert actions[:2] == [Retry(0, OOM, 1), Submit(1)]


def test_with_no_successor_to_be_had_a_task_that_kills_the_heads_workers_fails():
    pool = Pool(rung=1, ceiling=0, leaving={0: Leave.REPLACED})
    assert pool.sees(lost_worker(0, holds_head=True)) == [Exhaust(0, OOM)]


# tasks_max


def test_a_spent_group_is_followed_by_a_small_one_which_takes_its_results():
    pool = Pool(rung=2, interruptions=3)
    large = Group(1, rung=2, spent=True, holds_results=True)
    assert pool.sees(large) == [Submit(0), Drain(1)]
    assert (pool.history.rung, pool.history.interruptions) == (0, 0)
    assert pool.sees(large, Group(2)) == [Drain(1), Retire(1)]


def test_a_spent_group_does_not_wait_if_it_has_no_results_or_another_pool_takes_them():
    leaves = [Submit(0), Drain(1), Retire(1)]
    assert Pool().sees(Group(1, spent=True)) == leaves
    assert Pool().sees(Group(1, spent=True, holds_results=True), elsewhere=True) == leaves


def test_a_small_group_that_is_spent_does_not_reset_the_ladder_under_a_large_one():
    actions = Pool(size=2, rung=1).sees(Group(1, spent=True), queued(2, rung=1))
    assert actions[0] == Submit(1)


def test_a_spent_successor_stays_until_it_has_taken_the_results():
    groups = [Group(n, spent=True, holds_results=True) for n in (1, 2)]
    assert Pool(leaving={1: Leave.SPENT}).sees(*groups) == [Drain(1), Retire(1)]


def test_a_spent_group_works_on_while_its_successor_stays_queued():
    pool = Pool(leaving={1: Leave.SPENT})
    waiting = Group(1, spent=True, holds_results=True, idle_for=LONG_IDLE)
    assert pool.sees(waiting, queued(2), work=False) == [Drain(1)]
    assert pool.sees(waiting, queued(2)) == [Resume(1)]
    working = Group(1, holds_results=True, busy=True)
    assert pool.sees(working, queued(2)) == []
    assert pool.sees(working, Group(2)) == [Drain(1)]


def test_a_failed_group_gives_up_its_results_only_to_let_waiting_work_start():
    pool = Pool(rung=1, leaving={1: Leave.REPLACED})
    old = Group(1, holds_results=True, idle_for=LONG_IDLE)
    assert pool.sees(old, queued(2, rung=1), work=False) == []
    assert pool.sees(old, Group(2, rung=1, phase=Phase.STARTING)) == []
    assert pool.sees(old, queued(2, rung=1)) == [Retire(1, force=True)]


# Walltime


@pytest.mark.parametrize(("walltime", "lead"), [(20, 10), (60, 30), (1200, 300), (86400, 900)])
def test_the_lead_time_follows_the_walltime(walltime, lead):
    assert policy.lead_time(walltime) == lead


def test_before_the_walltime_a_successor_is_submitted_once_and_takes_over():
    pool = Pool()
    assert pool.sees(Group(1, busy=True, time_left=901)) == []
    old = Group(1, busy=True, time_left=899)
    assert pool.sees(old) == [Expire(1), Submit(0)]
    assert pool.sees(old, queued(2)) == []
    assert pool.sees(old, Group(2)) == [Drain(1)]
    last_moment = Group(1, busy=True, time_left=50)
    assert pool.sees(last_moment, Group(2)) == [Drain(1), Retire(1, force=True)]


def test_an_expired_group_whose_successor_is_queued_gets_no_second_one():
    pool = Pool(rung=1, leaving={1: Leave.EXPIRING})
    assert pool.sees(ended(1, Cause.WALLTIME), queued(2, rung=1)) == []


def test_no_successor_is_submitted_that_the_head_would_not_live_to_use():
    assert Pool().sees(Group(1, busy=True, time_left=100), head=110) == []


@pytest.mark.parametrize(("size", "nodes"), [(0.1, 1), (1.5, 2), (9, 4)])
def test_results_alone_earn_as_few_nodes_as_hold_them(size, nodes):
    old = Group(1, nodes=4, holds_results=True, results_size=size, time_left=100)
    assert Pool(size=4).sees(old, work=False) == [Expire(1), Submit(0, nodes)]


def test_results_earn_a_second_successor_only_after_new_work():
    pool, old = Pool(dormant=True, has_renewed=True), Group(2, holds_results=True, time_left=100)
    assert pool.sees(old, work=False) == []
    assert pool.sees(replace(old, time_left=50), work=False) == [DropResults(2)]
    assert pool.sees(old, work=False, has_new_work=True) == [Expire(2), Submit(0)]


def test_a_job_that_was_bought_for_results_goes_with_them():
    pool = Pool(dormant=True, has_renewed=True)
    assert pool.sees(Group(2, idle_for=60), work=False) == [Drain(2), Retire(2)]


def test_scaled_to_nothing_the_smallest_group_takes_all_results():
    groups = [Group(n, nodes=n, holds_results=True, results_size=0.1) for n in (1, 2)]
    assert Retire(2, into=(1,)) in Pool(size=0).sees(*groups, work=False)


@pytest.mark.parametrize(("time_left", "is_exchanged"), [(3000, True), (1000, False)])
def test_scaled_to_nothing_a_large_holder_is_exchanged_if_that_is_cheaper(time_left, is_exchanged):
    holder = Group(1, nodes=2, holds_results=True, time_left=time_left)
    assert (Submit(0, 1) in Pool(size=0).sees(holder, work=False)) == is_exchanged


def test_results_alone_get_a_successor_on_the_same_rung_whatever_the_demand():
    pool = Pool(size=(0, 4), dormant=True)
    old = Group(1, holds_results=True, time_left=100)
    assert pool.sees(old, work=False) == [Expire(1), Submit(0)]
    assert pool.sees(old, queued(2, idle_for=LONG_IDLE), work=False) == []


def test_a_group_that_expires_with_nothing_to_do_is_replaced_only_when_work_comes():
    pool = Pool(rung=1)
    assert pool.sees(Group(1, rung=1, time_left=100), work=False) == []
    assert pool.sees(ended(1, Cause.WALLTIME, rung=1, had_tasks=False), work=False) == []
    assert pool.sees(work=False) == []
    assert pool.sees() == [Submit(0)]


@pytest.mark.parametrize("asked", [LADDER, PLAIN])
def test_a_walltime_is_a_normal_end(asked):
    pool = Pool(asked, interruptions=3)
    assert (pool.sees(ended(1, Cause.WALLTIME)), pool.history.interruptions) == ([Submit(0)], 0)


@pytest.mark.parametrize(
    ("tasks", "rung"), [({}, 0), ({"is_retrying": True}, 1), ({"needed_rung": 2}, 2)]
)
def test_a_successor_is_as_large_as_unfinished_tasks_need(tasks, rung):
    old = Group(1, rung=1, busy=True, time_left=500)
    assert Pool(rung=1).sees(old, **tasks) == [Expire(1), Submit(rung)]


def test_a_group_that_has_no_time_for_what_waits_hands_over_as_soon_as_it_is_idle():
    assert Pool().sees(Group(1, is_late=True, busy=True, time_left=2000)) == []
    assert Pool().sees(Group(1, is_late=True, time_left=2000)) == [Expire(1), Submit(0), Retire(1)]


# Size


@pytest.mark.parametrize("phase", [Phase.QUEUED, Phase.STARTING, Phase.RUNNING, Phase.SILENT])
def test_growing_counts_every_group_that_may_still_be_there(phase):
    assert Pool(size=5).sees(Group(1, nodes=2, phase=phase)) == [Submit(0, 3)]


def test_shrinking_takes_queued_groups_first_then_idle_then_busy_ones():
    groups = [queued(1), Group(2), Group(3, busy=True), Group(4, busy=True)]
    assert Pool(size=3).sees(*groups) == [Cancel(1)]
    assert Pool(size=2).sees(*groups) == [Cancel(1), Drain(2), Retire(2)]
    assert Pool(size=1).sees(*groups) == [Cancel(1), Drain(2), Retire(2), Drain(4)]


@pytest.mark.parametrize("size", [4, (0, 4)])
def test_a_queued_group_that_is_too_large_is_exchanged_before_a_running_one_goes(size):
    actions = Pool(size=size).sees(Group(1, busy=True), queued(2, nodes=4), demand=9)
    assert actions == [Submit(0, 3), Cancel(2)]


def test_a_running_group_that_is_too_large_hands_over_to_a_smaller_one():
    assert Pool().sees(Group(1, nodes=3, holds_results=True)) == [Submit(0), Drain(1)]


def test_scaling_to_zero_keeps_the_last_copy_of_results_and_the_head():
    assert Pool(size=0).sees(Group(1, holds_results=True, idle_for=LONG_IDLE)) == [Drain(1)]
    assert Pool(size=0).sees(Group(0, holds_head=True)) == []


def test_shrinking_keeps_the_queued_group_that_a_failed_task_waits_for():
    assert Pool(rung=1).sees(Group(1), queued(2, rung=1)) == [Drain(1), Retire(1)]


def test_a_full_pool_still_gets_the_rung_that_a_failed_task_waits_for():
    pool = Pool(size=(0, 2))
    actions = pool.sees(Group(1, busy=True), ended(2, OOM), demand=1)
    assert actions == [Retry(2, OOM, 1), Submit(1)]
    assert pool.history.leaving == {1: Leave.REPLACED}


@pytest.mark.parametrize(("demand", "nodes"), [(0, 1), (3, 3), (99, 4)])
def test_adapt_follows_the_demand_within_its_bounds(demand, nodes):
    assert Pool(size=(1, 4)).sees(demand=demand) == [Submit(0, nodes)]


def test_adapt_lets_a_group_go_only_after_it_has_been_idle_a_while():
    pool = Pool(size=(0, 4))
    assert pool.sees(Group(1, idle_for=1), Group(2, busy=True), demand=1) == []
    assert pool.sees(Group(1, idle_for=6), Group(2, busy=True), demand=1) == [Drain(1), Retire(1)]


def test_adapt_too_cancels_a_queued_group_before_one_that_has_idled_longer():
    pool, idle = Pool(size=(0, 2)), Group(1, holds_results=True, idle_for=60)
    assert pool.sees(idle, queued(2), work=False, demand=1) == []
    assert pool.sees(idle, queued(2, idle_for=6), work=False, demand=1) == [Cancel(2)]


def test_adapt_exchanges_a_large_group_for_its_minimum_after_a_long_pause():
    pool = Pool(size=(1, 10))
    assert pool.sees(Group(1, nodes=10, idle_for=6), work=False) == []
    long_idle = Group(1, nodes=10, idle_for=policy.SHRINK_SECONDS)
    assert pool.sees(long_idle, work=False) == [Submit(0), Drain(1), Retire(1)]


def test_a_stop_during_a_retry_dismisses_all_but_the_head_and_submits_nothing():
    groups = [Group(0, holds_head=True), ended(1, OOM), lost_worker(2), queued(3)]
    assert Pool(size=9, stopped=True).sees(*groups) == [Retire(2, force=True), Cancel(3)]
