"""A Dask cluster as one MPI batch job. The names in `__all__` are public; the modules are not."""

import sys

# Under `python -m mpicluster...`, a select.py in the working directory must not pass for Python's.
if sys.argv[:1] == ["-m"] and not getattr(sys.flags, "safe_path", sys.flags.isolated):
    _main = sys.orig_argv[-len(sys.argv)]
    if _main.partition(".")[0] == __name__:
        sys.path.append(sys.path.pop(0))

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    AttemptsExhausted,
    ClusterError,
    ClusterFailed,
    ClusterNotFound,
    ClusterTimeout,
    InvalidRequest,
    StopFailed,
    SubmissionRefused,
)

__version__ = "0.2.0"
__all__ = [
    "AttemptsExhausted",
    "ClusterError",
    "ClusterFailed",
    "ClusterNotFound",
    "ClusterTimeout",
    "InvalidRequest",
    "MPICluster",
    "StopFailed",
    "SubmissionRefused",
    "checkpoint",
    "connect",
    "stop",
    "stop_workflow",
    "task",
]

# Loaded on first use: every rank and every command imports this package, and few need these.
_MODULE_OF = {
    "MPICluster": "cluster",
    "checkpoint": "checkpoints.checkpointing",
    "connect": "remote.connecting",
    "stop": "manage.selection",
    "stop_workflow": "manage.workflow",
    "task": "hosting.functions",
}

if TYPE_CHECKING:
    from .checkpoints.checkpointing import checkpoint
    from .cluster import MPICluster
    from .hosting.functions import task
    from .manage.selection import stop
    from .manage.workflow import stop_workflow
    from .remote.connecting import connect
else:

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'mpicluster' has no attribute {name!r}")
        return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)

    def __dir__():
        return sorted({*__all__, "__version__"})
