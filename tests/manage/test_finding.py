"""Workdirs, `load`, `reuse` and `clean`. These jobs only wait, which is all that it takes."""

import json
import os
import pickle
from pathlib import Path

import pytest
from distributed import Client
from support import cli, ended, python

from mpicluster import ClusterError, InvalidRequest, MPICluster
from mpicluster.store import registry

IDLE = {"job_extra": "sleep 600 & wait"}
FAILING = {"job_extra": "echo no luck; exit 3"}


def test_load_says_when_nothing_was_created():
    for target in (None, "name", "./folder"):
        with pytest.raises(ValueError, match=r"^Cluster has not been created\."):
            MPICluster.load(target)


def test_load_takes_the_newest_from_here_else_the_only_one_else_lists_them(local, folder):
    for name in ("here", "elsewhere"):
        Path(name).mkdir()
    os.chdir("here")
    older = local.start(name="older", **IDLE)
    os.chdir(folder / "elsewhere")
    assert MPICluster.load().workdir == older.workdir

    os.chdir(folder / "here")
    newer = local.start(name="newer", **IDLE)
    assert MPICluster.load().workdir == newer.workdir
    os.chdir(folder / "elsewhere")
    with pytest.raises(ValueError, match=r"(?s)^Cluster has not been created\..*older.*newer"):
        MPICluster.load()
    for target in ("older", older.workdir, str(older.workdir)):
        assert MPICluster.load(target).job_id == older.job_id
    with pytest.raises(ValueError, match="did you mean older"):
        MPICluster.load("oldre")
    assert pickle.loads(pickle.dumps(older)).job_id == older.job_id


def test_logs_prefers_an_ended_cluster_from_here_to_a_live_one_from_elsewhere(local, folder):
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    local.start(**IDLE)
    os.chdir(folder)
    ended(local.start(**FAILING))
    assert "no luck" in cli("logs").stdout


def test_reuse_returns_the_live_cluster_unless_the_request_differs(local):
    first = local.start(name="mine", reuse=True, **IDLE)
    assert local.start(name="mine", reuse=True, **IDLE).job_id == first.job_id
    with pytest.raises(InvalidRequest, match="different memory"):
        local.start(name="mine", reuse=True, memory="2G", **IDLE)
    with pytest.raises(InvalidRequest, match="needs a name"):
        local.start(reuse=True)
    assert len(MPICluster.list()) == 1


def test_a_workdir_with_a_live_cluster_is_refused(local):
    first = local.start(name="first", workdir="w", **IDLE)
    with pytest.raises(InvalidRequest, match=f"live cluster 'first' \\(job {first.job_id}\\)"):
        local.start(workdir="w")


def test_a_dead_clusters_workdir_is_used_again_and_clean_keeps_the_users_files(local):
    own = ["pixi.lock", "worker-notes.txt", "slurm-1.out", "scheduler.log"]
    Path("w").mkdir()
    for name in own:
        Path("w", name).write_text(name)
    dead = local.start(name="dead", workdir="w", **FAILING)
    ended(dead)
    dead.scheduler_file.write_text(json.dumps({"address": "tls://127.0.0.1:1"}))
    in_default_place = local.start(**FAILING)
    ended(in_default_place)

    cluster = local.start(workdir="w")
    assert Client(cluster).submit(abs, -1).result() == 1
    assert "no luck" in MPICluster.load("dead").info().error
    assert {"job_id", "workdir", "job_script", "batch_system", "datetime", "format"} <= set(
        json.loads(Path("w/cluster.json").read_text())
    )

    assert cli("clean", "--dry-run").stdout.count("Would remove") == 2
    assert in_default_place.workdir.exists()
    cli("clean")
    assert not in_default_place.workdir.exists()
    assert [found.job_id for found in MPICluster.list(all=True)] == [cluster.job_id]
    assert cluster.script_path.read_text() == cluster.job_script
    cluster.close()
    cli("clean")
    assert {path.name: path.read_text() for path in Path("w").iterdir()} == {n: n for n in own}


@pytest.mark.parametrize("name", ["cluster.json", "scheduler.sh"])
def test_a_users_file_with_one_of_our_names_is_not_overwritten(local, name):
    Path("w").mkdir()
    Path("w", name).write_text("mine")
    with pytest.raises(InvalidRequest, match=name):
        local.start(workdir="w")
    assert [path.read_text() for path in Path("w").iterdir()] == ["mine"]


def test_a_damaged_or_newer_record_does_not_hide_the_others(local):
    damaged, newer, sound = (local.start(name=name, **FAILING) for name in ("a", "b", "sound"))
    for cluster in (damaged, newer, sound):
        ended(cluster)
    registry.mark_ended(damaged._record.id)
    (damaged.workdir / "cluster.json").write_text('{"format": 1')
    stored = json.loads((newer.workdir / "cluster.json").read_text())
    (newer.workdir / "cluster.json").write_text(json.dumps(stored | {"format": 99}))
    done = cli("list", "--all")
    assert "sound" in done.stdout
    assert "is damaged" in done.stderr
    assert "newer mpicluster" in done.stderr
    with pytest.raises(ClusterError, match="newer mpicluster"):
        MPICluster.load(newer.workdir)


def test_the_login_host_imports_neither_distributed_nor_mpi(local):
    done = python(f"""
        import sys
        cluster = {local.call(**IDLE)}
        cluster.info(), repr(cluster), cluster.list(), cluster.close()
        print(*sys.modules)
    """)
    assert not {"distributed", "mpi4py", "bokeh"} & set(done.stdout.split())
