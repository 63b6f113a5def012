"""Describes a node to its workers."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ...batch import mpi_library
from ...batch.runner import GPU_VARIABLES, STEP_PLUGIN
from ...hosting import gpus
from ...hosting.site import Site, Steps
from ...net import node_sizes
from ...net.reservation_messages import Offer
from ...store.record import Launch
from .shares import Cpus, Share

#: Slingshot lets three steps of a node use the network, and one is the cluster's own.
_SLINGSHOT_SLOTS = 2


def _steps() -> Steps | None:
    """Return how to start Slurm steps, if we can. Those of a container would be outside it."""
    is_in_container = os.environ.keys() & {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"}
    if STEP_PLUGIN not in os.environ or "SLURMD_NODENAME" not in os.environ or is_in_container:
        return None
    return Steps(os.environ["SLURMD_NODENAME"], os.environ[STEP_PLUGIN] or None)


def of_node(launch: Launch, cpus: Cpus, gpu_count: int, shares: Sequence[Share]) -> Site:
    memory = node_sizes.memory_for_tasks(sum(share.memory for share in shares), len(shares))
    steps, devices = _steps(), {n: os.environ[n] for n in GPU_VARIABLES if n in os.environ}
    slots = _SLINGSHOT_SLOTS if steps and "SLINGSHOT_VNIS" in os.environ else None
    parent = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Site(
        system=launch.system.name,
        offer=Offer(cpus.cores, gpu_count, memory, network_slots=slots),
        cpus=cpus.of_cores,
        gpu_variables=partial(gpus.variables, gpu_count, devices) if gpu_count else None,
        mpi=mpi_library.detect(),
        steps=steps,
        job_folder=launch.folder,
        folder=str(Path(parent, f"mpicluster-{os.urandom(6).hex()}")),  # made when it is needed
    )
