"""Divides one node among its workers."""

import os
import tempfile
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from ..base.units import GIB, MIB

_NETWORK_FILE_SYSTEMS = (
    *("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka", "dvs", "afs"),
    *("gluster", "daos", "sshfs"),
)
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Share(NamedTuple):
    threads: int
    memory: int
    env: dict[str, str]


def memory_for_workers(memory: int, holds_head: bool) -> int:
    """What is left beside the rank, so that a Nanny acts before the batch system does."""
    rank = min(256 * MIB, memory // 5)
    return memory - rank - (min(4 * GIB, memory // 10) if holds_head else 0)


def divide(
    cpus: int, memory: int, gpus: int | None, processes: int | str, env: Mapping[str, str]
) -> list[Share]:
    if isinstance(processes, str):
        from distributed.deploy.utils import nprocesses_nthreads

        processes = int(nprocesses_nthreads(cpus)[0])
    devices = {name: env[name].split(",") for name in _GPU_VARIABLES if gpus and env.get(name)}
    if gpus and not devices:
        devices = {_GPU_VARIABLES[0]: list(map(str, range(gpus)))}
    return [
        Share(
            max(1, cpus // processes + (index < cpus % processes)),
            memory // processes,
            {
                name: ",".join(ids[index::processes] or [ids[index % len(ids)]])
                for name, ids in devices.items()
            },
        )
        for index in range(processes)
    ]


def _remoteness(folder: str, mounts: Mapping[str, str]) -> int:
    path = os.path.realpath(folder) + "/"
    points = [point for point in mounts if path.startswith(point.rstrip("/") + "/")]
    kind = mounts[max(points, key=len)].removeprefix("fuse.") if points else ""
    # Spilling to tmpfs frees no memory, but is still better than loading a shared file system.
    return 2 if kind.startswith(_NETWORK_FILE_SYSTEMS) else int(kind == "tmpfs")


def make_scratch(configured: str | None) -> str:
    """A private folder for spill, on the node's own disk if it has one."""
    if configured:
        configured = os.path.expanduser(os.path.expandvars(configured))  # as known on this node
        os.makedirs(configured, exist_ok=True)
        return tempfile.mkdtemp(prefix="mpicluster-", dir=configured)
    offered = [os.environ.get(name) for name in ("LOCAL_SCRATCH", "TMPDIR")]
    folders = [f for f in (*offered, "/tmp", "/var/tmp") if f and os.access(f, os.W_OK | os.X_OK)]
    mounts = {part.mountpoint: part.fstype for part in psutil.disk_partitions(all=True)}
    best = min(folders, key=lambda folder: _remoteness(folder, mounts), default=None)
    return tempfile.mkdtemp(prefix="mpicluster-", dir=best)
