"""Watches for the reasons to end: no driver, no work, or a task that asked for it."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from ..engine import scheduling, task_specs
from ..errors import ClusterError
from ..request import Request
from ..store.formats import ScriptOrder
from ..store.record import lease_period
from . import lifetime

#: How long the result of the task that stopped the workflow is kept for its client.
RESULT_SECONDS = 10.0
FLUSH_SECONDS = 600.0


class Ending:
    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        self._driver_at = self._work_at = self._used_at = time.monotonic()
        self._tasks_done = 0
        self._lease: str | None = None
        self._lease_until = 0.0
        self._flushed: dict[str, asyncio.Event] = {}
        self.script: ScriptOrder | None = None
        self.close_when_done = self.is_draining = False
        #: Who asked from inside a task, the tasks still to finish, and the results to be fetched.
        self.stopped_by: str | None = None
        self._callers: set[Key] = set()
        self._unfetched: set[Key] = set()
        self._callers_done_at: float | None = None

    def saw_lease(self, lease: str | None) -> None:
        if lease and lease != self._lease:
            self.renew_lease()
        self._lease = lease

    def renew_lease(self) -> None:
        self._lease_until = time.monotonic() + 1.5 * lease_period(self._request.grace or 0)

    def forgive(self, pause: float) -> None:
        self._driver_at += pause
        self._used_at += pause

    def has_driver(self, now: float) -> bool:
        return now < self._lease_until or scheduling.has_live_client(self._scheduler)

    def next_end(
        self, now: float, runnable: int, is_ready: bool, has_blocked: bool, has_kept: bool
    ) -> lifetime.End | None:
        """Return the soonest end. `has_blocked`: tasks wait that only `scale` could help."""
        scheduler = self._scheduler
        if self.has_driver(now):
            self._driver_at = now
        has_run_any = scheduler.n_tasks != self._tasks_done and not has_kept
        if runnable or has_run_any or scheduling.is_receiving_graph(scheduler):
            self._work_at = now
        self._tasks_done = scheduler.n_tasks
        self._used_at = max(self._used_at, self._work_at) if is_ready else now
        signs = lifetime.Signs(
            driver_ago=now - self._driver_at,
            work_ago=now - self._work_at,
            idle_for=now - self._used_at,
            close_when_done=self.close_when_done and not has_blocked,
        )
        return lifetime.next_end(self._request.grace, self._request.idle_timeout, signs)

    def restart_grace(self) -> None:
        self._driver_at = time.monotonic()

    async def hold(self, client: str, mark: str) -> None:
        """Have the client's tasks finish without it. This comes after all that it has sent."""
        await scheduling.graphs_received(self._scheduler)
        wanted = scheduling.wanted_by(self._scheduler, client)
        unfinished = [task.key for task in wanted if task.state not in ("memory", "erred")]
        scheduling.keep_until_done(self._scheduler, unfinished)
        self._flushed.setdefault(mark, asyncio.Event()).set()

    async def flushed(self, marks: Iterable[str]) -> None:
        for mark in marks:
            event = self._flushed.setdefault(mark, asyncio.Event())
            try:
                await asyncio.wait_for(event.wait(), FLUSH_SECONDS)
            except asyncio.TimeoutError:
                raise ClusterError("A client's tasks did not reach the head in time.") from None

    async def stop_after_task(self, by: str, worker_name: str, thread: int | None) -> None:
        address = self._scheduler.aliases.get(worker_name)
        keys: list[Key] = []
        if address:
            with suppress(OSError):
                keys = await self._scheduler.rpc(address).mpicluster_stop_after(thread=thread)
        tasks = self._scheduler.tasks
        self._callers.update(
            key for key in keys if key in tasks and tasks[key].state == "processing"
        )
        self._unfetched.update(self._callers)
        self._callers_done_at = None
        if keys:
            by = f"task {task_specs.name_of_key(self._scheduler, keys[0])}, by {by}"
        self.stopped_by = self.stopped_by or by

    def caller_has_left(self, task: TaskState, state: str) -> bool:
        """Whether this transition is the end of a calling task, by any way."""
        if task.key not in self._callers or state == "processing":
            return False
        self._callers.discard(task.key)
        return True

    def fetched(self, keys: Iterable[Key]) -> None:
        if self._unfetched:
            # Later, so that the reply is on its way before the scheduler closes.
            asyncio.get_running_loop().call_later(
                0.3, self._unfetched.difference_update, list(keys)
            )

    def _has_running(self) -> bool:
        return any(worker.processing for worker in self._scheduler.workers.values())

    def stop_is_due(self, now: float) -> bool:
        if self.stopped_by is None or self._callers or (self.is_draining and self._has_running()):
            return False
        if self._callers_done_at is None:
            self._callers_done_at = now
        tasks = [self._scheduler.tasks.get(key) for key in self._unfetched]
        is_awaited = any(task and task.state == "memory" and task.who_wants for task in tasks)
        least = 1.1 if self.is_draining else 0.1
        patience = RESULT_SECONDS if is_awaited else least
        return now - self._callers_done_at > patience
