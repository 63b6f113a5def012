"""Finds the jobs of a cluster whose files are gone or damaged, by the tokens that they carry."""

import re

from .. import batch
from ..base.states import JobState
from ..errors import Unanswered
from ..jobs.snapshot import Info, State
from ..store.registry import Unreadable


def _live_ids(system: batch.BatchSystem, cluster_id: str) -> list[str]:
    token = re.compile(rf"\bjob[0-9]+-{re.escape(cluster_id)}\b")
    ids = [job_id for job_id, mark in system.marks().items() if token.search(mark)]
    if not ids:
        return []
    listed = system.poll(ids)
    return [id for id in ids if id in listed and listed[id].state is not JobState.ENDED]


def jobs_of(cluster: Unreadable) -> list[tuple[batch.BatchSystem, str]]:
    """Return its jobs that have not ended. Raises Unanswered."""
    named = cluster.entry.system
    names = [named, batch.LOCAL] if named else batch.names()
    found: list[tuple[batch.BatchSystem, str]] = []
    for system in map(batch.get, dict.fromkeys(names)):
        try:
            found += [(system, job_id) for job_id in _live_ids(system, cluster.id)]
        except Unanswered:
            if named:  # an entry of format 1 may name no system, and this host has few of them
                raise
    return found


def info(cluster: Unreadable) -> Info:
    entry = cluster.entry
    return Info(
        name=entry.name or cluster.workdir.name,
        system=entry.system or "",
        workdir=cluster.workdir,
        state=State.UNKNOWN,
        id=cluster.id,
        tags=entry.tags,
        reason=cluster.problem,
    )
