"""The class of a cluster's workers."""

import os
from typing import Any

from ..base import records
from ..batch.runner import TASK_VARIABLES
from ..checkpoints import outcomes
from ..engine.checkpoint_link import CheckpointLink
from ..engine.reserving_worker import ReservingWorker
from ..net.reservation_messages import OFFER
from .launching import on_own_node
from .site import Site
from .worker_caller import WorkerCaller
from .worker_host import WorkerHost


class ClusterWorker(ReservingWorker):
    def __init__(self, *args: Any, site: Site, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        WorkerCaller(self, WorkerHost(self, site))
        self.introduce(OFFER, records.plain(site.offer))
        _allow_plain_mpi(site)
        outcomes.set_listener(CheckpointLink(self))


def _allow_plain_mpi(site: Site) -> None:
    """For a task that starts an MPI program, or mpirun, by itself."""
    for name in ("SLURM_STEP_ID", "SLURM_MPI_TYPE"):  # or it passes for one of the cluster's ranks
        os.environ.pop(name, None)
    wanted = on_own_node(site.offer.cores)
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added | {TASK_VARIABLES: " ".join(added)})
