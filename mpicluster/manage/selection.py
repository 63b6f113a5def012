"""Finds the clusters that a user means: to load one, or to stop some."""

import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..base.states import JobState
from ..errors import ClusterNotFound, InvalidRequest, did_you_mean
from ..jobs import snapshot, tracker
from ..jobs.snapshot import Info, State
from ..jobs.tracker import Observation
from ..store import registry
from ..store.record import FOLDER_PREFIX, RECORD, Record

Target = str | os.PathLike[str]
SPEC_SUFFIXES = (".yaml", ".yml", ".json")
NOT_CREATED = "Cluster has not been created."
CLOSED = "Cluster was closed, submit a new one."


def is_path(target: Target) -> bool:
    if not isinstance(target, str):
        return True
    return "/" in target or target.lower().endswith(SPEC_SUFFIXES)


def _at_path(target: Target, candidates: Callable[[], Sequence[Record]]) -> list[Record]:
    """Return the cluster of a workdir, the one whose copy of a spec this is, or all of a spec."""
    path = Path(os.path.expandvars(target)).expanduser()
    real = Path(os.path.realpath(path))
    for folder in (real, real.parent):
        if folder.name.startswith(FOLDER_PREFIX) and (folder / "tls.crt").exists():
            return [Record.in_folder(folder)]
    if real.is_dir() or real.name == RECORD:
        record = Record.in_workdir(real if real.is_dir() else real.parent)
        return [record] if record else []
    specs = [(record.stored.spec, record) for record in candidates() if record.stored.spec]
    # Folders that link to one common spec are siblings too, so the link itself is tried first.
    typed = os.path.join(os.path.realpath(path.parent), path.name)
    if typed == str(real):
        return [record for spec, record in specs if typed in (spec.path, spec.real_path)]
    linked = [record for spec, record in specs if spec.path == typed]
    return linked or [record for spec, record in specs if spec.path == str(real)]


def _named(name: str, records: Sequence[Record]) -> list[Record]:
    """Return the clusters of exactly this name, or if there are none, those that it globs."""
    exact = [record for record in records if record.request.name == name]
    globbed = [record for record in records if fnmatchcase(record.request.name, name)]
    return exact or globbed or _with_job(name, records)


def _with_job(job_id: str, records: Sequence[Record]) -> list[Record]:
    """Return the newest cluster with a job of this id, since ids are used again."""
    for record in reversed(records):
        if any(launch.plain_id() == job_id for launch in record.launches()):
            return [record]
    return []


def _choose(live: Sequence[Observation]) -> Record:
    here = [observation for observation in live if _started_here(observation.record)]
    if here:
        return here[-1].record
    if len(live) == 1:
        return live[0].record
    lines = [f"  {s.record.request.name}  {s.jobs[0].launch}  {s.record.workdir}" for s in live]
    raise ClusterNotFound(
        f"{NOT_CREATED} None was started from {os.getcwd()}, and several are live elsewhere; "
        "choose one by its name or workdir:\n" + "\n".join(lines)
    )


def _started_here(record: Record) -> bool:
    places = (record.stored.cwd, str(record.workdir))
    return os.getcwd() in places


def find(target: Target | None = None, *, closed_too: bool = False, settle: bool = False) -> Record:
    """Return the live cluster that is meant, or else the newest that ended."""

    def candidates(ended_too: bool) -> list[Record]:
        if target is not None and is_path(target):
            return _at_path(target, lambda: registry.records(ended_too=ended_too))
        records = registry.records(ended_too=ended_too)
        if target is not None:
            named = [record for record in records if record.request.name == target]
            return named or _with_job(str(target), records)
        return records

    observations = tracker.survey(candidates(ended_too=False), settle=settle)
    live = [observation for observation in observations if observation.is_live]
    may_mean_ended = closed_too and target is None
    if live and (not may_mean_ended or any(_started_here(seen.record) for seen in live)):
        return _choose(live)
    ended = candidates(ended_too=True)
    if target is None:
        from_here = [record for record in ended if _started_here(record)]
        if live and not from_here:
            return _choose(live)
        if from_here or not closed_too:
            ended = from_here
    if not ended:
        raise ClusterNotFound(f"{NOT_CREATED} {_nothing_found(target)}")
    info = snapshot.take(tracker.Tracker(ended[-1]).look())
    is_closed = info.state is State.CLOSED or (info.status != "F" and ended[-1].stop_order())
    if is_closed and not closed_too:
        raise ClusterNotFound(f"{CLOSED} ({info.reason or ended[-1].workdir})")
    return ended[-1]


def _nothing_found(target: Target | None) -> str:
    if target is None:
        return f"None is live, and none was started from {os.getcwd()}."
    if is_path(target):
        return f"{os.fspath(target)} is no cluster's workdir or spec."
    names = {record.request.name for record in registry.records(ended_too=True)}
    if str(target).isdigit():
        return f"None has a job {target}, or that name."
    return f"None is named {target!r}{did_you_mean(str(target), names) or '.'}"


class Stopped(NamedTuple):
    """What `mpicluster.stop` ended, or with `dry_run` would end. It is false if nothing matched.

    Attributes:
        clusters: An `Info` of each cluster, from just before.
        dependents: The ids of the dependent jobs that were cancelled.
        dependents_left: The ids of those that were left, as they can run by another branch.
    """

    clusters: tuple[Info, ...]
    dependents: tuple[str, ...] = ()
    dependents_left: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.clusters)


