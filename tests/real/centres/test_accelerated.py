"""Pre-emption with a grace time, and a small quota."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import mpi_libraries
import pytest
import tasks
from distributed import Client
from support import cli, ended, onlooker, until

from mpicluster import InvalidRequest, MPICluster, mpi

pytestmark = pytest.mark.centres("accelerated")
FLAGS = "--system=slurm", "-A", "ab1234", "--cpus-per-task=2", "--memory=1G"


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def preempt(slurm, node):
    """By a job that needs all of that node."""
    return slurm.own(slurm.sbatch("true", "-p", "urgent", "--exclusive", f"--nodelist={node}"))


@pytest.mark.parametrize(
    ("node", "ending"), [("node1", "wait([future])"), ("node2", "future.result()")]
)
def test_a_preempted_campaign_goes_on_and_only_then_its_dependent_starts(slurm, node, ending):
    code = f"""
        import os, tasks
        from distributed import Client, wait
        if not os.path.exists("model"):
            future = Client().submit(tasks.run_trapping, "model", 5)
            try:
                {ending}
            except Exception:
                raise SystemExit({int("result" in ending)})
        tasks.note("campaign")
    """
    Path("camp.py").write_text(textwrap.dedent(code))
    place = "--queue=spare", f"--slurm-extra=--nodelist={node}"
    cli("run", "--detach", *FLAGS, *place, "--name=campaign", "--resubmit=2", "camp.py")
    campaign = onlooker()
    Path("post.py").write_text("assert open('campaign').read() == 'ran\\n'")
    cli("run", "--detach", *FLAGS, "--name=post", "--after=campaign", "post.py")
    until(lambda: lines("model") and campaign.tasks())
    preempt(slurm, node)
    causes = [job.cause for job in ended(campaign).jobs]
    assert (causes, lines("model")) == (["finished", "preempted", "stopped"], ["started", "saved"])
    assert ended(_named("post")).cause == "finished"
    assert "was preempted" in campaign.tasks()[0].error
    assert "never retrieved" not in campaign.logs()


def test_programs_save_before_the_continuation_of_a_preempted_head_starts(slurm):
    code = """
        import os, tasks
        from distributed import Client
        if os.path.exists("model"):
            tasks.note("model", "continued")
        else:
            Client().submit(tasks.run_trapping, "model", 10).result()
    """
    Path("camp.py").write_text(textwrap.dedent(code))
    head = "--head-options=queue=spare", "--head-options=slurm_extra=--nodelist=node1"
    workers = "--queue=gpu", "--slurm-extra=--nodelist=node2"
    cli("run", "--detach", *FLAGS, "--head=job", *head, *workers, "--resubmit=1", "camp.py")
    campaign = onlooker()
    until(lambda: lines("model"))
    preempt(slurm, "node1")
    assert ended(campaign).cause == "finished"
    assert lines("model") == ["started", "saved", "continued"]


def _named(name):
    return next(cluster for cluster in MPICluster.list(all=True) if cluster.name == name)


def test_a_preempted_job_of_workers_is_replaced_on_its_rung(slurm):
    cluster = MPICluster.slurm(
        "ab1234",
        "spare",
        cpus_per_task=2,
        memory=["1G", "2G"],
        slurm_extra="--nodelist=node3",
        head_options={"queue": "gpu", "slurm_extra": "--exclude=node3"},
    )
    future = Client(cluster).submit(tasks.wait_for, "go", "started")
    until(lambda: lines("started") and cluster.tasks())
    preempt(slurm, "node3")
    until(lambda: len(lines("started")) == 2)
    Path("go").touch()
    assert future.result() == "go"
    assert [(a.cause, a.resources.memory) for a in cluster.attempts] == [
        ("preempted", 2**30),
        (None, 2**30),
    ]
    assert cluster.tasks()[0].error.startswith(f"job {cluster.attempts[0].job} was preempted")


@pytest.mark.parametrize("more", [["--resubmit=3"], ["--resubmit=2", "--head=job"]])
def test_continuations_that_would_fill_the_quota_are_refused_beforehand(slurm, more):
    Path("camp.py").touch()
    done = cli("run", "--detach", *FLAGS, "--queue=few", *more, "camp.py", status=1)
    assert "QOS few allows you to have 3 jobs in the queue" in done.stderr
    assert MPICluster.list(all=True) == []


def test_where_the_place_of_the_head_is_left_to_us_it_makes_way(slurm):
    Path("camp.py").write_text("import distributed; distributed.Client().submit(int).result()")
    done = cli("run", "--detach", *FLAGS, "--memory=2G", "--queue=few", "--resubmit=2", "camp.py")
    assert "the head runs on this host" in done.stderr
    assert ended(onlooker()).cause == "finished"


def devices_of_ranks(client, ranks, **shape):
    done = client.submit(mpi.run, ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"], ranks=ranks, **shape)
    return sorted(done.result().stdout.split())


@pytest.mark.parametrize(
    ("extra", "threads"), [([], 8), (["--hint=nomultithread"], 4), (["--threads-per-core=1"], 4)]
)
def test_ranks_get_physical_cores(slurm, extra, threads):
    client = Client(MPICluster.slurm("ab1234", memory="2G", slurm_extra=extra))
    assert len(client.submit(mpi.function(os.getpid, ranks=4)).result()) == 4
    assert sum(client.nthreads().values()) == threads
    with pytest.raises(InvalidRequest, match="has 4 cores"):
        client.submit(mpi.run, ["true"], ranks=5).result()


@pytest.mark.parametrize(
    "asked",
    [{"gpus": 4}, {"slurm_extra": "--gpus=8"}, {"slurm_extra": "--gpus-per-task=4"}],
    ids=str,
)
def test_ranks_get_their_gpus_however_the_job_has_asked_for_them(slurm, asked):
    cluster = MPICluster.slurm("ab1234", nworkers=2, memory="2G", **asked)
    client = Client(cluster)
    cluster.wait()
    assert devices_of_ranks(client, 2, gpus=2) == ["0,1", "2,3"]
    assert devices_of_ranks(client, 8, gpus=1) == sorted("0123" * 2)
    assert devices_of_ranks(client, 2) == ["0,1,2,3"] * 2
    assert cluster.info().notices == ()  # srun has started them all


def test_an_allocation_has_all_the_jobs_gpus(slurm):
    Path("inside.py").write_text("""
