"""Makes "mpicluster.MPICluster.slurm" a name that Prefect can import.

It takes all before the last dot for a module, so this module gives its place to the class.
"""

import sys

from .cluster import MPICluster

sys.modules[__name__] = MPICluster  # type: ignore[assignment]
