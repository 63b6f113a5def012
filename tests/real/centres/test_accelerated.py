"""Pre-emption with a grace time, and a small quota."""

import textwrap
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import cli, ended, onlooker, until

from mpicluster import MPICluster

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
    until(lambda: lines("model"))
    preempt(slurm, node)
    causes = [job.cause for job in ended(campaign).jobs]
    assert (causes, lines("model")) == (["finished", "preempted", "stopped"], ["started", "saved"])
    assert ended(_named("post")).cause == "finished"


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
    until(lambda: lines("started"))
    preempt(slurm, "node3")
    until(lambda: len(lines("started")) == 2)
    Path("go").touch()
    assert future.result() == "go"
    assert [(a.cause, a.resources.memory) for a in cluster.attempts] == [
        ("preempted", 2**30),
        (None, 2**30),
    ]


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
