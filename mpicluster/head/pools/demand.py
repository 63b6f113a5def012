"""Turns Dask's adaptive target, which counts the whole cluster's workers, into one pool's nodes."""

import math
from collections.abc import Collection

from ..work import OfPool
from .pool import Pool


def _workers(pool: Pool) -> int:
    return sum(len(group.workers) for group in pool.groups.values())


def nodes_for(pool: Pool, pools: Collection[Pool], target: int, work: OfPool) -> int:
    nodes = _by_target(pool, pools, target, own_work=work.own > 0, any_work=work.all > 0)
    return min(nodes, work.all) if work.all and work.is_target_too_high else nodes


def _by_target(
    pool: Pool, pools: Collection[Pool], target: int, own_work: bool, any_work: bool
) -> int:
    workers = (worker for group in pool.groups.values() for worker in group.workers.values())
    if not any_work and not any(worker.has_what for worker in workers):
        return 0  # the target is for another pool's work, which may be waiting for these nodes
    if not any_work:  # the target also counts tasks that no job could run
        target = min(target, sum(map(_workers, pools)))
    elsewhere = sum(_workers(other) for other in pools if other is not pool)
    if not elsewhere and not _workers(pool):  # with no workers, the target counts threads
        cpus = pool.request.rung(pool.history.rung).cpus_per_task
        return max(1, math.ceil(target / cpus) if cpus else 1)
    staying = pool.staying()
    nodes = sum(group.launch.nodes for group in staying)
    per_node = sum(group.workers_wanted for group in staying) / nodes if nodes else math.inf
    share = target if own_work else target - elsewhere
    least = 1 if own_work or (any_work and not elsewhere) else 0
    return max(math.ceil(share / per_node), least)
