import math

import pytest

from mpicluster.head.lifetime import LINGER, Signs, next_end
from mpicluster.store.record import lease_period


def signs(driver=0, work=0, idle=None, **more):
    return Signs(driver, work, work if idle is None else idle, **more)


@pytest.mark.parametrize("seen", [signs(), signs(driver=10**6), signs(work=10**6)])
def test_a_driver_or_work_holds_the_cluster(seen):
    assert next_end(900, None, seen) is None


@pytest.mark.parametrize("seen", [signs(driver=100, work=5000), signs(driver=5000, work=100)])
def test_grace_counts_from_whichever_went_last(seen):
    assert next_end(900, None, seen) == (800, "no driver and no work for 15:00 (grace)")


def test_no_grace_is_never():
    assert next_end(None, None, signs(driver=10**6, work=10**6)) is None


def test_idle_timeout_ends_a_cluster_under_a_driver_but_not_before_it_has_workers():
    assert next_end(900, 60, signs(work=61)) == (-1, "no task for 1:00 (idle_timeout)")
    assert next_end(900, 60, signs(work=7200, idle=0)) is None


def test_the_soonest_end_is_the_one_that_is_named():
    assert "grace" in next_end(30, 60, signs(driver=10, work=10)).because
    assert "idle_timeout" in next_end(90, 60, signs(driver=10, work=10)).because


def test_close_when_done_waits_for_the_work_but_not_for_the_driver():
    assert next_end(900, 60, signs(driver=10**6, close_when_done=True)).seconds == math.inf
    assert next_end(None, None, signs(work=LINGER, close_when_done=True)).seconds == 0


@pytest.mark.parametrize("grace", [1, 900, math.inf])
def test_a_lease_is_renewed_several_times_within_grace(grace):
    assert 0 < lease_period(grace) <= min(30, grace / 5)
