"""A node's memory is for all its workers and tasks together. This tells each worker how much it may
hold, and ends a process when the node has no room."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from ...hosting import wrapper
from ...net.messages import Team
from .process_table import ProcessTable

#: A task's processes are looked for anew after so long.
_MEMBERS_SECONDS = 1.0


class User(NamedTuple):
    """A worker, by its process id, or the processes of a task."""

    who: int | Team
    pids: Sequence[int]
    memory: int

    @property
    def reserved(self) -> int:
        return self.who.memory if isinstance(self.who, Team) else 0

    @property
    def is_idle(self) -> bool:
        return isinstance(self.who, Team) and self.who.is_idle


def limits(workers: Mapping[int, int], available: int) -> dict[int, int]:
    """For each worker by what it uses. One that is past its share seems as full as the node is, so
    it spills and pauses only when the node has little room."""
    share, used = available // max(1, len(workers)), sum(workers.values())
    return {pid: max(share, own * available // max(1, used)) for pid, own in workers.items()}


def victim(users: Sequence[User]) -> User:
    """An idle one, or else the one that is furthest beyond what is reserved for it."""
    return max(users, key=lambda user: (user.is_idle, user.memory - user.reserved))


def _resident(pid: int) -> int:
    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0


class Look(NamedTuple):
    limits: dict[int, int]
    victim: User | None = None


class MemoryWatch:
    def __init__(self, table: ProcessTable, available: int, fraction: float | None) -> None:
        """Beyond that `fraction` of what is available, a process is ended."""
        self._table, self._available, self._fraction = table, available, fraction
        self._members: list[tuple[Team, list[int]]] = []
        self._looked_at = 0.0

    def _users(self, workers: Sequence[int]) -> list[User]:
        if time.monotonic() - self._looked_at > _MEMBERS_SECONDS:
            self._looked_at = time.monotonic()
            self._members = [(team, self._table.members(team)) for team in self._table.teams()]
        users = [User(pid, [pid], _resident(pid)) for pid in workers]
        users += [
            User(team, pids, sum(map(_resident, pids))) for team, pids in self._members if pids
        ]
        return users

    def _is_over(self, users: Sequence[User]) -> bool:
        used = sum(user.memory for user in users)
        return bool(self._fraction) and used > (self._fraction or 0) * self._available

    def look(self, workers: Sequence[int]) -> Look:
        users, doomed = self._users(workers), None
        if self._is_over(users) and len(users) > 1:  # so far, shared pages were counted for each
            self._looked_at = 0
            users = [
                user._replace(memory=wrapper.memory(list(user.pids), is_exact=True))
                for user in self._users(workers)
            ]
        if self._is_over(users):
            doomed = victim(users)
        of_tasks = [user for user in users if isinstance(user.who, Team) and not user.is_idle]
        beyond = sum(max(0, user.memory - user.reserved) for user in of_tasks)
        left = max(0, self._available - self._table.reserved_memory() - beyond)
        of_workers = {user.who: user.memory for user in users if isinstance(user.who, int)}
        return Look(limits(of_workers, left), doomed)
