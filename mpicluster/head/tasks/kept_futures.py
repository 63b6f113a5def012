"""The futures of clients that vanished without closing. They are kept for `grace`, and computed on
the nodes that there are, but they are no reason to keep or buy any."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from ...base.units import count, format_time_of_day
from ...engine import scheduling

#: Before a lost client's id: the name under which the head wants its futures.
_PREFIX = "mpicluster-kept-"
#: A client that is back so soon is not worth a notice.
_NOTICE_SECONDS = 10.0
#: A look at the whole graph takes at most about one part in so many of the time.
_SHARE_OF_TIME = 20
_UNKNOWN = "The head does not know it: it was lost with the connection, or kept for too long."


def _would_stand_in(task: TaskState, call: Any) -> bool:
    return task.state in ("processing", "memory", "erred") or task.run_spec != call


class KeptFutures:
    def __init__(
        self, scheduler: Scheduler, grace: float | None, announce: Callable[[str], None]
    ) -> None:
        self._scheduler, self._announce = scheduler, announce
        self._grace = math.inf if grace is None else grace
        self._lost_at: dict[str, float] = {}
        self._unannounced: set[str] = set()
        self._look_at = 0.0
        self._for_others: set[TaskState] = set()
        #: Those that were unfinished at the end of their time, since a driver was last there.
        self.abandoned: list[TaskState] = []

    def __bool__(self) -> bool:
        return bool(self._lost_at)

    def keep(self, client: str) -> None:
        """Take over the futures of a client that is about to be removed."""
        if keys := [task.key for task in scheduling.wanted_by(self._scheduler, client)]:
            scheduling.want(self._scheduler, keys, _PREFIX + client)
            self._lost_at[_PREFIX + client], self._look_at = time.monotonic(), 0
            self._unannounced.add(_PREFIX + client)

    def _tasks(self) -> set[TaskState]:
        return {
            task for name in self._lost_at for task in scheduling.wanted_by(self._scheduler, name)
        }

    def count(self) -> int:
        return sum(len(scheduling.wanted_by(self._scheduler, name)) for name in self._lost_at)

    def keys(self) -> list[Key]:
        return [task.key for task in self._tasks()]

    def unfinished(self) -> list[TaskState]:
        return [task for task in self._tasks() if task.state not in ("memory", "erred")]

    async def take(self, keys: Iterable[Key], client: str, is_back: bool) -> None:
        """Give kept futures to a client that recovers them, or that is back and names its own."""
        scheduler = self._scheduler
        await scheduling.graphs_received(scheduler)
        known = [key for key in keys if key in scheduler.tasks]
        scheduling.want(scheduler, known, client)
        unknown = set(keys).difference(known)
        scheduling.tell_cancelled(scheduler, client, unknown, reason="lost", why=_UNKNOWN)
        if is_back:
            self._release(_PREFIX + client)
        else:
            for name in list(self._lost_at):
                self._stop_keeping(known, name)
        self.note_change()

    def make_way_for(self, client: str, graph: Mapping[Key, Any]) -> None:
        """Release the kept futures whose work Dask would take for a part of this graph. A file, or
        the call behind a key, may have changed since; only `recover` asks for the earlier work."""
        lost = self._lost_at.keys() - {_PREFIX + client}
        if not lost:
            return
        tasks = self._scheduler.tasks
        same = (tasks[key] for key in graph if key in tasks)
        unvisited = [task for task in same if _would_stand_in(task, graph[task.key])]
        in_the_way: set[TaskState] = set()
        while unvisited:
            task = unvisited.pop()
            if task not in in_the_way and lost.issuperset(scheduling.clients_of(task)):
                in_the_way.add(task)
                unvisited += task.dependents
        keys = [task.key for task in in_the_way if task.who_wants]
        if not keys:
            return
        for name in lost:
            self._stop_keeping(keys, name)
        self.note_change()
        self._announce(
            f"A lost client's tasks were submitted again, so they are computed anew, and it loses "
            f"{count(len(keys), 'future')}. To keep those, call cluster.recover(client) first."
        )

    def _stop_keeping(self, keys: list[Key], name: str) -> None:
        scheduling.stop_wanting(self._scheduler, keys, name)
        if not scheduling.wanted_by(self._scheduler, name):
            self._release(name)

    def _release(self, name: str) -> None:
        if self._lost_at.pop(name, None) is not None:
            self._unannounced.discard(name)
            scheduling.forget_client(self._scheduler, name)

    def note_change(self) -> None:
        self._look_at = 0

    def step(self, now: float, has_driver: bool) -> None:
        for name, lost_at in list(self._lost_at.items()):
            tasks = scheduling.wanted_by(self._scheduler, name)
            if now - lost_at >= self._grace:
                unfinished = [task for task in tasks if task.state not in ("memory", "erred")]
                self._release(name)
                # The others are still wanted, as after `close_when_done`.
                self.abandoned += [task for task in unfinished if task.state == "forgotten"]
            elif name in self._unannounced and now - lost_at > _NOTICE_SECONDS:
                self._unannounced.remove(name)
                self._announce(self._notice(len(tasks), lost_at + self._grace - now))
        if has_driver:
            self.abandoned.clear()
        if not self._lost_at:
            self._for_others.clear()
        elif now >= self._look_at:
            began = time.thread_time()
            others = [name for name in self._scheduler.clients if name not in self._lost_at]
            self._for_others = scheduling.unfinished_for(self._scheduler, others)
            self._look_at = now + max(1.0, _SHARE_OF_TIME * (time.thread_time() - began))

    @staticmethod
    def _notice(futures: int, seconds: float) -> str:
        until = f" until {format_time_of_day(time.time() + seconds)}" if seconds < math.inf else ""
        return (
            f"A client was lost, and its {count(futures, 'future')} can be had{until} with "
            "cluster.recover(client). Their results go with the jobs that hold them."
        )

    def work_of_others(self) -> set[TaskState] | None:
        """The unfinished tasks that anybody else needs. None is all, as nothing is kept."""
        return self._for_others if self._lost_at else None
