"""Finds the jobs of a cluster whose files are gone or damaged, by the tokens that they carry."""

import re
from contextlib import suppress

from .. import batch
from ..base.states import JobState
from ..errors import Unanswered
from ..jobs.snapshot import Info, State
from ..store.registry import Unreadable


def jobs_of(cluster: Unreadable) -> list[tuple[batch.BatchSystem, str]]:
    """Those that have not ended. Raises Unanswered."""
    token = re.compile(rf"\bjob[0-9]+-{re.escape(cluster.id)}\b")
    named = cluster.entry.system
    found: list[tuple[batch.BatchSystem, str]] = []
    for system in map(batch.get, dict.fromkeys([named, batch.LOCAL] if named else batch.names())):
        # An entry of format 1 may not name its system, and this host has few of them.
        with suppress(*([] if named else [Unanswered])):
            ids = [job_id for job_id, mark in system.marks().items() if token.search(mark)]
            listed = system.poll(ids) if ids else {}
            found += [
                (system, id)
                for id in ids
                if id in listed and listed[id].state is not JobState.ENDED
            ]
    return found


def info(cluster: Unreadable) -> Info:
    entry = cluster.entry
    name, system = entry.name or cluster.workdir.name, entry.system or ""
    return Info(
        name, system, cluster.workdir, State.UNKNOWN, cluster.id, entry.tags, reason=cluster.problem
    )
