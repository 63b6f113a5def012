"""Which tasks get which cores, memory and GPUs."""

import heapq
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from mpicluster.head.groups import policy
from mpicluster.head.groups.placement import Node, Request, Round
from mpicluster.head.groups.policy_records import (
    Group,
    History,
    Observed,
    Phase,
    Reserved,
    Submit,
    Target,
)
from mpicluster.head.room.capacity import Size
from mpicluster.head.room.learnt_rungs import LearntRungs
from mpicluster.net.needs import Shape
from mpicluster.net.reservation_messages import Offer
from mpicluster.request import GroupRequest


def group(nodes, workers, cores, gpus=0, memory=100, network_slots=None):
    made = []
    for index in range(nodes):
        node = Node(index, Offer(workers * cores, gpus, memory, network_slots=network_slots))
        node.workers = {f"{index}-{k}": range(k * cores, (k + 1) * cores) for k in range(workers)}
        made.append(node)
    return made


def nodes_of(parts):
    return [node for _, node in sorted((seat.rank, p.node) for p in parts for seat in p.seats)]


def placed(nodes, shape, holders=(), ordinary=()):
    found = Round({0: nodes}, Counter(ordinary).__getitem__).place(
        Request(shape, (0, True, 0), [0], holders)
    )
    return nodes_of(found[1])


def simulate(groups, tasks):
    """`tasks` are (arrival, shape, seconds). Yields the time, and what runs and waits then."""
    events = [(arrival, 1, index) for index, (arrival, _, _) in enumerate(tasks)]
    heapq.heapify(events)
    waiting, running = [], {}
    while events:
        now, arrives, index = heapq.heappop(events)
        if arrives:
            waiting.append(index)
        else:
            number, parts = running.pop(index)
            for node in {part.node for part in parts}:
                groups[number][node].give_back((0, True, index))
        if events and events[0][:2] == (now, 1):
            continue
        placing, blocked = Round(groups, lambda _: 0), set()
        for index in sorted(waiting):
            if (shape := tasks[index][1]) not in blocked:
                has_predecessor = any(tasks[other][1] == shape for other in running)
                found = placing.place(
                    Request(shape, (0, True, index), list(groups), (), has_predecessor)
                )
                if found:
                    running[index] = found
                    waiting.remove(index)
                    heapq.heappush(events, (now + tasks[index][2], 0, index))
                else:
                    blocked.add(shape)
        yield now, running, waiting


def starts(groups, tasks):
    began = {}
    for now, running, _ in simulate(groups, tasks):
        began = dict.fromkeys(running, now) | began
    return [began[index] for index in range(len(tasks))]


def test_ranks_take_the_fewest_nodes_or_as_many_as_asked_for():
    assert placed(group(3, 2, 2), Shape(3)) == [0] * 3
    assert placed(group(3, 2, 2), Shape(6)) == [0] * 4 + [1] * 2
    assert placed(group(3, 2, 2), Shape(5, nodes=3)) == [0, 0, 1, 1, 2]
    assert placed(group(3, 2, 2), Shape(2, threads=3)) == [0, 1]


def test_memory_spreads_ranks_that_would_fit_one_node():
    assert placed(group(2, 1, 4), Shape(2, memory=(120,))) == [0, 1]


def test_idle_cores_are_taken_before_those_of_ordinary_tasks():
    assert placed(group(2, 1, 2), Shape(2), ordinary=["0-0"]) == [1, 1]
    assert placed(group(2, 1, 2), Shape(4), ordinary=["0-0"]) == [0, 0, 1, 1]


def test_ranks_go_where_their_blocks_are_while_there_is_room():
    assert placed(group(2, 1, 2), Shape(4), ["1-0", "0-0", "1-0", "1-0"]) == [1, 0, 1, 0]


def test_parts_of_a_gpu_share_one_and_leave_the_other_whole():
    tasks = [(0, Shape(1, gpus=gpus), 1) for gpus in (0.5, 0.5, 1, 1 / 3)]
    assert starts({0: group(1, 1, 4, gpus=2)}, tasks) == [0, 0, 0, 1]


def test_on_slingshot_only_two_worlds_span_a_node_at_once():
    tasks = [(0, Shape(2, nodes=2), 1)] * 3 + [(0, Shape(2), 1)]
    assert starts({0: group(2, 1, 8, network_slots=2)}, tasks) == [0, 0, 1, 0]


