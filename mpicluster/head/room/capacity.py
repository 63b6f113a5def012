"""Which pools and rungs could hold a task, and how many nodes the tasks need."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...base.units import count, format_memory
from ...net import node_sizes
from ...net.needs import GPU_PARTS, Shape
from ...net.reservation_messages import Offer
from ..groups.group_state import GroupState
from ..pools.pool import Pool

#: Stands for a number that is not known until a node has been seen.
_ANY = 2**10


class Size(NamedTuple):
    nodes: int
    #: Of each node. None is not known until one has been seen.
    cores: int | None
    gpus: int | None
    memory: int | None

    def ranks_on_node(self, shape: Shape) -> int:
        gpus = [GPU_PARTS] * (_ANY if self.gpus is None else self.gpus) if shape.gpus else []
        return shape.ranks_on(self.cores or shape.cores, gpus, self.memory or math.inf)

    def fewest_nodes(self, shape: Shape) -> float:
        """Return how many such nodes the task needs: infinity if no number would do."""
        each = self.ranks_on_node(shape)
        if not each or (shape.nodes and shape.nodes * each < shape.ranks):
            return math.inf
        return shape.nodes or math.ceil(shape.ranks / each)

    def holds(self, shape: Shape) -> bool:
        return self.fewest_nodes(shape) <= self.nodes

    def in_words(self, shape: Shape) -> str:
        parts = [count(self.nodes * self.cores, "core")] if self.cores else []
        if self.gpus is not None and (shape.gpus or self.gpus):
            parts.append(count(self.nodes * self.gpus, "GPU"))
        if self.memory and shape.memory:
            parts.append(f"{format_memory(self.nodes * self.memory)} for tasks")
        nodes = count(self.nodes, "node")
        return f"{' and '.join(parts)} on {nodes}" if parts else nodes


def _of_offer(nodes: int, offer: Offer) -> Size:
    return Size(nodes, cores=offer.cores, gpus=offer.gpus, memory=offer.memory)


def group_holds(group: GroupState, shape: Shape) -> bool:
    """Return whether the task fits the group's nodes, which may differ from each other."""
    sizes = (_of_offer(1, node.offer) for node in group.nodes.values())
    ranks = sorted((size.ranks_on_node(shape) for size in sizes), reverse=True)
    if not shape.nodes:
        return sum(ranks) >= shape.ranks
    each, odd = divmod(shape.ranks, shape.nodes)
    needed = [each + 1] * odd + [each] * (shape.nodes - odd)
    return len(ranks) >= shape.nodes and all(map(int.__ge__, ranks, needed))


def size_of(group: GroupState) -> Size:
    offers = [node.offer for node in group.nodes.values()]
    return _of_offer(len(offers), min(offers, key=lambda offer: offer.memory))


def present(pool: Pool) -> list[GroupState]:
    return [g for g in pool.groups.values() if g.is_up and not g.is_fenced and not g.released_at]


def _largest_job(pool: Pool) -> int:
    """Return the most nodes that a new job may have. The head's group cannot make way."""
    history = pool.history
    nodes = pool.target.maximum if history.ceiling is None else history.ceiling
    groups = [group for group in pool.groups.values() if group.number not in history.leaving]
    return max(0, nodes - sum(group.launch.nodes for group in groups if group.launch.holds_head))


def next_size(pool: Pool, rung: int) -> Size:
    """Return the size of the largest job that the pool may ask for on that rung."""
    request, nodes = pool.request, _largest_job(pool)
    asked = request.rung(rung)
    size = Size(nodes, cores=asked.cpus_per_task, gpus=asked.gpus or 0, memory=None)
    if isinstance(request.processes, int) and size.cores:
        size = size._replace(cores=max(size.cores, request.processes))
    if asked.gpus is None and any("gpu" in line for line in request.extra):
        size = size._replace(gpus=None)
    if asked.memory:
        of_workers = node_sizes.memory_for_workers(asked.memory, holds_head=False)
        workers = node_sizes.workers(
            request.processes, size.cores or 1, of_workers, bool(size.gpus)
        )
        size = size._replace(memory=node_sizes.memory_for_tasks(of_workers, workers))
    for seen_rung, offer in pool.offers.items():
        seen = request.rung(seen_rung)
        if seen.needs_same_job(asked):
            return _of_offer(nodes, offer)
        has_same_devices = seen.cpus_per_task == asked.cpus_per_task and seen.gpus == asked.gpus
        if seen.queue == asked.queue and has_same_devices:
            size = size._replace(cores=offer.cores, gpus=offer.gpus)
    return size


def _rungs(pool: Pool) -> range:
    return range(pool.history.rung, max(pool.history.rung + 1, len(pool.request.ladder)))


def rung_for(pool: Pool, shape: Shape, *, of_any_size: bool = False) -> int | None:
    """Return the lowest rung, from the present one on, where a new job could hold the task."""
    for rung in _rungs(pool):
        size = next_size(pool, rung)
        if size.holds(shape) or (of_any_size and size.fewest_nodes(shape) < math.inf):
            return rung
    return None


def route(shape: Shape, pools: Sequence[Pool]) -> dict[str, int | None]:
    """The pools that are to run it, each with the rung for a new job, if one would hold it.

    A later rung is used only if no pool can do without.
    """
    rungs = {pool.name: rung_for(pool, shape) for pool in pools}
    as_they_are = {
        pool.name: rungs[pool.name]
        for pool in pools
        if rungs[pool.name] == pool.history.rung
        or any(group_holds(group, shape) for group in present(pool))
    }
    if as_they_are:
        return as_they_are
    return next(({name: rung} for name, rung in rungs.items() if rung is not None), {})


def may_come_to_hold(shape: Shape, pools: Iterable[Pool]) -> bool:
    """A pool that is scaled to nothing may yet be given any number of nodes, and the group with
    the head may not have joined yet."""
    for pool in pools:
        groups = [group for group in pool.groups.values() if group.launch.holds_head]
        if any(not group.is_up for group in groups):
            return True
        if (
            not (groups or _largest_job(pool))
            and rung_for(pool, shape, of_any_size=True) is not None
        ):
            return True
    return False


def sizes_of(pools: Iterable[Pool]) -> list[Size]:
    sizes = []
    for pool in pools:
        running = [size_of(group) for group in present(pool)]
        sizes += running
        if running and not _largest_job(pool):  # it may ask for no other
            continue
        for rung in _rungs(pool):
            size = next_size(pool, rung)
            sizes.append(size._replace(nodes=max(1, size.nodes)))
    return sizes


def refusal(name: str, shape: Shape, sizes: Sequence[Size], whose: str = "its pool") -> str:
    def closeness(size: Size) -> tuple[int, ...]:
        has_gpus = bool(shape.gpus and size.gpus)
        memory = (size.memory or 0) if shape.memory else 0
        return size.nodes * size.ranks_on_node(shape), has_gpus, memory, size.cores or 0

    largest = max(sizes, key=closeness).in_words(shape)
    return (
        f"{name} needs {shape}, but the largest job of {whose} has {largest}. It must fit in one "
        "job: ask for less, or give the cluster more with nworkers, cpus_per_task, memory or gpus."
    )
