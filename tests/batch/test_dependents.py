from hypothesis import given
from hypothesis import strategies as st

from mpicluster.batch.dependents import Waiting, find_dependents


@st.composite
def queues(draw, cycles=False):
    """Jobs 0 and 1 run. Each of the others waits for all, or for any, of some jobs."""
    jobs = []
    for number in range(2, draw(st.integers(3, 9))):
        parents = st.frozensets(st.integers(0, 8 if cycles else number - 1).map(str), max_size=3)
        jobs.append(
            Waiting(str(number), **{draw(st.sampled_from(["all_of", "any_of"])): draw(parents)})
        )
    return draw(st.permutations(jobs))


def hopeless(root, jobs):
    lost = {root}
    for _ in jobs:
        lost |= {j.id for j in jobs if j.all_of & lost or (j.any_of and j.any_of <= lost)}
    return lost - {root}


@given(queues() | queues(cycles=True))
def test_exactly_the_jobs_that_can_no_longer_run_are_doomed_and_the_reprieved_are_reported(jobs):
    doomed, left = find_dependents(["0"], jobs)
    assert sorted(doomed) == sorted(hopeless("0", jobs))
    touched = {job.id for job in jobs if job.any_of & {"0", *doomed}}
    assert sorted(left) == sorted(touched - set(doomed))


@given(queues())
def test_no_job_is_cancelled_before_one_that_waits_for_it(jobs):
    doomed = find_dependents(["0"], jobs).doomed
    for job in (job for job in jobs if job.id in doomed):
        assert not (job.all_of | job.any_of) & set(doomed[: doomed.index(job.id)])


def test_a_job_that_is_stopped_itself_is_no_dependent():
    jobs = [Waiting("2", frozenset("1")), Waiting("3", any_of=frozenset("12"))]
    assert find_dependents(["1", "2"], jobs) == (["3"], [])


def test_a_long_chain_is_followed_to_its_end():
    chain = [Waiting(str(n + 1), frozenset([str(n)])) for n in range(5000)]
    assert find_dependents(["0"], chain).doomed == [str(n) for n in range(5000, 0, -1)]
