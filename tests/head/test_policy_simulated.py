"""Whole pools over time. `simulation.check_decision` holds after every decision of every test."""

from dataclasses import replace

import pytest
from head.simulation import TICK, Scenario, Work, World
from hypothesis import given, settings
from hypothesis import strategies as st

from mpicluster.base.states import Cause
from mpicluster.head.groups import policy
from mpicluster.head.groups.policy_records import Submit
from mpicluster.request import GroupRequest, Resources

EXAMPLES = 40
SHORT, LONG = 1200, 4800
TIMES = st.integers(1, 60).map(lambda ticks: ticks * TICK)
SIZES = st.tuples(st.integers(0, 3), st.integers(1, 3)).map(lambda pair: (min(pair), pair[1]))
ENDS = st.sampled_from(
    [Cause.CRASH, Cause.OUT_OF_MEMORY, Cause.NODE_FAILURE, Cause.PREEMPTED, Cause.CANCELLED]
)
FATES = st.sampled_from([None, Cause.NOT_ACCEPTED, Cause.REFUSED, Cause.COULD_NOT_START])
RESIZES = st.tuples(TIMES, st.just("resize"), SIZES)
FAULTS = st.one_of(
    st.tuples(TIMES, st.just("end_job"), st.tuples(ENDS, st.integers(0, 3))),
    st.tuples(TIMES, st.just("end_all_jobs"), ENDS),
    st.tuples(TIMES, st.just("spoil_submissions"), st.lists(FATES, min_size=1, max_size=3)),
    st.tuples(TIMES, st.just("spoil_submissions"), st.just([Cause.NOT_ACCEPTED] * 12)),
    st.tuples(TIMES, st.just("lose_replies"), st.sampled_from([20, 100])),
    RESIZES,
)


def ladder(memory=(1,), tasks_max=(None,), walltime=(SHORT,), max_retries=5):
    columns = {"memory": memory, "tasks_max": tasks_max, "walltime": walltime}
    rungs = [
        Resources(**{key: values[min(k, len(values) - 1)] for key, values in columns.items()})
        for k in range(max(map(len, columns.values())))
    ]
    return GroupRequest(tuple(rungs), max_retries)


@st.composite
def scenarios(draw, events=FAULTS, max_retries=(0, 1, 2, 5), troubles=True):
    request = ladder(
        draw(st.sampled_from([(1, 2, 4), (1, 4), (1,)])),
        draw(st.sampled_from([(None,), (100, 1), (3, 1), (1,)])),
        draw(st.sampled_from([(SHORT,), (SHORT, LONG)])),
        draw(st.sampled_from(max_retries)),
    )
    kinds = [Work(), Work(seconds=60), Work(memory=2), Work(memory=4), Work(memory=99)]
    if troubles:
        kinds += [Work(crashes=1), Work(crashes=10**6), Work(is_parent=True)]
    arrivals = st.sampled_from([0, 0, 100, 500])
    work = st.builds(lambda kind, at: replace(kind, arrives=at), st.sampled_from(kinds), arrivals)
    shares_head = draw(st.sampled_from([False, False, False, True]))
    return Scenario(
        request,
        tuple(draw(st.lists(work, min_size=1, max_size=6))),
        size=draw(SIZES),
        events=tuple(draw(st.lists(events, max_size=4))),
        capacity=draw(st.sampled_from([100, 3])) + 3 * shares_head,
        waits=draw(st.sampled_from([(TICK, TICK), (TICK, 200), (200, 200)])),
        keeps_results=draw(st.booleans()),
        system_kills=draw(st.booleans()),
        shares_head=shares_head,
    )


@settings(max_examples=3 * EXAMPLES)
@given(scenarios())
def test_whatever_befalls_a_pool_its_work_ends_and_no_job_is_left(scenario):
    world = World(scenario).finish_work()
    attempts = scenario.request.max_retries + 1
    allowance = 3 * attempts * len(scenario.work) + (policy.MAX_INTERRUPTIONS + 2) * len(
        scenario.events
    )
    assert len(world.submitted) <= 3 + allowance

    world.release_results()
    world.resize((0, 3))
    world.run_for(150)
    assert [job for job in world.jobs if not job.holds_head] == []


