"""Queues that are very small, or take only large jobs."""

import os
from pathlib import Path

import pytest
from support import cli
from systems import output

from mpicluster import SubmissionRefused


@pytest.fixture
def queue(slurm):
    name = f"q{os.getpid()}"

    def create(*settings):
        output("scontrol", "create", f"PartitionName={name}", *settings)
        return name

    yield create
    output("scontrol", "delete", f"PartitionName={name}")


def test_the_head_does_not_block_a_ladder_that_needs_all_cpus_of_the_only_node(slurm, queue):
    name = queue("Nodes=node3")
    cluster = slurm.start(queue=name, cpus_per_task=48, memory=["1G", "2G"], submit=False)
    assert cluster._record.request.head == "here"


def test_too_few_nodes_for_a_queue_is_refused_with_that_rule(slurm, queue):
    with pytest.raises(SubmissionRefused, match="takes only jobs of 2 nodes or more"):
        slurm.start(queue=queue("Nodes=ALL", "MinNodes=2"))


def test_a_spec_with_resubmit_is_checked_without_a_script(slurm):
    Path("my.yaml").write_text("system: slurm\nresubmit: 2\ncpus_per_task: 1\nmemory: 1G\n")
    assert "#SBATCH" in cli("start", "--dry-run", "my.yaml").stdout
    assert "A cluster can run" in cli("doctor", "my.yaml", "--nworkers=1").stdout
    done = cli("start", "--dry-run", "my.yaml", "--slurm-extra=--dependency=singleton", status=1)
    assert "resubmit: sets the jobs' dependencies" in done.stderr
