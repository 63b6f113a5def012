"""Tasks that are long beside a walltime. A group starts none that only a successor can finish, and
only a task that had most of a walltime to itself has failed by it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from ...base import records
from ...base.states import Cause
from ...engine import scheduling, task_specs
from ...net.messages import TIME_BUDGET, TimeBudget
from ..groups import policy
from ..groups.group_state import GroupState
from . import announcements
from .announcements import FailedAttempt
from .needs_table import NeedsTable

#: With no `max_retries`, a task gets so many walltimes.
WALLTIMES = 3
#: Shares of the time for which a group works: what counts as most of it; what a task that was cut
#: short must have before it; and the most that we count on, as groups differ in their start-up.
MOST, FRESH, SURE = 2 / 3, 0.75, 0.9
CHECK_SECONDS = 2.0


class _Waiting(NamedTuple):
    pool: str
    rung: int


def _working_time(group: GroupState, rung: int) -> float:
    """Return the seconds for which a group like this one can work on that rung."""
    walltime = group.launch.group.rung(rung).walltime
    start_up = min(group.up_at, time.monotonic()) - group.started_at
    return walltime - start_up - policy.last_moment(walltime)


def _rungs(group: GroupState) -> range:
    request = group.launch.group
    return range(min(request.max_retries + 1, len(request.ladder)))


def rung_for(group: GroupState, seconds: float) -> int:
    return next((k for k in _rungs(group) if seconds <= SURE * _working_time(group, k)), 0)


def _rung_after_walltime(group: GroupState) -> int:
    """Return the next rung, unless the ladder only offers more memory, which would not help."""
    request = group.launch.group
    kinds = [request.rung(k)._replace(memory=None, tasks_max=None) for k in _rungs(group)]
    if len(set(kinds[group.rung :])) > 1:
        return group.rung + 1
    return kinds.index(kinds[min(group.rung, len(kinds) - 1)])


def running_for(workers: Iterable[WorkerState]) -> dict[Key, float]:
    return {t.key: s for w in workers for t, s in w.executing.items() if t in w.processing}


class LongTasks:
    def __init__(
        self, scheduler: Scheduler, table: NeedsTable, announce: Callable[[str], None]
    ) -> None:
        self._scheduler, self._table, self._announce = scheduler, table, announce
        #: The pool and rung that each unfinished long task needs, and how many need each.
        self._waiting: dict[Key, _Waiting] = {}
        self._counts: Counter[_Waiting] = Counter()
        #: Those that have to run where they are, however little time is left.
        self._pinned: set[Key] = set()
        self._told: dict[GroupState, tuple[float, TimeBudget]] = {}
        self._kinds: dict[str, float] = {}
        self._measured_at = 0.0

    def transition(self, task: TaskState, state: str) -> None:
        if (self._waiting or self._pinned) and state in ("memory", "erred", "forgotten"):
            self._pinned.discard(task.key)
            self._stop_waiting(task.key)

    def _stop_waiting(self, key: Key) -> int:
        """Returns the rung that it needed."""
        before = self._waiting.pop(key, None)
        if before is None:
            return 0
        self._counts -= Counter([before])
        return before.rung

    def _require(self, task: TaskState, group: GroupState, seconds: float, rung: int) -> None:
        waiting = _Waiting(str(group.launch.pool), max(rung, self._stop_waiting(task.key)))
        self._waiting[task.key] = waiting
        self._counts[waiting] += 1
        self._table.revise(task, seconds=max(seconds, self._table.of(task).seconds))
        self._table.require_rung(task, *waiting)

    # What the policy asks

    def is_late(self, group: GroupState) -> bool:
        """Whether tasks wait that it has too little time left for."""
        own = (needs for needs in self._table.waiting if needs.pool in (None, group.launch.pool))
        return any(not group.has_time_for(needs.seconds) for needs in own)

    def outlasting(self, group: GroupState) -> dict[Key, float]:
        """Return the tasks that have had most of the group's time, and may not end soon."""
        most, tasks = MOST * (time.monotonic() - group.up_at), self._scheduler.tasks
        running = running_for(group.workers.values()).items()
        return {key: s for key, s in running if s > max(most, self._duration(tasks[key]))}

    def needed_rung(self, pool: str, expiring: Iterable[GroupState]) -> int:
        rungs = [waiting.rung for waiting in self._counts if waiting.pool == pool]
        for group in expiring:
            tasks = (task for worker in group.workers.values() for task in worker.executing)
            rungs.append(rung_for(group, max(map(self._duration, tasks), default=0)))
            if self.outlasting(group):
                rungs.append(_rung_after_walltime(group))
        return max(rungs, default=0)

    def _duration(self, task: TaskState) -> float:
        return float(task.prefix.duration_average)

    # Starting no task that cannot finish

    def admit(self, group: GroupState, worker: WorkerState) -> None:
        if group in self._told:
            self._send(group, [worker])

    def _send(self, group: GroupState, workers: Iterable[WorkerState]) -> None:
        ends, budget = self._told[group]
        budget.pinned = list(map(str, self._pinned))
        plain = records.plain(budget) | {"left": ends - time.monotonic()}
        for worker in workers:
            scheduling.send_to_worker(self._scheduler, worker.address, TIME_BUDGET, budget=plain)

    def _measure(self, now: float) -> None:
        if now - self._measured_at > CHECK_SECONDS:
            self._measured_at, kinds = now, self._scheduler.task_prefixes.values()
            self._kinds = {k.name: k.duration_average for k in kinds if k.duration_average > 1}
            self._told = {group: told for group, told in self._told.items() if group.workers}

    def tell(self, group: GroupState, successor_has: float) -> None:
        """Tell its workers the time left. `successor_has`: how long a successor could work."""
        now = time.monotonic()
        self._measure(now)
        ends = group.works_until
        longest = min(successor_has, SURE * max(_working_time(group, k) for k in _rungs(group)))
        # Only what may soon matter, and roughly, so that workers are seldom told.
        kinds = {k: float(f"{s:.2g}") for k, s in self._kinds.items() if 2 * s + 10 > ends - now}
        ended, told = self._told.get(
            group, (-math.inf, TimeBudget(left=0, longest=0, kinds={}, pinned=[]))
        )
        is_same_time = abs(ends - ended) < 5 and abs(longest - told.longest) <= longest / 20
        if is_same_time and kinds == told.kinds:
            return
        group.successors_longest = longest
        self._told[group] = ends, TimeBudget(left=0, longest=longest, kinds=kinds, pinned=[])
        self._send(group, group.workers.values())
        if self._waiting and (ends > ended + 5 or longest < told.longest):
            scheduling.offer_waiting_tasks(self._scheduler, group.workers.values())

    def hand_back(
        self, group: GroupState, task: TaskState, seconds: float, least_rung: int
    ) -> None:
        """Note what a task needs that a worker has refused for lack of time."""
        if scheduling.is_pinned(task):
            self._pinned.add(task.key)
            self._send(group, group.workers.values())
            return
        seconds = max(seconds, self._table.of(task).seconds)
        rung = max(least_rung, rung_for(group, seconds))
        self._require(task, group, min(seconds, group.successors_longest), rung)

    # Failing by the walltime

    def cut_short(self, group: GroupState, running: Mapping[Key, float]) -> None:
        worked_for = min(time.monotonic(), group.works_until) - group.up_at
        for key, seconds in running.items():
            task = self._scheduler.tasks.get(key)
            if task is None or task.state in ("memory", "erred"):
                continue
            scheduling.go_first(task)
            rung = rung_for(group, seconds)
            if seconds > MOST * worked_for:
                group.cause, rung = Cause.WALLTIME, _rung_after_walltime(group)
                if not self._count_attempt(group, task, seconds, rung):
                    continue
            if not scheduling.is_pinned(task):
                needed = min(2 * seconds, FRESH * _working_time(group, rung))
                self._require(task, group, needed, rung)

    def _count_attempt(self, group: GroupState, task: TaskState, seconds: float, rung: int) -> bool:
        """Returns whether it goes on."""
        request, attempts = group.launch.group, self._table.entry(task).attempts
        is_set = request.max_retries or request.forbids_retries
        allowed = request.max_retries + 1 if is_set else WALLTIMES
        failed = FailedAttempt(str(group.launch), Cause.WALLTIME, request.rung(group.rung))
        attempts.append(failed)
        used = sum(attempt.cause is Cause.WALLTIME for attempt in attempts)
        name = task_specs.name(task)
        self._announce(
            announcements.cut_short(
                name, seconds, failed, then=request.rung(rung), used=used, allowed=allowed
            )
        )
        if used < allowed or task.state not in ("processing", "no-worker", "queued"):
            return True
        scheduling.fail_task(self._scheduler, task.key, announcements.exhausted(name, attempts))
        return False
