"""Today's code loads and closes a cluster that the last release has left running."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, cli, python, until

START = """
    cluster = {call}
    cluster.wait()
    print(__import__("mpicluster").__file__)
"""
CLOSE = """
    import mpicluster
    cluster = mpicluster.MPICluster.load()
    {more}
    cluster.close()
    info = cluster.info()
    assert info.cause == "stopped" and all(job.state == "ended" for job in info.jobs), info
"""


@pytest.mark.parametrize("system", ["local", "slurm"], indirect=True)
def test_it_is_loaded_used_and_closed(system, release, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(release))
        started = python(START.format(call=system.call(max_retries=1)))
    assert started.stdout.startswith(str(release))
    use = "assert cluster.get_client().submit(divmod, 1, 0).exception() and cluster.info().workers"
    python(CLOSE.format(more=use))


@pytest.mark.parametrize("system", ["slurm"], indirect=True)
def test_after_an_upgrade_in_place_its_next_job_says_why_it_cannot_join(
    system, release, monkeypatch
):
    site = Path("site").absolute()
    shutil.copytree(release, site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    python(START.format(call=system.call(max_retries=1)))
    shutil.rmtree(site / "mpicluster")
    shutil.copytree(ROOT / "mpicluster", site / "mpicluster")
    shutil.copytree(ROOT / "templates", site / "mpicluster/templates")
    cli("scale", "2")
    until(lambda: "mpicluster has been upgraded since its head started" in cli("status").stdout)
    python(CLOSE.format(more=""))
