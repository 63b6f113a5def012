"""What the reservations ask of each pool, of which Dask knows nothing."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ...net.needs import Shape
from ..groups.group_state import GroupState
from ..groups.policy_records import Reserved
from ..pools.pool import Pool
from . import capacity
from .assigner import has_time, timeout_of


class Waiting(NamedTuple):
    shape: Shape
    tasks: int
    #: Of a new job that would hold it. None if only one that runs does.
    rung: int | None


def _nodes(size: capacity.Size, shape: Shape, tasks: int) -> float:
    """Return the nodes that the tasks fill; 0 for an unknown size, so Dask's target counts."""
    if size.cores is None:
        return 0
    return tasks * shape.ranks / (size.ranks_on_node(shape) or math.inf)


def _whole(nodes: float) -> int:
    return math.ceil(round(nodes, 6))


def of_pool(
    pool: Pool,
    running: Mapping[tuple[GroupState, Shape], int],
    waiting: Iterable[Waiting],
    holding_blocks: Collection[GroupState],
) -> Reserved:
    nodes, large_nodes, widest, rung = 0.0, 0.0, 0, 0
    busy, needed_for_size, too_long = set(), set(), set()
    usual = capacity.next_size(pool, pool.history.rung)
    for (group, shape), tasks in running.items():
        if group.number in pool.groups:
            busy.add(group.number)
            nodes += _nodes(capacity.size_of(group), shape, tasks)
            if not usual.holds(shape):
                needed_for_size.add(group.number)
    for shape, tasks, own_rung in waiting:
        if any(not has_time(group, shape) for group in capacity.present(pool)):
            too_long.add(timeout_of(shape))
        if own_rung is None:
            continue
        size = capacity.next_size(pool, own_rung)
        widest = max(widest, int(size.fewest_nodes(shape)))
        nodes += _nodes(size, shape, tasks)
        if own_rung > pool.history.rung:
            rung = max(rung, own_rung)
            large_nodes = max(large_nodes + _nodes(size, shape, tasks), size.fewest_nodes(shape))
    return Reserved(
        nodes=max(_whole(nodes), widest),
        widest=widest,
        rung=rung,
        large_nodes=_whole(large_nodes),
        busy=frozenset(busy),
        needed_for_size=frozenset(needed_for_size),
        holding_blocks=frozenset(group.number for group in holding_blocks),
        timeouts=frozenset(too_long),
    )
