"""Divides one node among its workers."""

from collections.abc import Mapping
from typing import NamedTuple

from ...base.units import GIB, MIB
from .gpus import divide as divide_gpus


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
    return [
        Share(max(1, cpus // processes + (index < cpus % processes)), memory // processes, devices)
        for index, devices in enumerate(divide_gpus(gpus, processes, env))
    ]
