"""Which task gets which cores, memory and GPUs. It knows nothing of Dask.

A task may overtake one that is still waiting for earlier tasks. Once only overtakers are in the
way of that one, the room that it needs is kept for it. So it waits for at most one round of them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...net.needs import GPU_PARTS, Shape
from ...net.reservation_messages import Offer, Part, Seat

Parts = tuple[Part, ...]
#: By the user's priority; then a task's later calls before first ones, so that it ends before a
#: walltime undoes its work; and then by arrival.
Turn = tuple[float, bool, int]
#: The ordinary tasks of a worker; None if it cannot be used now.
Load = Callable[[str], int | None]


class Request(NamedTuple):
    shape: Shape
    turn: Turn
    #: Those that it may run in, the best first.
    groups: Sequence[int] = ()
    #: For each rank, the worker that holds its input.
    holders: Sequence[str | None] = ()
    #: An earlier task of its shape runs, whose room it can take over.
    has_predecessor: bool = False


class Free:
    """What is not taken of one node."""

    def __init__(self, offer: Offer) -> None:
        self.cores = set(range(offer.cores))
        self.gpus = [GPU_PARTS] * offer.gpus
        self.memory = offer.memory
        self.network_slots = set(range(offer.network_slots or 0))

    def take(self, shape: Shape, parts: Iterable[Part]) -> None:
        for part in parts:
            self.cores.difference_update(part.cores)
            self.network_slots.discard(part.network_slot)
            self._count(shape, part, -1)

    def give_back(self, shape: Shape, parts: Iterable[Part]) -> None:
        for part in parts:
            self.cores.update(part.cores)
            if part.network_slot is not None:
                self.network_slots.add(part.network_slot)
            self._count(shape, part, +1)

    def _count(self, shape: Shape, part: Part, sign: int) -> None:
        self.memory += sign * shape.memory_per_rank * len(part.seats)
        for gpu in (gpu for seat in part.seats for gpu in seat.gpus):
            self.gpus[gpu] += sign * shape.gpu_parts


class Node:
    def __init__(self, index: int, offer: Offer) -> None:
        self.index, self.offer, self.free = index, offer, Free(offer)
        #: The cores of each.
        self.workers: dict[str, Sequence[int]] = {}
        self.taken: dict[Turn, tuple[Shape, Parts]] = {}

    def take(self, turn: Turn, shape: Shape, parts: Parts) -> None:
        self.taken[turn] = shape, parts
        self.free.take(shape, parts)

    def give_back(self, turn: Turn) -> None:
        self.free.give_back(*self.taken.pop(turn))

    def free_of_earlier(self, turn: Turn) -> Free:
        """Return what would be free if no task had overtaken this turn."""
        free = Free(self.offer)
        for other, taken in self.taken.items():
            if other < turn:
                free.take(*taken)
        return free


class _Room:
    """What can be given of one node in one round."""

    def __init__(self, node: Node, free: Free, load: Load) -> None:
        self.node, self.gpus, self.memory = node, free.gpus.copy(), free.memory
        self.network_slots = sorted(free.network_slots)
        #: By worker. Ordinary tasks are taken to be on the last of each.
        self.cores: dict[str, list[int]] = {}
        self._ordinary: dict[str, int] = {}
        for worker, own in node.workers.items():
            if (tasks := load(worker)) is not None:
                self.cores[worker] = [core for core in own if core in free.cores]
                self._ordinary[worker] = tasks
        self._count()

    def _idle(self, worker: str) -> int:
        return max(0, len(self.cores[worker]) - self._ordinary[worker])

    def _count(self) -> None:
        self._all = sum(map(len, self.cores.values()))
        self._all_idle = sum(map(self._idle, self.cores))

    def ranks(self, shape: Shape, *, only_idle: bool, spans: bool) -> int:
        if spans and self.node.offer.network_slots is not None and not self.network_slots:
            return 0
        return shape.ranks_on(self._all_idle if only_idle else self._all, self.gpus, self.memory)

    def withhold(self, shape: Shape, parts: Iterable[Part]) -> None:
        """Keep back the room of these parts: as many cores, whichever they are."""
        for part in parts:
            self._take_cores(len(part.cores), part.worker)
            self.memory -= shape.memory_per_rank * len(part.seats)
            for gpu in (gpu for seat in part.seats for gpu in seat.gpus):
                self.gpus[gpu] = max(0, self.gpus[gpu] - shape.gpu_parts)
            if part.network_slot in self.network_slots:
                self.network_slots.remove(part.network_slot)
        self._count()

    def _take_cores(self, number: int, near: str | None) -> dict[str, list[int]]:
        """Take so many cores: idle ones first, and of one worker if that can be."""
        taken: dict[str, list[int]] = {}
        order = sorted(self.cores, key=lambda worker: (worker != near, self._idle(worker) < number))
        for only_idle in (True, False):
            for worker in order:
                own = self.cores[worker]
                share = min(number, self._idle(worker) if only_idle else len(own))
                if share:
                    taken.setdefault(worker, []).extend(own[:share])
                    del own[:share]
                    number -= share
        return taken

    def _take_gpus(self, shape: Shape) -> tuple[int, ...]:
        """Take one rank's GPUs. A part of one is taken where it leaves the least."""
        able = [gpu for gpu, free in enumerate(self.gpus) if free >= shape.gpu_parts]
        chosen = sorted(able, key=self.gpus.__getitem__)[: math.ceil(shape.gpus)]
        for gpu in chosen:
            self.gpus[gpu] -= shape.gpu_parts
        return tuple(chosen)

    def seat(self, request: Request, ranks: Sequence[int], *, spans: bool) -> list[Part]:
        shape = request.shape
        given: dict[str, list[int]] = {}
        seats: dict[str, list[Seat]] = {}
        for rank in ranks:
            taken = self._take_cores(
                shape.threads, request.holders[rank] if request.holders else None
            )
            cores = tuple(core for own in taken.values() for core in own)
            seats.setdefault(next(iter(taken)), []).append(
                Seat(rank, cores, self._take_gpus(shape))
            )
            for worker, own in taken.items():
                given.setdefault(worker, []).extend(own)
        self.memory -= shape.memory_per_rank * len(ranks)
        self._count()
        gpus = tuple(sorted({gpu for own in seats.values() for seat in own for gpu in seat.gpus}))
        slot = self.network_slots.pop(0) if spans and self.network_slots else None
        concerned = [*given, *self.node.workers] if gpus or slot is not None else given
        return [
            Part(
                worker,
                self.node.index,
                cores=tuple(given.get(worker, ())),
                seats=tuple(seats.get(worker, ())),
                gpus=gpus,
                network_slot=slot,
            )
            for worker in dict.fromkeys(concerned)
        ]