def select(
    targets: Iterable[Target],
    tags: Iterable[str],
    everything: bool,
    pool: str | None,
    dry_run: bool,
) -> list[Observation]:
    """Return the clusters that match any selector, and still have a job."""
    targets = list(targets)
    tags = set(tags)
    if not (targets or tags or everything):
        raise InvalidRequest("Say what to stop: a spec, a name, a workdir or a tag, or else all.")
    live, unreadable = registry.read_all()
    skipped = [os.path.realpath(cluster.workdir) for cluster in unreadable]
    targets = [t for t in targets if not (is_path(t) and os.path.realpath(t) in skipped)]
    chosen = [record for record in live if everything or tags & set(record.request.tags)]
    for target in targets:
        if not os.fspath(target):
            raise InvalidRequest("An empty name selects nothing.")
        if is_path(target):
            chosen += _at_path(target, lambda: live)
        else:
            chosen += _named(str(target), live)
    distinct = list({record.id: record for record in chosen}.values())
    observations = [
        observation
        for observation in tracker.survey(distinct, settle=not dry_run)
        if observation.has_jobs
    ]
    return observations if pool is None else _with_pool(observations, pool)


def select_unreadable(
    targets: Iterable[Target], tags: Iterable[str], everything: bool
) -> list[registry.Unreadable]:
    """Return the clusters that match, and of which only their entry in the list is left."""

    def is_meant(cluster: registry.Unreadable, target: Target) -> bool:
        if is_path(target):
            places = (str(cluster.workdir), cluster.entry.folder)
            return os.path.realpath(Path(target).expanduser()) in map(os.path.realpath, places)
        return cluster.entry.name == target or fnmatchcase(cluster.entry.name, str(target))

    return [
        cluster
        for cluster in registry.read_all()[1]
        if everything
        or set(tags) & set(cluster.entry.tags)
        or any(is_meant(cluster, target) for target in targets)
    ]


def _with_pool(observations: list[Observation], pool: str) -> list[Observation]:
    having = [s for s in observations if pool in s.record.request.pools]
    if observations and not having:
        pools = sorted({name for s in observations for name in s.record.request.pools})
        hint = did_you_mean(pool, pools) or "."
        raise InvalidRequest(f"There is no pool {pool!r}{hint} The pools are: {', '.join(pools)}.")
    for observation in having:
        head = observation.jobs[0]
        if head.launch.pool == pool and head.state is not JobState.ENDED:
            raise InvalidRequest(f"The pool {pool!r} holds the head; stop the whole cluster.")
    return having


def _several(value: Target | Iterable[Target] | None) -> list[Target]:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def stop(
    *targets: Target,
    spec: Target | Iterable[Target] | None = None,
    name: str | Iterable[str] | None = None,
    workdir: Target | Iterable[Target] | None = None,
    tag: str | Iterable[str] | None = None,
    all: bool = False,
    pool: str | None = None,
    dependents: bool = False,
    dry_run: bool = False,
    drain: bool = False,
) -> Stopped:
    """End every cluster that matches any selector, and return once its jobs are gone.

    `spec`, `name`, `workdir` and `tag` each take one value or several.

    Args:
        *targets: Names or paths. A word with a "/", or that ends as a spec does, is a path.
        spec: Selects every cluster that was started from this file.
        name: Selects every cluster of this name. If none has it exactly, it is a glob.
        workdir: Selects the cluster in this workdir.
        tag: Selects the clusters with this tag.
        all: Selects all your clusters.
        pool: End only this pool's jobs, and the tasks that wait for it.
        dependents: First cancel your jobs that wait for them, which would otherwise start.
        dry_run: End nothing, and return what would be ended.
        drain: Let the running tasks finish first.

    Returns:
        A `Stopped`, which is false if nothing matched.

    Raises:
        InvalidRequest: There is no selector, or the pool is unknown or holds the head.
        StopFailed: Some job could not be cancelled. The others were.

    Example:
        >>> stopped = mpicluster.stop(name="ens-*", dependents=True)
        >>> [info.name for info in stopped.clusters]
        ['ens-1', 'ens-2']
    """
    from . import stopping, unreadable, workflow

    paths = [Path(path) for path in (*_several(spec), *_several(workdir))]
    # A name may look like a path, so those given as names are resolved here.
    live, lost = registry.read_all()
    for pattern in map(str, _several(name)):
        paths += [record.folder for record in _named(pattern, live)]
        paths += [other.workdir for other in lost if fnmatchcase(other.entry.name, pattern)]
    tags = list(map(str, _several(tag)))
    if name and not (targets or paths or tags or all):
        return Stopped(())
    meant = [*targets, *paths]
    observations = select(meant, tags, everything=all, pool=pool, dry_run=dry_run)
    before = tuple(map(snapshot.take, observations))
    act = stopping.Stop(
        stopping.caller("mpicluster.stop()"), pool=pool, dry_run=dry_run, drain=drain
    )
    if pool is None:
        for cluster in select_unreadable(meant, tags, everything=all):
            if act.run_unreadable(cluster, dependents):
                before += (unreadable.info(cluster),)
    workflow.run_stop(act, observations, dependents)
    act.raise_problems()
    return Stopped(before, tuple(act.dependents_cancelled), tuple(act.dependents_left))
