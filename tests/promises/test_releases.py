"""The release, installed from its commit, and today's code each drive the other's live cluster."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, python

START = """
    cluster = {call}
    cluster.wait()
    print(__import__("mpicluster").__file__)
"""
DRIVE = """
    import mpicluster, tasks
    cluster = mpicluster.MPICluster.load()
    client = cluster.get_client()
    cluster.scale(2)
    cluster.wait()
    assert (cluster.info().nodes, cluster.info().workers) == (2, 2)
    from urllib.request import HTTPCookieProcessor, Request, build_opener
    link = cluster.dashboard_link.replace("/status", "/health")
    page = Request(link, headers={{"Accept": "text/html"}})
    assert build_opener(HTTPCookieProcessor).open(page).read() == b"ok"
    {more}
    error = client.submit(tasks.fill_memory, 500).exception()
    assert isinstance(error, mpicluster.AttemptsExhausted), error
    cluster.close()
    info = cluster.info()
    assert info.cause == "stopped" and all(job.state == "ended" for job in info.jobs), info
    print(mpicluster.__file__)
"""


@pytest.mark.parametrize("system", ["slurm"], indirect=True)
@pytest.mark.parametrize("starter", ["release", "today"])
def test_each_loads_drives_and_closes_the_others_cluster(system, release, starter, monkeypatch):
    def runs_the_release(code, is_release):
        monkeypatch.setenv("PYTHONPATH", str(release) if is_release else "")
        return python(code).stdout.startswith(str(release))

    call = system.call(name="theirs", memory="500M", max_retries=1)
    assert runs_the_release(START.format(call=call), starter == "release") == (starter == "release")
    drive = DRIVE.format(more="assert client.submit(getattr, cluster, 'name').result() == 'theirs'")
    assert runs_the_release(drive, starter == "today") == (starter == "today")


def test_a_head_of_the_release_goes_on_after_an_upgrade_in_place(local, release, monkeypatch):
    """Its next groups run today's code."""
    site = Path("site").absolute()
    shutil.copytree(release, site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    python(START.format(call=local.call(name="theirs", memory="500M", max_retries=1)))
    shutil.rmtree(site / "mpicluster")
    shutil.copytree(ROOT / "mpicluster", site / "mpicluster")
    shutil.copytree(ROOT / "templates", site / "mpicluster/templates")
    python(DRIVE.format(more=""))
