from pathlib import Path

import pytest

from mpicluster import ClusterFailed


def test_a_job_names_the_version_of_dask_that_it_cannot_use(local, folder):
    Path("sitecustomize.py").write_text(
        "import sys\nif 'rank' in sys.orig_argv:\n"
        "    import distributed\n    del distributed.Scheduler._reschedule"
    )
    with pytest.raises(ClusterFailed, match=r"cannot use distributed 20\S+ .*_reschedule"):
        local.start(env={"PYTHONPATH": folder}).wait()