class Round:
    """Is given requests in their turn. What it places has been taken from its nodes."""

    def __init__(self, groups: Mapping[int, Sequence[Node]], load: Load) -> None:
        self._groups, self._load = groups, load
        self._rooms: dict[int, dict[int, _Room]] = {}
        #: Those that have to wait, until another would overtake them; and what is kept for them.
        self._waiting: list[Request] = []
        self._kept: list[tuple[int, Shape, Parts]] = []

    def place(self, request: Request) -> tuple[int, Parts] | None:
        found = self._find(request)
        if found and self._keep_room_before(request):
            found = self._find(request)
        if found is None:
            self._waiting.append(request)
            return None
        group, nodes = found
        parts = _seated(request, nodes, self._rooms[group])
        for index in dict.fromkeys(nodes):
            own = tuple(part for part in parts if part.node == index)
            self._rooms[group][index].node.take(request.turn, request.shape, own)
        return group, parts

    def _rooms_of(self, group: int) -> dict[int, _Room]:
        if group not in self._rooms:
            nodes = (node for node in self._groups[group] if node.free.cores)
            self._rooms[group] = {node.index: _Room(node, node.free, self._load) for node in nodes}
        return self._rooms[group]

    def _find(self, request: Request) -> tuple[int, list[int]] | None:
        """Return a group, and a node for each rank. Idle cores are tried first."""
        follows_blocks = len(request.holders) > 1
        passes = [False] if follows_blocks else [True, False]
        for only_idle in passes:
            for group in request.groups:
                if nodes := _nodes_by_rank(request, self._rooms_of(group), only_idle):
                    return group, nodes
        return None

    def _keep_room_before(self, overtaker: Request) -> bool:
        """Returns whether more is kept than before."""
        before, waiting, self._waiting = len(self._kept), self._waiting, []
        for request in waiting:
            if request.has_predecessor and request.turn[0] == overtaker.turn[0]:
                self._waiting.append(request)
            else:
                self._keep_room_for(request)
        return len(self._kept) > before

    def _keep_room_for(self, request: Request) -> None:
        for group in request.groups:
            rooms = {
                node.index: _Room(node, node.free_of_earlier(request.turn), self._load)
                for node in self._groups[group]
            }
            for own, shape, parts in self._kept:
                if own == group:
                    _withhold(rooms, shape, parts)
            if nodes := _nodes_by_rank(request, rooms, only_idle=False):
                parts = _seated(request, nodes, rooms)
                self._kept.append((group, request.shape, parts))
                _withhold(self._rooms_of(group), request.shape, parts)
                return