def test_small_tasks_fill_a_gap_but_cannot_keep_a_large_one_waiting():
    small = [(0.5 * k, Shape(1), 1.2) for k in range(1, 60)]
    began = starts({0: group(1, 1, 4)}, [(0, Shape(2), 5), (0.1, Shape(4), 1), *small])
    assert began[2] == 0.5
    assert 5 <= began[1] <= 5 + 1.2


def test_nor_can_tasks_with_little_memory_keep_one_with_much_waiting():
    small = [(0.5 * k, Shape(1, memory=(30,)), 1.2) for k in range(60)]
    began = starts({0: group(1, 1, 8)}, [*small[:2], (0.6, Shape(1, memory=(90,)), 1), *small[2:]])
    assert began[2] < 4


def test_a_mixed_ensemble_keeps_the_cores_in_use():
    for seed, sizes in enumerate([[1, 2, 4, 8], [1, 2, 3, 5]]):
        draw = random.Random(seed)
        tasks = [(0, Shape(1, threads=draw.choice(sizes)), draw.uniform(2, 6)) for _ in range(400)]
        *_, (end, _, _) = simulate({0: group(2, 2, 4)}, tasks)
        assert sum(shape.cores * seconds for _, shape, seconds in tasks) / (16 * end) > 0.95


sizes = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2))
shapes = st.builds(
    Shape,
    ranks=st.integers(1, 8),
    nodes=st.none() | st.integers(1, 3),
    threads=st.integers(1, 3),
    gpus=st.sampled_from([0, 0, 0.5, 1]),
    memory=st.sampled_from([(), (40,), (120,)]),
).filter(lambda shape: (shape.nodes or 1) <= shape.ranks)


@settings(max_examples=60)
@given(
    st.lists(sizes, min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(0, 9), shapes, st.integers(1, 5)), max_size=20),
)
def test_nothing_is_given_twice_and_every_task_that_fits_runs_as_it_asked(sizes, tasks):
    waiting = []
    for _, running, waiting in simulate({k: group(*size) for k, size in enumerate(sizes)}, tasks):  # noqa: B007
        used = Counter()
        for index, (number, parts) in running.items():
            shape, nodes = tasks[index][1], nodes_of(parts)
            assert (len(nodes), parts[0].seats[0].rank) == (shape.ranks, 0)
            assert len(set(nodes)) == (shape.nodes or len(set(nodes)))
            for place, seat in (((number, p.node), seat) for p in parts for seat in p.seats):
                assert (len(seat.cores), bool(seat.gpus)) == (shape.threads, bool(shape.gpus))
                used.update({(place, "core", core): 1 for core in seat.cores})
                used.update({(place, "gpu", gpu): shape.gpus for gpu in seat.gpus})
                used[place, "memory"] += shape.memory_per_rank / 100
        assert max(used.values(), default=0) <= 1.0001
    for index in waiting:
        assert not any(Size(n, w * c, gpus, 100).holds(tasks[index][1]) for n, w, c, gpus in sizes)


def test_a_task_starts_on_the_rung_that_most_of_its_functions_last_tasks_needed():
    learnt, shape = LearntRungs(), Shape(1, memory=(10, 20, 40))
    first_rungs = []
    for task, needed in enumerate([15, 15, 30, 5, 5, 5]):
        learnt.note("fit", shape, task, "memory", needed)
        first_rungs.append(learnt.apply("fit", shape).memory[0])
    assert first_rungs == [10, 20, 20, 20, 20, 10]
    assert learnt.apply("another", shape) == shape


def test_small_groups_make_way_for_one_that_holds_the_widest_task():
    target, small = Target(GroupRequest(), 0, 2), [Group(1), Group(2)]
    need = Reserved(nodes=2, widest=2)
    history, actions = policy.decide(target, History(), Observed(small, True, reserved=need))
    assert Submit(0, 2) in actions
    assert history.leaving.keys() == {1, 2}

    queued = Group(3, nodes=2, phase=Phase.QUEUED, idle_for=60)
    seen = Observed([*small, queued], True, reserved=need)
    history, _ = policy.decide(Target(GroupRequest(), 0, 4), History(), seen)
    assert 3 not in history.leaving
