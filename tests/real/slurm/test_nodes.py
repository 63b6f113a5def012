"""What a centre's nodes and login hosts demand: containers, few open files, and several hosts."""

import json
import os
import resource
import sys
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import ended
from systems import output

from mpicluster import ClusterFailed


def wrapper(body):
    Path("my wrapper").write_text(f"#!/bin/sh\n{body}\n")
    Path("my wrapper").chmod(0o755)
    return Path("my wrapper").absolute()


@pytest.mark.parametrize("kind", ["script", "command"])
def test_every_rank_starts_through_python_with_room_for_open_files(slurm, kind):
    """Like a container, the command hides Slurm."""
    entered = "export ENTERED=$(hostname)"
    if kind == "script":
        python = wrapper(f'{entered}; exec {sys.executable} "$@"')
    else:
        inside = wrapper(f'{entered}; shift 2; PATH={Path(sys.executable).parent} exec "$@"')
        python = f"'{inside}' exec geo.sif python"
    cluster = slurm.start(nworkers=2, python=python, job_extra="ulimit -Sn 24")
    client = Client(cluster)
    cluster.wait()
    seen = client.run(
        lambda: (os.environ["ENTERED"], resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    )
    assert {host for host, _ in seen.values()} == set(client.run(tasks.host).values())
    assert len(seen) == 2
    assert all(limit >= 1024 for _, limit in seen.values())


def test_a_command_that_leads_to_no_python_is_named(local):
    with pytest.raises(ClusterFailed, match=r"no-python` cannot run mpicluster.*No such file"):
        local.start(python="env no-python").wait()


def test_too_few_open_files_are_named(local):
    with pytest.raises(ClusterFailed, match="8 workers need 130 open files"):
        local.start(job_extra="ulimit -n 100", processes=8, cpus_per_task=8).wait()


def test_a_head_on_a_login_host_is_followed_stopped_and_awaited_from_elsewhere(slurm):
    def elsewhere(*arguments):
        return output("srun", "--mem=500M", sys.executable, "-m", "mpicluster", *arguments)

    first = slurm.start(name="first", head="here")
    second = slurm.start(name="second", after=first)
    stuck = slurm.start(name="stuck", head="here", job_extra="sleep 600")
    first.wait()
    assert json.loads(elsewhere("status", "first", "--json"))["state"] == "running"
    assert (second.status, second.info().time_used) == ("Q", None)
    elsewhere("stop", "first", "stuck")
    assert ended(first).cause == ended(stuck).cause == "stopped"
    second.wait()