@settings(max_examples=EXAMPLES)
@given(scenarios(), TIMES)
def test_a_stop_at_any_moment_is_followed_by_no_submission_and_leaves_no_job(scenario, time):
    world = World(replace(scenario, events=(*scenario.events, (time, "stop", None))))
    world.finish_work().run_for(150)
    submits = [at for at, action in world.actions if isinstance(action, Submit)]
    assert max(submits, default=0) < time
    assert [job for job in world.jobs if not job.holds_head] == []


@settings(max_examples=EXAMPLES)
@given(scenarios(RESIZES, max_retries=(2, 5), troubles=False))
def test_exactly_the_tasks_that_fit_no_rung_fail(scenario):
    most = scenario.request.ladder[-1].memory
    for task in World(scenario).finish_work().tasks:
        assert (task.state == "failed") == (task.work.memory > most)


@settings(max_examples=EXAMPLES)
@given(scenarios(RESIZES, troubles=False))
def test_retiring_and_resizing_never_compute_a_result_twice(scenario):
    work = tuple(replace(work, memory=1) for work in scenario.work)
    world = World(replace(scenario, work=work, keeps_results=True, capacity=100)).finish_work()
    world.run_for(SHORT + 100)  # through a walltime
    assert [(task.state, task.runs) for task in world.tasks] == [("held", 1)] * len(work)


@settings(max_examples=EXAMPLES)
@given(scenarios(RESIZES, troubles=False), st.integers(0, 2))
def test_with_no_work_an_adaptive_pool_comes_to_rest_at_its_minimum(scenario, minimum):
    work = tuple(replace(work, memory=1) for work in scenario.work)
    request = ladder(walltime=(10**5,))
    world = World(replace(scenario, request=request, work=work, shares_head=False)).finish_work()
    world.release_results()
    world.resize((minimum, 3))
    world.run_for(400)
    assert sum(job.nodes for job in world.jobs) == minimum


def test_the_large_allocation_is_handed_back_after_the_task_that_needed_it():
    work = (Work(memory=4), Work(arrives=300), Work(arrives=300))
    world = World(Scenario(ladder((1, 2, 4), tasks_max=(100, 1)), work)).finish_work()
    assert [rung for rung, _ in world.submitted] == [0, 1, 2, 0]
    assert [task.state for task in world.tasks] == ["done"] * 3


def test_tasks_max_does_not_hang_where_the_successor_needs_the_same_nodes():
    request = ladder(tasks_max=(2,), max_retries=0)
    world = World(Scenario(request, (Work(),) * 6, capacity=1, keeps_results=True)).finish_work()
    assert world.now < SHORT / 2
    assert [task.runs for task in world.tasks] == [1] * 6


@pytest.mark.parametrize("site", [{"waits": (TICK, 300)}, {"system_kills": True}])
def test_two_large_tasks_do_not_destroy_each_others_results_for_ever(site):
    work = (Work(memory=2), Work(memory=2, arrives=600))
    request = ladder((1, 2), tasks_max=(100, 1))
    world = World(Scenario(request, work, keeps_results=True, **site)).finish_work()
    assert [task.state for task in world.tasks] == ["held"] * 2


def test_a_task_that_waits_for_others_does_not_block_the_groups_that_run_them():
    work = (Work(is_parent=True), Work(), Work(), Work())
    world = World(Scenario(ladder(tasks_max=(1,), max_retries=0), work)).finish_work()
    assert [task.runs for task in world.tasks] == [1] * 4


def test_a_batch_system_that_never_accepts_a_job_is_asked_eleven_times():
    events = ((TICK, "spoil_submissions", [Cause.NOT_ACCEPTED] * 100),)
    world = World(Scenario(ladder(), (Work(),), events=events)).finish_work()
    assert (len(world.submitted), world.tasks[0].state) == (11, "failed")


@settings(max_examples=EXAMPLES)
@given(scenarios())
def test_after_the_last_task_at_most_one_job_is_bought_and_all_end(scenario):
    world = World(replace(scenario, shares_head=False)).finish_work()
    world.run_for(200)
    world.fates.clear()
    world.run_for(200)
    bought = len(world.submitted)
    world.run_for(3 * LONG)
    assert world.jobs == []
    # One more if it was still queued when its results were lost, so that they had to be computed.
    assert len(world.submitted) - bought <= 1 + sum(task.runs > 1 for task in world.tasks)
