"""Which MPI tasks get which cores."""

import heapq
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from mpicluster.head.cores.placement import CoreRequest, Node, decide, usage
from mpicluster.head.groups import policy
from mpicluster.head.groups.policy_records import (
    Group,
    History,
    MpiNeed,
    Observed,
    Phase,
    Submit,
    Target,
)
from mpicluster.net.needs import Shape
from mpicluster.request import GroupRequest


def group(name, nodes, workers, threads, gpus=0):
    names = [f"{name}{node}" for node in range(nodes)]
    return [Node(n, {f"{n}-{k}": threads for k in range(workers)}, gpus) for n in names]


def hosts(parts):
    return [node for _, node in sorted((rank, p.node) for p in parts for rank in p.ranks)]


def placed(nodes, shape, homes=(), ordinary=()):
    return hosts(decide({0: nodes}, [CoreRequest("", shape, (0,), homes)], Counter(ordinary))[""])


def simulate(groups, tasks):
    """`tasks` are (arrival, shape, seconds). Yields the time and the claims after each decision."""
    events = [(arrival, 1, str(index)) for index, (arrival, _, _) in enumerate(tasks)]
    heapq.heapify(events)
    requests = {}
    while events:
        now, arrives, name = heapq.heappop(events)
        if arrives:
            requests[name] = CoreRequest(name, tasks[int(name)][1], tuple(groups))
        else:
            del requests[name]
        for name, parts in decide(groups, list(requests.values()), Counter()).items():
            requests[name] = requests[name]._replace(parts=parts)
            heapq.heappush(events, (now + tasks[int(name)][2], 0, name))
        yield now, list(requests.values())


def test_ranks_take_the_fewest_nodes_or_as_many_as_asked_for():
    nodes = group("n", 3, 2, 2)
    assert placed(nodes, Shape(3)) == ["n0"] * 3
    assert placed(nodes, Shape(6)) == ["n0"] * 4 + ["n1"] * 2
    assert placed(nodes, Shape(5, nodes=3)) == ["n0", "n0", "n1", "n1", "n2"]
    assert placed(nodes, Shape(2, threads=3)) == ["n0", "n1"]


def test_idle_cores_are_taken_before_those_of_ordinary_tasks():
    assert placed(group("n", 2, 1, 2), Shape(2), ordinary=["n0-0"]) == ["n1", "n1"]
    assert placed(group("n", 2, 1, 2), Shape(4), ordinary=["n0-0"]) == ["n0", "n0", "n1", "n1"]


def test_ranks_go_where_their_blocks_are_while_there_is_room():
    homes = ["n1-0", "n0-0", "n1-0", "n1-0"]
    assert placed(group("n", 2, 1, 2), Shape(4), homes) == ["n1", "n0", "n1", "n0"]


def test_small_tasks_fill_a_gap_but_cannot_keep_a_large_one_waiting():
    small = [(0.5 * k, Shape(1), 1.2) for k in range(1, 60)]
    began = {}
    for now, requests in simulate(
        {0: group("n", 1, 1, 4)}, [(0, Shape(2), 5), (0.1, Shape(4), 1), *small]
    ):
        began = {wish.claim: now for wish in requests if wish.parts} | began
    assert began["2"] == 0.5
    assert 5 <= began["1"] <= 5 + 1.2


def test_a_mixed_ensemble_keeps_the_cores_in_use():
    for seed in range(3):
        draw = random.Random(seed)
        tasks = [(k / 1e6, Shape(draw.choice([1, 2, 4, 8])), draw.uniform(2, 6)) for k in range(80)]
        *_, (end, _) = simulate({0: group("n", 2, 1, 8)}, tasks)
        assert sum(shape.cores * seconds for _, shape, seconds in tasks) / (16 * end) > 0.88


sizes = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2))
shapes = st.builds(
    Shape, st.integers(1, 8), st.none() | st.integers(1, 3), st.integers(1, 3), st.integers(0, 1)
).filter(lambda shape: (shape.nodes or 1) <= shape.ranks)


@settings(max_examples=60)
@given(
    st.lists(sizes, min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(0, 9), shapes, st.integers(1, 5)), max_size=20),
)
def test_nothing_is_shared_and_every_task_that_fits_runs_as_it_asked(sizes, tasks):
    groups = {k: group("ab"[k], *size) for k, size in enumerate(sizes)}
    nodes = [node for members in groups.values() for node in members]
    there = Counter({worker: n.cores[worker] for n in nodes for worker in n.cores})
    there.update((node.name, gpu) for node in nodes for gpu in range(node.gpus))
    requests = []
    for _, requests in simulate(groups, tasks):
        assert usage(part for wish in requests for part in wish.parts) <= there
        for _, shape, _, _, parts in (wish for wish in requests if wish.parts):
            ranks = Counter(hosts(parts))
            assert sorted(rank for part in parts for rank in part.ranks) == list(range(shape.ranks))
            assert parts[0].ranks[0] == 0
            assert len({node[0] for node in ranks}) == 1
            assert len(ranks) == (shape.nodes or len(ranks))
            assert all(len(part.gpus) == shape.gpus * len(part.ranks) for part in parts)
            for node in ranks:
                assert sum(p.cores for p in parts if p.node == node) == shape.threads * ranks[node]
    for left in requests:
        assert all(left.shape.fewest_nodes(w * t, gpus) > n for n, w, t, gpus in sizes)


def test_small_groups_make_way_for_one_that_holds_the_widest_task():
    target, small = Target(GroupRequest(), 0, 2), [Group(1), Group(2)]
    need = MpiNeed(nodes=2, widest=2)
    history, actions = policy.decide(target, History(), Observed(small, True, mpi=need))
    assert Submit(0, 2) in actions
    assert history.leaving.keys() == {1, 2}

    queued = Group(3, nodes=2, phase=Phase.QUEUED, idle_for=60)
    seen = Observed([*small, queued], True, mpi=need)
    history, _ = policy.decide(Target(GroupRequest(), 0, 4), History(), seen)
    assert 3 not in history.leaving
