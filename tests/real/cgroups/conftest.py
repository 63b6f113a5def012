"""These run under tests/site/cgroup-site, whose kernel binds jobs and kills for memory."""

import os

import pytest

from mpicluster import MPICluster

collect_ignore_glob = [] if "CGROUP_SITE" in os.environ else ["test_*.py"]


@pytest.fixture
def start():
    return lambda **more: MPICluster.slurm(**{"cpus_per_task": 1, "walltime": "10m"} | more)