from mpicluster import MPICluster, mpi
with MPICluster.allocation() as cluster:
    show = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    shown = cluster.get_client().submit(mpi.run, show, ranks=4, gpus=1).result().stdout
    print(*sorted(shown.split()))
""")
    salloc = [
        "salloc",
        "-A",
        "ab1234",
        "-N1",
        "--ntasks-per-node=4",
        "-c2",
        "--gpus-per-task=1",
        "--mem=2G",
    ]
    assert subprocess.check_output([*salloc, sys.executable, "inside.py"], text=True) == "0 1 2 3\n"


@pytest.mark.parametrize(("library", "nodes"), [("MPICH", 1), ("MPICH", 2), ("Open MPI", 2)])
def test_at_a_preemption_ranks_have_time_to_save_and_their_end_is_no_result(slurm, library, nodes):
    size = {"nworkers": 2, "cpus_per_task": 4, "memory": "1G"}
    cluster = MPICluster.slurm(
        "ab1234",
        "spare",
        slurm_extra="--nodelist=node[2-3]",
        head="here",
        env=mpi_libraries.environment(library),
        **size,
    )
    line = "trap 'sleep 3; echo saved >>model; exit 0' TERM; echo started >>model; "
    argv = ["sh", "-c", f"{line} until [ -e go ]; do sleep .1; done; echo done"]
    client = Client(cluster)
    futures = [client.submit(mpi.run, argv, ranks=2, nodes=nodes)]
    until(lambda: len(lines("model")) == 2)
    preempt(slurm, "node3")
    until(lambda: lines("model").count("started") == 4)
    Path("go").touch()
    assert (futures[0].result().stdout, lines("model").count("saved")) == ("done\n" * 2, 2)