def _withhold(rooms: Mapping[int, _Room], shape: Shape, parts: Parts) -> None:
    for index in {part.node for part in parts} & rooms.keys():
        rooms[index].withhold(shape, [part for part in parts if part.node == index])


def _seated(request: Request, nodes: Sequence[int], rooms: Mapping[int, _Room]) -> Parts:
    """Give each rank its cores on its node. The part with rank 0 comes first."""
    ranks: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks.setdefault(node, []).append(rank)
    spans = len(ranks) > 1
    return tuple(
        part for n, own in ranks.items() for part in rooms[n].seat(request, own, spans=spans)
    )


def _nodes_by_rank(request: Request, rooms: Mapping[int, _Room], only_idle: bool) -> list[int]:
    """Return the node of each rank, or nothing if the request does not fit."""
    shape = request.shape

    def space(spans: bool) -> dict[int, int]:
        return {n: room.ranks(shape, only_idle=only_idle, spans=spans) for n, room in rooms.items()}

    if (shape.nodes or 1) == 1 and len(request.holders) <= 1:
        able = {node: ranks for node, ranks in space(spans=False).items() if ranks >= shape.ranks}
        if able:  # beside its input, or else where it leaves the smallest gap
            near = [n for n in able if not rooms[n].cores.keys().isdisjoint(request.holders)]
            return [min(near or able, key=able.__getitem__)] * shape.ranks
        if shape.nodes or shape.ranks == 1:
            return []
    room = space(spans=len(rooms) > 1)
    if sum(room.values()) < shape.ranks:
        return []
    if request.holders:
        node_of = {worker: index for index, own in rooms.items() for worker in own.cores}
        return _near([node_of.get(holder or "") for holder in request.holders], room)
    return sorted(_spread(shape, room) if shape.nodes else _packed(shape.ranks, room))


def _packed(ranks: int, room: dict[int, int]) -> list[int]:
    """Put the ranks on the fewest nodes, and the rest where it leaves the smallest gap."""
    nodes: list[int] = []
    while left := ranks - len(nodes):
        node = min(room, key=lambda node: (room[node] < left, abs(room[node] - left)))
        nodes += [node] * min(left, room.pop(node))
    return nodes


def _spread(shape: Shape, room: dict[int, int]) -> list[int]:
    """Spread the ranks evenly, with the odd ones on the first nodes."""
    assert shape.nodes
    each, odd = divmod(shape.ranks, shape.nodes)
    nodes: list[int] = []
    for index in range(shape.nodes):
        ranks = each + 1 if index < odd else each
        able = [node for node in room if room[node] >= ranks]
        if not able:
            return []
        node = min(able, key=room.__getitem__)
        nodes += [node] * ranks
        del room[node]
    return nodes


def _near(holders: Sequence[int | None], room: dict[int, int]) -> list[int]:
    """Put each rank on its block's node if there is room, and else where there is most."""
    nodes: dict[int, int] = {}
    for is_beside_block in (True, False):
        for rank, holder in enumerate(holders):
            node = holder if is_beside_block else max(room, key=room.__getitem__)
            if rank not in nodes and node is not None and room[node]:
                nodes[rank] = node
                room[node] -= 1
    return [nodes[rank] for rank in range(len(holders))]
