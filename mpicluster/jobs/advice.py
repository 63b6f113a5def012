"""What a request has wasted, where that is clear. Pure."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..base.units import GIB, format_memory
from ..request import GroupRequest
from ..store.formats import GroupReport

#: A shorter run is mostly its start.
LEAST_SECONDS = 120
LINES = 2


class Run(NamedTuple):
    """One job of a pool."""

    used: GroupReport
    seconds: float
    nodes: int


def _of_pool(request: GroupRequest, runs: Sequence[Run]) -> Iterator[str]:
    seconds = sum(run.seconds for run in runs)
    offered = sum(run.used.cpus * run.seconds for run in runs)
    if seconds < LEAST_SECONDS or not offered:
        return
    cpus = max(run.used.cpus // run.nodes for run in runs)
    spill, peak = (max(getattr(r.used, key) for r in runs) for key in ("peak_spill", "peak_memory"))
    least = min(run.used.memory for run in runs if run.used.cpus)
    use = sum(run.used.cpu_seconds for run in runs) / offered
    if spill > least / 4:
        yield (
            f"Each node spilled up to {format_memory(spill)} to disk, which is slow: ask for more "
            "memory or more nodes."
        )
    if sum(run.used.gil_seconds for run in runs) > seconds / 2:
        yield (
            "Python's GIL, or a lock such as NetCDF's, held each worker to about one CPU: give "
            f"each of the node's CPUs its own with processes={cpus}."
        )
    elif use < 0.2 and cpus > 1 and not any(rung.gpus for rung in request.ladder):
        yield (
            f"The CPUs were idle for {1 - use:.0%} of the time, with {cpus} on each node: "
            "ask for fewer CPUs or nodes, or use adapt()."
        )
    enough = math.ceil(2 * peak / GIB)
    if request.rung(0).memory and peak and not spill and 2 * enough * GIB <= least:
        yield (
            f"Memory peaked at {format_memory(peak)} of {format_memory(least)} on a node: "
            f'memory="{enough}G" would do.'
        )


def lines(pools: dict[str, tuple[GroupRequest, list[Run]]]) -> tuple[str, ...]:
    said = [
        f"Pool {name}: {line}" if len(pools) > 1 else line
        for name, (request, runs) in pools.items()
        for line in _of_pool(request, runs)
    ]
    return tuple(said[:LINES])
