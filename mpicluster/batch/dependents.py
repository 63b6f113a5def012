"""Which waiting jobs are pointless once some jobs are stopped."""

from collections.abc import Collection, Iterable
from typing import NamedTuple


class Waiting(NamedTuple):
    id: str
    #: It needs each of these.
    all_of: frozenset[str] = frozenset()
    #: It needs just one of these, which can all still come true.
    any_of: frozenset[str] = frozenset()


class Dependents(NamedTuple):
    #: Leaves first, because cancelling a parent would start its afterany jobs.
    doomed: list[str]
    #: These can still run through another branch of an OR.
    left: list[str]


def _cannot_run(job: Waiting, ending: set[str]) -> bool:
    if job.all_of & ending:
        return True
    return bool(job.any_of) and job.any_of <= ending


def find_dependents(roots: Collection[str], waiting: Iterable[Waiting]) -> Dependents:
    jobs = {job.id: job for job in waiting}
    children: dict[str, list[str]] = {}
    for job in jobs.values():
        for parent in job.all_of | job.any_of:
            children.setdefault(parent, []).append(job.id)

    ending = set(roots)
    unvisited = list(roots)
    while unvisited:
        for job in (jobs[child] for child in children.get(unvisited.pop(), ())):
            if job.id not in ending and _cannot_run(job, ending):
                ending.add(job.id)
                unvisited.append(job.id)

    left = [job.id for job in jobs.values() if job.id not in ending and job.any_of & ending]
    return Dependents([id for id in _leaves_first(ending, children) if id not in roots], left)


def _leaves_first(ids: set[str], children: dict[str, list[str]]) -> list[str]:
    from graphlib import CycleError, TopologicalSorter

    graph = {id: [child for child in children.get(id, ()) if child in ids] for id in sorted(ids)}
    while True:
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:  # jobs that wait for each other never start anyway
            child, parent = error.args[1][:2]
            graph[parent].remove(child)
