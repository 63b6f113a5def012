"""Finds what one node has, and divides it among its workers."""

import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ...base import files


class Cpus(NamedTuple):
    #: For Dask's workers.
    threads: int
    #: For the tasks' own processes.
    cores: int
    #: The CPUs of each core, if they are the job's own. Otherwise nothing is bound.
    of_cores: Sequence[Sequence[int]] = ()


class Share(NamedTuple):
    threads: int
    memory: int
    #: Places among the node's.
    cores: tuple[int, ...]
    gpus: tuple[int, ...]


def usable_cores() -> list[list[int]]:
    """The CPUs that this process may use, by physical core."""
    cores: dict[object, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(files.read_text(path) or cpu, []).append(cpu)
    return list(cores.values())


def count_cpus(
    claimed: int,
    usable: Sequence[Sequence[int]],
    one_thread_per_core: bool,
    claimed_cores: Callable[[], int | None],
) -> Cpus:
    """`claimed` are the CPUs that the batch system says it has given. It is asked how many cores
    they are only if the node has fewer."""
    if claimed > sum(map(len, usable)):
        cores, bound = min(claimed, claimed_cores() or claimed), False
    else:  # with more cores than it claims, the job shares them with others
        cores, bound = min(claimed, len(usable)), claimed >= len(usable)
    if not bound:
        usable = ()
    elif one_thread_per_core:
        usable = [core[:1] for core in usable]
    return Cpus(cores if one_thread_per_core else claimed, cores, usable)


def _even(total: int, parts: int) -> list[int]:
    each, odd = divmod(total, parts)
    return [each + 1] * odd + [each] * (parts - odd)


def divide(cpus: Cpus, memory: int, gpus: int, workers: int) -> list[Share]:
    """With fewer GPUs than workers, they are shared."""
    threads, cores = _even(cpus.threads, workers), _even(cpus.cores, workers)
    shares = []
    for index, end in enumerate(accumulate(cores)):
        own_gpus = tuple(range(index, gpus, workers)) or ((index % gpus,) if gpus else ())
        own_cores = tuple(range(end - cores[index], end))
        shares.append(Share(max(1, threads[index]), memory // workers, own_cores, own_gpus))
    return shares
