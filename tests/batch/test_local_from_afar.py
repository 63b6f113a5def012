"""A local job as another host sees it."""

import os
import time

import pytest

from mpicluster.base.states import Cause, JobState
from mpicluster.batch.systems import local


def elsewhere(silence):
    entry = local.Entry("token", "login9", 1, "0", (), JobState.RUNNING, "")
    path = local.entry_path("123456")
    path.parent.mkdir(parents=True)
    path.write_text(str(entry))
    os.utime(path, (time.time() - silence,) * 2)
    return local.look("123456")


@pytest.mark.parametrize(
    ("silence", "state", "cause"),
    [(60, "running", None), (300, "unknown", None), (1000, "ended", Cause.NODE_FAILURE)],
)
def test_it_is_lost_only_after_a_long_silence(silence, state, cause):
    assert elsewhere(silence)[:2] == (state, cause)
