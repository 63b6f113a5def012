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

from ..base import records
from ..base.states import Cause
from ..engine import scheduling
from ..net.messages import TimeBudget
from . import announcements, policy
from .announcements import FailedAttempt
from .groups import GroupState
from .retried_tasks import NOWHERE, go_first

#: With no `max_retries`, a task gets so many walltimes.
WALLTIMES = 3
#: Shares of the time for which a group works: what counts as most of it; what a task that was cut
#: short must have before it; and the most that we count on, as groups differ in their start-up.
MOST, FRESH, SURE = 2 / 3, 0.75, 0.9
CHECK_SECONDS = 2.0


class _Waiting(NamedTuple):
    pool: str | None
    rung: int


def _working_time(group: GroupState, rung: int) -> float:
    """Of a group like this one on that rung."""
    walltime = group.launch.group.rung(rung).walltime
    start_up = min(group.up_at, time.monotonic()) - group.started_at
    return walltime - start_up - policy.last_moment(walltime)


def _rungs(group: GroupState) -> range:
    request = group.launch.group
    return range(min(request.max_retries + 1, len(request.ladder)))


def _rung_for(group: GroupState, seconds: float) -> int:
    return next((k for k in _rungs(group) if seconds <= SURE * _working_time(group, k)), 0)


def _rung_after_walltime(group: GroupState) -> int:
    """The next, unless the ladder only offers more memory, which would not help."""
    request = group.launch.group
    kinds = [request.rung(k)._replace(memory=None, tasks_max=None) for k in _rungs(group)]
    if len(set(kinds[group.rung :])) > 1:
        return group.rung + 1
    return kinds.index(kinds[min(group.rung, len(kinds) - 1)])


def running_for(workers: Iterable[WorkerState]) -> dict[Key, float]:
    return {t.key: s for w in workers for t, s in w.executing.items() if t in w.processing}


