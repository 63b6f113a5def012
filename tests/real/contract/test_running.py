"""Starting, finding again, and closing: the same on every batch system."""

from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import ended, python, until

from mpicluster import ClusterFailed, MPICluster


def test_a_cluster_computes_across_nodes_is_loaded_elsewhere_and_closes(system):
    cluster = system.start(nworkers=2, cpus_per_task=2, processes=2, memory="2G")
    client = Client(cluster)
    cluster.wait()
    assert (cluster.status, cluster.info().workers) == ("R", 4)
    assert repr(cluster).startswith("Running: time: ")
    assert client.submit(sum, client.map(abs, range(-10, 0))).result() == 55
    assert len(set(client.run(tasks.host).values())) == (1 if system.name == "local" else 2)

    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    assert [worker["nthreads"] for worker in workers] == [1] * 4
    assert all(0.6 * 2**30 < worker["memory_limit"] < 2**30 for worker in workers)

    job_id = cluster.job_id
    assert system.has_job(job_id)
    client.close()
    loaded = python("""
        from mpicluster import MPICluster
        cluster = MPICluster.load()
        print(cluster.job_id, cluster.status)
        cluster.close()
    """)
    assert loaded.stdout.split() == [job_id, "R"]
    assert not system.has_job(job_id)
    assert (cluster.status, cluster.job_id, repr(cluster)) == (None, None, "No cluster running")
    with pytest.raises(ValueError, match=r"^Cluster was closed, submit a new one"):
        MPICluster.load()


def test_odd_text_stays_text_and_the_workdir_may_have_spaces(system):
    name = "a b $(touch x) `touch y` <b>'\"é"
    value = "$HOME 'q' \\ \n#SBATCH -x\n#$ -l x\n#PBS -l x\nend"
    cluster = system.start(name=name, workdir="my runs/one", env={"ODD": value})
    assert cluster.workdir == Path.cwd() / "my runs/one"
    seen = Client(cluster).submit(lambda: __import__("os").environ["ODD"]).result()
    assert seen == value
    assert MPICluster.load(name).job_id == cluster.job_id
    assert not list(Path.cwd().rglob("[xy]"))


def test_an_import_error_is_the_cause(system):
    Path("broken/distributed").mkdir(parents=True)
    Path("broken/distributed/__init__.py").write_text("import no_such_module")
    cluster = system.start(env={"PYTHONPATH": Path.cwd() / "broken"})
    with pytest.raises(ClusterFailed, match=r"could not start.*No module named 'no_such_module'"):
        Client(cluster)
    assert ended(cluster).cause == "could not start"
    assert repr(cluster).startswith("Failed")
    assert MPICluster.load().status == "F"


def test_a_failing_job_extra_shows_its_log_lines(system):
    cluster = system.start(job_extra=["echo 'module foo is unknown' >&2", "exit 99"])
    with pytest.raises(ClusterFailed, match=r"(?s)exit status 99.*module foo is unknown"):
        cluster.wait()
    ended(cluster)


def test_a_job_that_a_person_cancels_says_so(system):
    cluster = system.start()
    cluster.wait()
    system.cancel(cluster.job_id)
    info = ended(cluster)
    assert (info.status, info.cause) == ("F", "cancelled")


@pytest.mark.long
def test_the_walltime_is_kept_and_is_the_cause(system):
    cluster = system.start(walltime="1m" if system.name in ("slurm", "lsf") else "25s")
    until(lambda: cluster.status == "F", timeout=240)
    assert "reached its walltime" in ended(cluster).error
