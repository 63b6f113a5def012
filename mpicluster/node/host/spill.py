"""Chooses where a node's workers spill."""

import os
import tempfile
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path

import psutil

from ...base import files
from ...base.notices import logger
from ...batch import Job
from ...store.record import SPILL_PREFIX

_SHARED = (
    *("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka", "dvs", "afs"),
    *("gluster", "daos", "sshfs"),
)
_IN_MEMORY = ("tmpfs", "ramfs", "rootfs", "devtmpfs")
#: In the order of preference among those of one kind.
_PLACES = (
    *("$SLURM_TMPDIR", "$LOCAL_SCRATCH", "$PBS_JOBFS", "$TMPDIR", "/mnt/bb/$USER"),
    *("/local/scratch", "/local_scratch", "/scratch/local", "/tmp", "/var/tmp", "$SCRATCH"),
)


class _Kind(IntEnum):
    OWN_DISK = 0
    SHARED = 1
    #: Spilling there frees nothing, and counts as the job's memory.
    MEMORY = 2


def _kind(folder: str, mounts: Mapping[str, str]) -> _Kind:
    path = os.path.realpath(folder) + "/"
    points = [point for point in mounts if path.startswith(point.rstrip("/") + "/")]
    name = mounts[max(points, key=len)].removeprefix("fuse.") if points else ""
    if name in _IN_MEMORY:
        return _Kind.MEMORY
    return _Kind.SHARED if name.startswith(_SHARED) else _Kind.OWN_DISK


def _best_place(job: Job) -> str:
    places = [os.path.expandvars(place) for place in _PLACES]
    if not any("jobfs" in line for line in job.extra):  # PBS would kill the job for using it
        places = [place for place in places if place != os.environ.get("PBS_JOBFS")]
    mounts = {part.mountpoint: part.fstype for part in psutil.disk_partitions(all=True)}
    kinds = {place: _kind(place, mounts) for place in places if os.access(place, os.W_OK | os.X_OK)}
    kinds[str(job.folder)] = max(_Kind.SHARED, _kind(str(job.folder), mounts))
    best = min(kinds, key=kinds.__getitem__)
    if kinds[best] is _Kind.MEMORY or best == str(job.folder):
        logger.warning(
            f"{os.uname().nodename} has no disk of its own and no $SCRATCH, so its workers spill "
            f"to {best}{', which is in memory' if kinds[best] is _Kind.MEMORY else ''}. To choose "
            'the place, use env={"DASK_TEMPORARY_DIRECTORY": ...}.'
        )
    return best


def make_folder(configured: str | None, job: Job) -> str:
    """Make a private folder: on the node's disk, else on a shared one, and last in memory."""
    if configured:
        configured = os.path.expanduser(os.path.expandvars(configured))  # as known on this node
        files.make_folders(Path(configured))
    return tempfile.mkdtemp(prefix=SPILL_PREFIX, dir=configured or _best_place(job))