class LongTasks:
    def __init__(self, scheduler: Scheduler, announce: Callable[[str], None]) -> None:
        self._scheduler, self._announce = scheduler, announce
        #: Of each unfinished task, by any cause.
        self.attempts: dict[Key, list[FailedAttempt]] = {}
        self._needs: dict[Key, float] = {}
        self._waiting: dict[Key, _Waiting] = {}
        self._counts: Counter[_Waiting] = Counter()
        #: The one restriction of all tasks that were handed back: the workers that have time.
        self._places = set(NOWHERE)
        self._told: dict[GroupState, tuple[float, TimeBudget]] = {}
        self._kinds: dict[str, float] = {}
        self._measured_at = 0.0

    def transition(self, task: TaskState, state: str) -> None:
        if state in ("memory", "erred", "forgotten") and (
            self.attempts or self._needs or self._waiting
        ):
            self.attempts.pop(task.key, None)
            self._needs.pop(task.key, None)
            self._wait(task.key, None)
            if task.worker_restrictions is self._places:
                task.worker_restrictions = None

    def _wait(self, key: Key, waiting: _Waiting | None) -> None:
        if before := self._waiting.pop(key, None):
            self._counts -= Counter([before])
        if waiting:
            self._waiting[key] = waiting = max(waiting, before or waiting, key=lambda w: w.rung)
            self._counts[waiting] += 1

    # What the policy asks

    def waits_for(self, pool: str) -> bool:
        return any(waiting.pool == pool for waiting in self._counts)

    def outlasting(self, group: GroupState) -> dict[Key, float]:
        """Those that have had most of the group's time so far, and are not known to end soon."""
        most, tasks = MOST * (time.monotonic() - group.up_at), self._scheduler.tasks
        running = running_for(group.workers.values()).items()
        return {key: s for key, s in running if s > max(most, self._duration(tasks[key]))}

    def needed_rung(self, pool: str, expiring: Iterable[GroupState]) -> int:
        rungs = [waiting.rung for waiting in self._counts if waiting.pool == pool]
        for group in expiring:
            tasks = (task for worker in group.workers.values() for task in worker.executing)
            rungs.append(_rung_for(group, max(map(self._duration, tasks), default=0)))
            rungs += [_rung_after_walltime(group)] * bool(self.outlasting(group))
        return max(rungs, default=0)

    def _duration(self, task: TaskState) -> float:
        return float(task.prefix.duration_average)

    # Starting no task that cannot finish

    def admit(self, group: GroupState, worker: WorkerState) -> None:
        if not group.is_late:
            self._places.add(worker.address)
        if group in self._told:
            self._send(group, [worker])

    def forget(self, address: str) -> None:
        self._places.discard(address)

    def _send(self, group: GroupState, workers: Iterable[WorkerState]) -> None:
        ends, budget = self._told[group]
        budget = records.plain(budget) | {"left": ends - time.monotonic()}
        for worker in workers:
            self._scheduler.worker_send(worker.address, {"op": "mpicluster-time", "budget": budget})

    def _send_needs(self) -> None:
        needs = {str(key): seconds for key, seconds in self._needs.items()}
        for group, (_, budget) in self._told.items():
            budget.tasks = needs
            self._send(group, group.workers.values())

    def tell(self, group: GroupState, successor_has: float) -> None:
        """`successor_has`: the seconds for which the cluster could still use a successor."""
        now = time.monotonic()
        if now - self._measured_at > CHECK_SECONDS:
            self._measured_at, kinds = now, self._scheduler.task_prefixes.values()
            self._kinds = {k.name: k.duration_average for k in kinds if k.duration_average > 1}
            self._told = {g: told for g, told in self._told.items() if g.workers}
        ends = group.deadline - policy.last_moment(group.launch.job.walltime)
        longest = min(successor_has, SURE * max(_working_time(group, k) for k in _rungs(group)))
        # Only what may soon matter, and roughly, so that workers are seldom told.
        kinds_now = {
            k: float(f"{s:.2g}") for k, s in self._kinds.items() if 2 * s + 10 > ends - now
        }
        ended, told = self._told.get(group, (-math.inf, TimeBudget(0, 0, {}, {})))
        if (
            abs(ends - ended) < 5
            and abs(longest - told.longest) <= longest / 20
            and kinds_now == told.kinds
        ):
            return
        needs = {str(key): seconds for key, seconds in self._needs.items()}
        self._told[group] = ends, TimeBudget(0, longest, kinds_now, needs)
        self._send(group, group.workers.values())
        if group.is_late and (ends > ended + 5 or longest < told.longest):
            group.is_late = False
            self._places.update(group.workers)
            scheduling.offer_waiting_tasks(self._scheduler, group.workers.values())

    def hand_back(
        self, group: GroupState, task: TaskState, seconds: float, least_rung: int
    ) -> None:
        """A worker has refused it, and is about to have it scheduled anew."""
        if not scheduling.is_free_to_move(task, self._places):
            self._needs[task.key] = math.inf  # no successor could have it
            return self._send_needs()
        if not group.is_late:
            group.is_late = True
            self._places.difference_update(group.workers)
        task.worker_restrictions = self._places
        seconds = self._duration(task) if self._duration(task) > 0 else seconds
        rung = max(least_rung, _rung_for(group, max(seconds, self._needs.get(task.key, 0))))
        self._wait(task.key, _Waiting(group.launch.pool, rung))

    # Failing by the walltime

    def cut_short(self, group: GroupState, running: Mapping[Key, float]) -> None:
        request, tasks = group.launch.group, self._scheduler.tasks
        ends = min(time.monotonic(), group.deadline - policy.last_moment(group.launch.job.walltime))
        allowed = (
            request.max_retries + 1 if request.max_retries or request.forbids_retries else WALLTIMES
        )
        for key, seconds in running.items():
            if (task := tasks.get(key)) is None or task.state in ("memory", "erred"):
                continue
            go_first(task)
            rung = _rung_for(group, seconds)
            if seconds > MOST * (ends - group.up_at):
                group.cause, rung = Cause.WALLTIME, _rung_after_walltime(group)
                failed = FailedAttempt(str(group.launch), Cause.WALLTIME, request.rung(group.rung))
                self.attempts.setdefault(key, []).append(failed)
                attempts = self.attempts[key]
                used = sum(attempt.cause is Cause.WALLTIME for attempt in attempts)
                self._announce(
                    announcements.cut_short(key, seconds, failed, request.rung(rung), used, allowed)
                )
                if used >= allowed and task.state in ("processing", "no-worker", "queued"):
                    scheduling.fail_task(
                        self._scheduler, key, announcements.exhausted(key, attempts)
                    )
                    continue
            self._needs[key] = min(2 * seconds, FRESH * _working_time(group, rung))
            self._wait(key, _Waiting(group.launch.pool, rung))
        if running:
            self._send_needs()
