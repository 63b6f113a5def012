"""Which MPI tasks get which cores. Pure: nodes and claims go in, and grants come out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...net.needs import Shape
from ...net.reservation_messages import Part

Parts = tuple[Part, ...]
#: Cores by their worker, and GPUs by their node and place.
Usage = Counter[str | tuple[str, int]]


class Node(NamedTuple):
    name: str
    #: Of each worker.
    cores: Mapping[str, int]
    gpus: int = 0


class CoreRequest(NamedTuple):
    claim: str
    shape: Shape
    #: Those that it may run in, the best first.
    groups: tuple[int, ...] = ()
    #: For each rank, the worker that holds its block.
    homes: Sequence[str | None] = ()
    #: What it has been granted.
    parts: Parts = ()


def usage(parts: Iterable[Part]) -> Usage:
    used: Usage = Counter()
    for part in parts:
        used[part.worker] += part.cores
        used.update((part.node, gpu) for gpu in part.gpus)
    return used


def decide(
    groups: Mapping[int, Sequence[Node]], requests: Sequence[CoreRequest], ordinary: Usage
) -> dict[str, Parts]:
    """`requests` are in their order of arrival. `ordinary` are the cores of other tasks, which are
    taken only if no idle ones will do.

    A task may overtake one that is still waiting for earlier tasks. Once only overtakers are in
    the way, the cores that it needs are kept for it. So it waits for at most one round of them.
    """
    taken = usage(part for request in requests for part in request.parts)
    by_elders: Usage = Counter()
    unfit: set[tuple[Shape, int, int]] = set()  # since the usages only grow
    granted = {}

    def place(request: CoreRequest, *used: Usage) -> Parts:
        for group in request.groups:
            if (attempt := (request.shape, group, id(used[-1]))) not in unfit:
                if parts := _place(request, groups[group], sum(used, Counter())):
                    return parts
                unfit.add(attempt)
        return ()

    for request in requests:
        if not (parts := request.parts):
            parts = (not request.homes and place(request, taken, ordinary)) or place(request, taken)
            if parts:
                granted[request.claim] = parts
            parts = parts or place(request, by_elders)
            taken.update(usage(parts))
        by_elders.update(usage(parts))
    return granted


def _place(request: CoreRequest, nodes: Sequence[Node], used: Usage) -> Parts:
    shape = request.shape
    cores = {
        node.name: {worker: max(0, own - used[worker]) for worker, own in node.cores.items()}
        for node in nodes
    }
    gpus = {n.name: [gpu for gpu in range(n.gpus) if not used[n.name, gpu]] for n in nodes}
    room = {name: shape.ranks_on(sum(cores[name].values()), len(gpus[name])) for name in cores}
    if sum(room.values()) < shape.ranks:
        return ()
    if request.homes:
        node_of = {worker: node.name for node in nodes for worker in node.cores}
        hosts = _near([node_of.get(home or "") for home in request.homes], room)
    else:
        hosts = _spread(shape, room) if shape.nodes else _packed(shape.ranks, room)

    parts: dict[str, Part] = {}
    for rank, host in enumerate(hosts):
        free, home, needed = cores[host], request.homes and request.homes[rank], shape.threads
        own_gpus = tuple(gpus[host].pop(0) for _ in range(shape.gpus))
        for worker in sorted(free, key=lambda worker: (not free[worker], worker != home)):
            is_first, given = needed == shape.threads, min(needed, free[worker])
            free[worker] -= given
            needed -= given
            if given or shape.gpus:  # an idle world of any of the node's workers may hold them
                had = parts.get(worker) or Part(worker, 0, (), host)
                ranks, devices = had.ranks + (rank,) * is_first, had.gpus + own_gpus * is_first
                parts[worker] = Part(worker, had.cores + given, ranks, host, devices)
    return tuple(parts.values())


def _packed(ranks: int, room: dict[str, int]) -> list[str]:
    """On the fewest nodes, and the rest where it leaves the smallest gap."""
    hosts: list[str] = []
    while left := ranks - len(hosts):
        name = min(room, key=lambda name: (room[name] < left, abs(room[name] - left)))
        hosts += [name] * min(left, room.pop(name))
    return hosts


def _spread(shape: Shape, room: dict[str, int]) -> list[str]:
    """Evenly, with the odd ranks on the first nodes."""
    assert shape.nodes
    each, odd = divmod(shape.ranks, shape.nodes)
    hosts: list[str] = []
    for index in range(shape.nodes):
        ranks = each + (index < odd)
        if not (able := [name for name in room if room[name] >= ranks]):
            return []
        name = min(able, key=room.__getitem__)
        hosts += [name] * ranks
        del room[name]
    return hosts


def _near(homes: Sequence[str | None], room: dict[str, int]) -> list[str]:
    """Each on its block's node if there is room, and else where there is most."""
    hosts: dict[int, str] = {}
    for is_at_home in (True, False):
        for rank, home in enumerate(homes):
            name = home if is_at_home else max(room, key=room.__getitem__)
            if rank not in hosts and name and room[name]:
                hosts[rank] = name
                room[name] -= 1
    return [hosts[rank] for rank in range(len(homes))]
