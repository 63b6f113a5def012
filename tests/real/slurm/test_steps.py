"""MPI tasks as steps of a Slurm job, and without."""

import os
import signal
import subprocess
import time
from pathlib import Path

import mpi_libraries
import pytest
import tasks
from distributed import Client
from mpi_tasks import are_gone, let_go, started, waiting
from support import fake_command, until

from mpicluster import mpi, task
from mpicluster.hosting.wrapper import ORPHAN_SECONDS

#: Once that file exists, a task's srun fails as it does beyond MaxStepCount.
OUT_OF_STEPS = """
    if [[ "$*" = *--overlap* && -e {folder}/exhausted ]]; then
        echo "srun: error: Unable to create step for job: Step limit reached for this job" >&2
        exit 1
    fi
    exec $REAL "$@"
"""


def steps(cluster):
    command = ["squeue", "--noheader", "--steps", f"--jobs={cluster.job_id}", "--format=%j"]
    return subprocess.check_output(command, text=True).splitlines()


def test_a_step_is_named_after_its_task_and_one_process_takes_none(slurm):
    cluster = slurm.start(cpus_per_task=4, memory="2G")
    client = Client(cluster)
    before = steps(cluster)
    Path("model").write_text(f"#!/bin/sh\n{waiting('wide')[2]}")
    Path("model").chmod(0o755)
    futures = [
        client.submit(mpi.run, ["./model", "in.nml"], ranks=2),
        client.submit(mpi.run, waiting("alone"), ranks=1),
        client.submit(task(subprocess.run), waiting("plain")),
    ]
    until(lambda: started("wide", 2) and started("alone", 1) and list(Path().glob("plain.*")))
    assert sorted(steps(cluster)) == sorted([*before, "./model in.nml"])
    for name in ("wide", "alone", "plain"):
        let_go(name)
    client.gather(futures)


def test_a_job_that_has_run_out_of_steps_says_so_and_starts_ranks_without(slurm, monkeypatch, need):
    model = mpi_libraries.build_model("MPICH", need)
    fake_command(monkeypatch, "srun", OUT_OF_STEPS.format(folder=Path.cwd()))
    Path("exhausted").touch()
    cluster = slurm.start(nworkers=2)
    client = Client(cluster)
    assert client.submit(mpi.run, [model], ranks=2).result().stdout == "2 ranks, sum 1\n"
    (notice,) = until(lambda: cluster.info().notices)
    assert "so mpiexec does" in notice and "Step limit reached" in notice


def test_under_pmix_with_no_mpiexec_a_rank_that_leaves_the_others_is_found(slurm, need):
    model = mpi_libraries.build_model("Open MPI", need)
    client = Client(slurm.start(cpus_per_task=2, env=mpi_libraries.environment("Open MPI")))

    def without_mpiexec():
        from mpicluster.hosting import launching

        launching.routes = lambda *_: [launching.Route.SRUN]

    client.run(without_mpiexec)
    assert client.submit(mpi.run, [model], ranks=2).result().stdout == "2 ranks, sum 1\n"
    with pytest.raises(subprocess.CalledProcessError, match="rank 1 exited without calling MPI_F"):
        client.submit(mpi.run, [model, "stop"], ranks=2).result()


def noting_sigterm(name):
    *shell, script = waiting(name)
    return [
        *shell,
        f"trap 'date +%s.%N >>$(hostname).{name}' TERM; PMI_RANK=${{PMI_RANK:-0}}; {script}",
    ]


@pytest.mark.parametrize("is_head_first", [False, True])
@pytest.mark.parametrize("is_caller_first", [False, True])
def test_other_nodes_wait_for_the_jobs_sigterm_when_one_has_had_it_first(
    slurm, is_head_first, is_caller_first
):
    """If ours came before it, the job's would be a second one, and cut the saving short."""
    cluster = slurm.start(nworkers=2, cpus_per_task=3, processes=1, memory="2G")
    cluster.wait()
    client = Client(cluster)
    hosts, head = client.run(tasks.host), client.run_on_scheduler(tasks.host)
    first, other = sorted(hosts, key=lambda worker: hosts[worker] == head, reverse=is_head_first)
    processes = client.run(lambda: (os.getpid(), tasks.rank_pid()))[first]
    caller = first if is_caller_first else other
    futures = [  # noqa: F841
        client.submit(subprocess.run, noting_sigterm("plain"), workers=other),
        client.submit(lambda: mpi.run(noting_sigterm("wide"), ranks=2, nodes=2), workers=caller),
    ]
    pids = until(lambda: started("plain", 1)) + until(lambda: started("wide", 2))

    signalled_at = time.time()
    for pid in processes:
        os.kill(pid, signal.SIGTERM)
    until(lambda: are_gone(pids[:1]))
    notes = Path().glob(f"{hosts[other]}.*")
    times = [float(line) for path in notes for line in path.read_text().split()]
    let_go("wide")
    assert min(times) > signalled_at + ORPHAN_SECONDS
