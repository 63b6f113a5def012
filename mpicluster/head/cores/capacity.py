"""What a pool's groups could hold of MPI tasks, and how many nodes those need."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...base.units import count
from ...net.needs import Shape
from ...net.reservation_messages import GPUS
from ..groups.group_state import GroupState
from ..groups.policy_records import MpiNeed
from ..pools.pool import Pool


class Size(NamedTuple):
    nodes: int
    #: Of each node. The cores of whole nodes are not known until one has been seen.
    cores: int | None
    gpus: int

    def fewest_nodes(self, shape: Shape) -> float:
        return shape.fewest_nodes(self.cores or shape.cores, self.gpus)

    def __str__(self) -> str:
        parts = [count(self.nodes * self.cores, "core")] if self.cores else []
        parts.append(count(self.nodes * self.gpus, "GPU"))
        return f"{' and '.join(parts)} on {count(self.nodes, 'node')}"


def size_of(group: GroupState) -> Size:
    cores = (max(rank.cpus, rank.workers) for rank in group.ranks.values())
    gpus = (worker.extra.get(GPUS, 0) for worker in group.workers.values())
    asked = group.launch.job.gpus or 0
    return Size(group.launch.nodes, max(cores, default=None), max(gpus, default=asked))


def _present(pool: Pool) -> list[Size]:
    groups = pool.groups.values()
    return [size_of(g) for g in groups if g.is_up and not g.is_fenced and not g.released_at]


def _next(pool: Pool) -> Size:
    """The largest group that it may ask for. The head's group cannot make way."""
    rung, history = pool.request.rung(pool.history.rung), pool.history
    nodes = pool.target.maximum if history.ceiling is None else history.ceiling
    groups = [group for group in pool.groups.values() if group.number not in history.leaving]
    own = sum(group.launch.nodes for group in groups if group.launch.holds_head)
    alike = (g for g in groups if g.is_up and pool.request.rung(g.rung).needs_same_job(rung))
    workers = pool.request.processes if isinstance(pool.request.processes, int) else 1
    asked = Size(0, rung.cpus_per_task and max(rung.cpus_per_task, workers), rung.gpus or 0)
    return next(map(size_of, alike), asked)._replace(nodes=max(own, nodes - own))


def refusal(shape: Shape, pools: Sequence[Pool]) -> str | None:
    """A pool that is scaled to nothing may yet be given any size."""
    sizes = [size for pool in pools for size in (_next(pool), *_present(pool))]
    if any(not size.nodes or size.fewest_nodes(shape) <= size.nodes for size in sizes):
        return None
    largest = max(sizes, key=lambda size: size.nodes * (size.cores or 1))
    return (
        f"This MPI task needs {shape}, but the largest job of its pool has {largest}. Its ranks "
        "must fit in one job: ask for fewer, or for more with nworkers, cpus_per_task or gpus."
    )


def need(pool: Pool, running: Sequence[tuple[int, Shape]], waiting: Mapping[Shape, int]) -> MpiNeed:
    """`running` are by the number of their group."""
    if not running and not waiting:
        return MpiNeed()
    size = _next(pool)
    possible = {
        shape: waiting[shape] for shape in waiting if size.fewest_nodes(shape) <= size.nodes
    }
    widest = int(max(map(size.fewest_nodes, possible), default=0))
    nodes = sum(
        tasks * shape.ranks / (shape.ranks_on(size.cores or 0, size.gpus) or math.inf)
        for shape, tasks in (*possible.items(), *((shape, 1) for _, shape in running))
    )
    return MpiNeed(max(math.ceil(round(nodes, 6)), widest), widest, frozenset(dict(running)))
