"""Stopping from outside, by spec or selector, and with dependent jobs."""

from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import cli, ended, until

import mpicluster
from mpicluster import InvalidRequest, MPICluster

QUEUED = "system: slurm\nqueue: closed\ncpus-per-task: 1\n"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def live():
    return sorted(cluster.job_id for cluster in MPICluster.list())


def ids(stopped):
    return sorted(info.job_id for info in stopped.clusters)


def test_a_spec_stops_its_own_clusters_and_none_of_a_siblings(slurm):
    spec = write("a/my.yaml", QUEUED)  # no name and no pools, so all are called dask_job
    write("b/my.yaml", QUEUED)
    queued = MPICluster.from_spec(spec)
    running = MPICluster.from_spec("a/../a/my.yaml", queue="compute", memory="1G")
    sibling = MPICluster.from_spec("b/my.yaml")
    own = sorted([queued.job_id, running.job_id])
    running.wait()

    spec.write_text("now: [broken")
    Path("link.yaml").symlink_to(spec.absolute())
    Path("folder-link").symlink_to("a")
    for way in ("link.yaml", "folder-link/my.yaml", "b/../a/my.yaml"):
        assert ids(mpicluster.stop(spec=way, dry_run=True)) == own
    assert cli("stop", "a/my.yaml", "--dry-run").stdout.count("Would stop") == 2
    assert len(live()) == 3

    spec.unlink()
    assert cli("stop", "a/my.yaml").stdout.count("Stopped dask_job") == 2
    assert not any(map(slurm.has_job, own))
    assert live() == [sibling.job_id]
    assert "Nothing matched" in cli("stop", "a/my.yaml").stdout


def test_the_copy_in_a_workdir_stops_only_that_submission(slurm):
    typed = '\ufeffname: "ens-{{ dir }}"\r\n' + QUEUED
    spec = write("r1/my.yaml", typed)
    first, second = MPICluster.from_spec(spec), MPICluster.from_spec(spec)
    (copy,) = first.workdir.rglob("spec.yaml")
    assert copy.read_bytes() == spec.read_bytes()
    assert "name: ens-r1" in copy.with_name("spec.resolved.yaml").read_text()
    cli("stop", copy)
    assert live() == [second.job_id]


def test_stop_selects_by_name_glob_tag_and_workdir(slurm):
    names = {"ens-1": "a", "ens-10": "a", "ens-2": "b", "other": "b", "x[1]": "c"}
    made = {name: slurm.start(queue="closed", name=name, tags=[tag]) for name, tag in names.items()}

    def selected(*targets, **selectors):
        return sorted(i.name for i in mpicluster.stop(*targets, **selectors, dry_run=True).clusters)

    assert selected("ens-1") == selected(name="ens-1") == ["ens-1"]
    assert selected("ens-*") == ["ens-1", "ens-10", "ens-2"]
    assert selected("x[1]") == ["x[1]"]
    assert selected(tag="b") == ["ens-2", "other"]
    assert selected(workdir=made["other"].workdir) == ["other"]
    assert selected("ens") == selected(name="nothing") == []
    with pytest.raises(InvalidRequest, match="Say what to stop"):
        mpicluster.stop()
    assert len(live()) == 5
    cli("stop", "--tag", "a", "other")
    assert len(live()) == 2
    cli("stop", "--all")
    assert live() == []


def test_every_kind_of_dependent_is_cancelled_and_none_ever_starts(slurm, folder):
    cluster = slurm.start(name=folder.name)
    ours, other = cluster.job_id, slurm.submit_plain("sleep 600")

    def chained(*options):
        return slurm.own(slurm.sbatch(f"touch {folder}/started-$SLURM_JOB_ID", *options))

    doomed = [chained(f"--dependency={kind}:{ours}") for kind in ("afterok", "afterany")]
    doomed += [
        chained(f"--dependency=afternotok:{ours}"),
        chained(f"--dependency=afterany:{ours}:{other}"),
        chained(f"--dependency=afterany:{other},afterok:{ours}"),
        chained("--dependency=singleton", f"--job-name={folder.name}"),
        array := chained(f"--dependency=afterany:{ours}", "--array=1-3"),
        chained(f"--dependency=afternotok:{array}_2"),
        chained(f"--dependency=afterany:{doomed[0]}?afternotok:{doomed[1]}"),
    ]
    doomed.append(chained(f"--dependency=afterany:{doomed[-1]}"))
    follower = slurm.start(after=cluster)
    doomed.append(follower.job_id)
    either = chained(f"--dependency=afternotok:{ours}?afterok:{other}")
    cluster.wait()

    assert "Would cancel" in cli("stop", cluster.workdir, "--dependents", "--dry-run").stdout
    assert all(map(slurm.has_job, doomed))
    printed = cli("stop", cluster.workdir, "--dependents").stdout
    assert f"Left job {either}" in printed
    assert printed.count("Cancelled the dependent job") == len(doomed)
    assert not any(map(slurm.has_job, [ours, *doomed]))
    assert slurm.has_job(other)
    assert slurm.has_job(either)
    assert list(Path().glob("started-*")) == []
    assert ended(follower).cause == "stopped"


def test_without_the_flag_a_busy_job_completes_and_afterok_jobs_run(slurm, folder):
    with slurm.start() as cluster:
        job_id = cluster.job_id
        slurm.own(slurm.sbatch(f"touch {folder}/followed", f"--dependency=afterok:{job_id}"))
        busy = Client(cluster).submit(tasks.wait_for, "never", "started")
        until(Path("started").exists)
    assert busy.cancelled()
    assert slurm.state(job_id) == "COMPLETED"
    until(Path("followed").exists)


def test_a_job_that_does_not_obey_is_cancelled(slurm):
    cluster = slurm.start(job_extra="touch started; sleep 600")
    until(Path("started").exists)
    job_id = cluster.job_id
    cluster.close()
    assert slurm.state(job_id) == "CANCELLED"
    assert cluster.info().cause == "stopped"
