"""Where a worker runs, as far as the processes of its tasks are concerned."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..batch import LOCAL, Mpi
from ..net.reservation_messages import Offer

#: In a task's own process: the number of cores that it has, and in a cluster that of its GPUs.
OWN_CORES, OWN_GPUS = "MPICLUSTER_TASK_CORES", "MPICLUSTER_TASK_GPUS"


class Steps(NamedTuple):
    """How the tasks' ranks can be started as steps of a Slurm job."""

    #: Slurm's name for this node.
    node: str
    #: srun's --mpi for the MPI that mpi4py loads.
    plugin: str | None


class Site(NamedTuple):
    """The defaults are those of a machine outside any cluster, where nothing is counted."""

    system: str = LOCAL
    offer: Offer = Offer(os.cpu_count() or 1, gpus=0, memory=0)
    #: The CPUs of each of the node's cores. Without them, nothing is bound.
    cpus: Sequence[Sequence[int]] = ()
    #: The places of the GPUs that this worker's ordinary tasks see.
    own_gpus: Sequence[int] = ()
    #: The variables that give a process the GPUs at some places among this node's.
    gpu_variables: Callable[[Sequence[int]], Mapping[str, str]] | None = None
    #: The one that mpi4py loads, if that is known.
    mpi: Mpi | None = None
    steps: Steps | None = None
    job_folder: Path | None = None
    #: For the launchers' files: private, on this node, and with a path short enough for sockets.
    folder: str | None = None

    @property
    def is_remote(self) -> bool:
        return self.system != LOCAL

    @property
    def counts_gpus(self) -> bool:
        return self.job_folder is not None or OWN_GPUS in os.environ

    def cpus_of(self, cores: Sequence[int]) -> list[int]:
        return [cpu for core in cores for cpu in self.cpus[core]] if self.cpus else []
