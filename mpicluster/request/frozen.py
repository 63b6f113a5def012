"""What the user asked for: validated, frozen, and stored in cluster.json."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..base import records
from ..base.records import Fields
from ..base.units import format_hms, format_memory

DEFAULT_POOL = "default"
#: The copies of a spec in a cluster's folder.
SPEC_AS_TYPED, SPEC_RESOLVED = "spec.yaml", "spec.resolved.yaml"


class Resources(NamedTuple):
    """What one job asks for: one rung of a ladder. None is left to the site, or is no limit.

    Attributes:
        cpus_per_task: CPUs per node, or None for whole nodes.
        memory: Bytes per node.
        walltime: Seconds.
        queue: The queue, partition or QOS.
        gpus: GPUs per node.
        tasks_max: The number of tasks after which the job is retired.
        gpu_type: The type of its GPUs, such as "a100".
    """

    cpus_per_task: int | None = None
    memory: int | None = None
    walltime: int = 3600
    queue: str | None = None
    gpus: int | None = None
    tasks_max: int | None = None
    gpu_type: str | None = None

    def needs_same_job(self, other: "Resources") -> bool:
        return self._replace(tasks_max=None) == other._replace(tasks_max=None)

    def texts(self) -> dict[str, str]:
        shown = self._asdict() | {
            "memory": format_memory(self.memory) if self.memory else None,
            "walltime": format_hms(self.walltime),
            "gpus": f"{self.gpu_type}:{self.gpus}" if self.gpu_type else self.gpus,
            "gpu_type": None,
        }
        return {key: str(value) for key, value in shown.items() if value is not None}

    def __str__(self) -> str:
        return " ".join(f"{key}={text}" for key, text in self.texts().items())


class GroupRequest(NamedTuple):
    """What each job of a pool asks for."""

    ladder: tuple[Resources, ...] = (Resources(),)
    max_retries: int = 0
    nworkers: int = 1
    #: None is Dask's own split, as far as the node's memory allows.
    processes: int | str | None = None
    account: str | None = None
    extra: tuple[str, ...] = ()
    skip_directives: tuple[str, ...] = ()
    job_extra: tuple[str, ...] = ()
    exclusive: bool | None = None
    interface: str | None = None
    python: str = sys.executable
    launcher: tuple[str, ...] = ()
    template: str | None = None
    env: Mapping[str, str] = {}
    #: The user has set max_retries=0, which then also holds for a task that outlasts a walltime.
    forbids_retries: bool = False

    def rung(self, index: int) -> Resources:
        return self.ladder[min(index, len(self.ladder) - 1)]

    @property
    def known_processes(self) -> int | None:
        """Return the workers of each node, if that is known before one has been seen."""
        if isinstance(self.processes, int):
            return self.processes
        has_gpus = self.processes is None and all(rung.gpus for rung in self.ladder)
        return 1 if has_gpus or all(rung.cpus_per_task == 1 for rung in self.ladder) else None

    def python_command(self) -> list[str]:
        """Return `python` as a command. It may be one path, even with spaces in it."""
        path = os.path.expanduser(self.python)
        reads_as_path = re.fullmatch(r"/\S*( [^/ -]\S*)*/\S*", path)
        if os.path.exists(path):
            return [path]
        if reads_as_path and not os.path.isfile(path.split()[0]):  # only the nodes may have it
            return [path]
        return list(map(os.path.expanduser, shlex.split(self.python)))

    def total_walltime(self) -> int:
        listed = self.ladder[: self.max_retries + 1]
        repeats = self.max_retries + 1 - len(listed)
        return sum(rung.walltime for rung in listed) + repeats * listed[-1].walltime


class Request(NamedTuple):
    system: str
    pools: Mapping[str, GroupRequest]
    name: str = "dask_job"
    tags: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    tls: bool = True
    grace: float | None = 900
    idle_timeout: float | None = None
    head: str = "shared"
    #: The head's own job, unless it shares the first group's.
    head_job: GroupRequest | None = None
    #: The head's walltime was not given, so it may be cut to its queue's limit.
    head_walltime_is_default: bool = False

    def to_fields(self) -> Fields:
        return self._asdict() | {
            "pools": {name: _group_fields(pool) for name, pool in self.pools.items()},
            "head_job": _group_fields(self.head_job) if self.head_job else None,
        }

    @classmethod
    def from_fields(cls, stored: Fields, source: object) -> "Request":
        def group(fields: Any) -> list[object]:
            ladder = [records.as_row(rung, Resources) for rung in fields.get("ladder", [{}])]
            return records.as_row(fields | {"ladder": ladder}, GroupRequest)

        pools: dict[str, Fields] = records.check(stored.get("pools"), dict[str, Fields], source)
        head_job = group(stored["head_job"]) if stored.get("head_job") else None
        groups = {"pools": {name: group(pools[name]) for name in pools}, "head_job": head_job}
        return records.check(stored | groups, cls, source)

    def differences(self, other: "Request") -> list[str]:
        """Return the keywords whose values differ."""
        if self.pools.keys() != other.pools.keys():
            return ["pools"]
        pairs: list[tuple[Any, Any]] = [(self, other)]
        for name, pool in self.pools.items():
            pairs.append((pool, other.pools[name]))
            rungs = range(max(len(pool.ladder), len(other.pools[name].ladder)))
            pairs += [(pool.rung(k), other.pools[name].rung(k)) for k in rungs]
        keys = {key for a, b in pairs for key in a._fields if getattr(a, key) != getattr(b, key)}
        shown = keys - {"pools", "ladder", "head_job", "head_walltime_is_default"}
        keywords = {
            "extra": f"{self.system}_extra",
            "gpu_type": "gpus",
            "forbids_retries": "max_retries",
        }
        if keys and not shown:
            return ["head_options"]
        return sorted({keywords.get(key, key) for key in shown})


def _group_fields(group: GroupRequest) -> Fields:
    return group._asdict() | {"ladder": [rung._asdict() for rung in group.ladder]}
