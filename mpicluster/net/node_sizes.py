"""How a node is divided. The head also works that out for nodes that it has not seen yet."""

from distributed.deploy.utils import nprocesses_nthreads

from ..base.units import GIB, MIB

#: What is left of the workers' memory when the node's watch steps in, by default.
_MARGIN = 0.95
#: What a worker needs to do nothing, and the least that it gets unless its user says otherwise.
_IDLE_WORKER, _LEAST_FOR_WORKER = 192 * MIB, 2 * GIB


def workers(processes: int | str | None, cpus: int, memory: int, has_gpus: bool) -> int:
    if isinstance(processes, int):
        return processes
    split = int(nprocesses_nthreads(cpus)[0])
    if processes == "auto":
        return split
    return 1 if has_gpus else max(1, min(split, memory // _LEAST_FOR_WORKER))


def memory_for_workers(memory: int, holds_head: bool) -> int:
    """What is left beside the node's own process, so that we act before the batch system does."""
    own = min(256 * MIB, memory // 5)
    head = min(4 * GIB, memory // 10) if holds_head else 0
    return memory - own - head


def memory_for_tasks(of_workers: int, workers: int) -> int:
    """What can be reserved of it for the tasks' own processes."""
    usable = int(_MARGIN * of_workers)
    return max(usable // 2, usable - workers * _IDLE_WORKER)
