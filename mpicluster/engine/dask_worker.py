"""Dask's worker and Nanny, with no HTTP listener, and with answers for the supervisor."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import dask
import psutil
from dask.sizeof import sizeof
from dask.typing import Key
from dask.utils import key_split
from distributed import Nanny, Worker
from distributed.core import Status, clean_exception, error_message
from distributed.http.routing import RoutingApplication
from distributed.protocol.serialize import ToPickle
from distributed.spill import SpillBuffer
from distributed.utils_comm import gather_from_workers
from distributed.versions import get_versions
from distributed.worker_state_machine import (
    ExecuteFailureEvent,
    ExecuteSuccessEvent,
    RescheduleEvent,
)
from tornado.httpserver import HTTPServer
from tornado.ioloop import PeriodicCallback

from .. import killed
from ..base import error_text, records
from ..base.memory_kills import RecentKills
from ..errors import ClusterError
from ..net.messages import (
    HOLDINGS,
    MEMORY_LIMIT,
    NOTICES,
    PROGRAM_KILLED,
    TIME_BUDGET,
    TOO_LONG,
    FromRank,
    Holdings,
    TimeBudget,
    WorkerDied,
)
from . import preloading, setup
from .detours import ListensTwice
from .fork_server import CONFIG_PATHS
from .imports import fast_imports

Handlers = Mapping[str, Callable[..., Any]]
#: A task that fails so soon after a kill for memory has failed by it.
_KILL_SECONDS = 10.0
_LATE_IMPORTS = (
    *("dask.multiprocessing", "multiprocessing.popen_forkserver", "multiprocessing.synchronize"),
    *("numpy.random", "tornado.platform.asyncio"),
)


@fast_imports()
def warm_up() -> None:
    """Before the fork, fill the caches that each worker would otherwise fill for itself."""
    for name in _LATE_IMPORTS:
        with suppress(ImportError):
            import_module(name)
    get_versions()  # which searches the environment
    sizeof(dask.config.merge(dask.config.config))  # both walk the trees of many classes


class QuietWorker(ListensTwice, Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        dask.config.paths[:] = CONFIG_PATHS
        setup.in_job()  # the stock fork server has not
        preloading.load_deferred()
        super().__init__(*args, **kwargs)
        self.introduce(NOTICES, preloading.notices)
        #: With less, it would pause for the memory that it needs to do nothing.
        self._least_memory = 2 * psutil.Process().memory_info().rss
        self._share_of_memory = self.memory_manager.memory_limit or 0
        self._memory_kills = RecentKills()
        self.periodic_callbacks["memory-kills"] = PeriodicCallback(self._memory_kills.look, 2000)
        self._last_tasks: set[Key] = set()
        self._budget: TimeBudget | None = None
        self._budget_ends = 0.0
        self._last_durations: dict[str, float] = {}
        self.answer_calls(
            {"mpicluster_drain": self._drain, "mpicluster_stop_after": self._stop_after}
        )
        self.answer_calls({MEMORY_LIMIT: self._set_memory_limit})
        self.hear_from_head({TIME_BUDGET: self._hear_budget})
        os.environ["MPICLUSTER_WORKER"] = f"{os.getpid()} {self.name}"

    # Speaking with the others

    def introduce(self, name: str, value: object) -> None:
        """Send a value on joining, which the head finds in the worker's `extra`."""
        self.startup_information = self.startup_information | {name: lambda _: value}

    def answer_calls(self, handlers: Handlers) -> None:
        self.handlers.update(handlers)

    def hear_from_head(self, handlers: Handlers) -> None:
        self.stream_handlers.update(handlers)

    def tell_head(self, operation: str, **fields: object) -> None:
        """Send the head a message, in order with what Dask says of the tasks."""
        self.batched_send({"op": operation, **fields})

    async def call_head(self, operation: str, **fields: object) -> Any:
        return await getattr(self.scheduler, operation)(**fields)

    async def call_nanny(self, operation: str, **fields: object) -> Any:
        return await getattr(self.rpc(str(self.nanny)), operation)(**fields)

    async def call_peer(self, worker: str, operation: str, request: object) -> Any:
        return await getattr(self.rpc(worker), operation)(request=ToPickle(request))

    pickled = ToPickle

    async def fetch(self, keys: set[Key]) -> tuple[dict[Key, Any], list[Key]]:
        """Return these results without keeping them, and the keys that could not be sent."""
        data = {key: self.data[key] for key in keys if key in self.data}
        while missing := list(keys - data.keys()):
            holders = await self.scheduler.who_has(keys=missing)
            fetched, _, failed, _ = await gather_from_workers(holders, self.rpc)
            if failed:
                return data, failed
            data |= fetched
            await asyncio.sleep(0 if fetched else 0.5)
        return data, []

    # What differs from Dask's

    def _set_memory_limit(self, limit: int) -> None:
        """Set the limit by which the worker spills and pauses."""
        manager = self.memory_manager
        manager.memory_limit = limit = max(limit, min(self._least_memory, self._share_of_memory))
        if isinstance(self.data, SpillBuffer) and manager.memory_target_fraction:
            self.data.n = int(limit * manager.memory_target_fraction)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Start no listener: even with no routes, it would be open to all on the machine."""
        self.http_application = RoutingApplication([])
        self.http_server = HTTPServer(self.http_application)
        self.http_server.address, self.http_server.port = "", 0  # type: ignore[attr-defined]

    def update_data(self, data: dict[Key, object], stimulus_id: str | None = None) -> Any:
        """A handover may bring a result that is already being fetched from the worker that leaves.
        When that fetch came back empty, Dask would drop the copy, which is now the only one."""
        reply, state = super().update_data(data, stimulus_id), self.state
        for task in [task for task in state.in_flight_tasks if task.state == "memory"]:
            assert task.coming_from
            source, task.coming_from = task.coming_from, None
            state.in_flight_workers[source] = state.in_flight_workers[source] - {task.key}
            state.in_flight_tasks.remove(task)
        return reply

    def _drain(self) -> list[Key]:
        """Start nothing more. Returns the tasks that have not started."""
        if self.status in (Status.running, Status.paused):
            self.status = Status.closing_gracefully
        unstarted = ("waiting", "ready", "constrained")
        return [task.key for task in self.state.tasks.values() if task.state in unstarted]

    def _stop_after(self, thread: int | None) -> list[Key]:
        """Start nothing after the task on this thread, or if it is unknown, those that run now."""
        idents = {item.ident for item in threading.enumerate() if item.native_id == thread}
        with self.active_threads_lock:
            running = dict(self.active_threads)
        own = [key for ident, key in running.items() if ident in idents]
        self._last_tasks.update(own or running.values())
        return list(self._last_tasks)

    def _hear_budget(self, budget: records.Fields) -> None:
        heard: TimeBudget = records.check(budget, TimeBudget, "The head's message")
        self._budget, self._budget_ends = heard, time.monotonic() + heard.left

    def _time_lacking_for(self, key: Key, kind: str) -> float | None:
        """The seconds that the task needs, if only a successor has so many."""
        budget = self._budget
        if budget is None or (budget.pinned and str(key) in budget.pinned):
            return None
        # The next task starts before the head has heard how long the last one took.
        seconds = budget.kinds.get(kind) or self._last_durations.get(kind, 0)
        left = max(0, self._budget_ends - time.monotonic())
        return seconds if left < seconds <= budget.longest else None

    def trigger_profile(self) -> None:
        """Stop the profiler while no task runs. It would wake us a hundred times a second."""
        if not self.state.executing and not self.state.long_running:
            self.periodic_callbacks["profile"].stop()
        super().trigger_profile()

    async def execute(self, key: Key, *, stimulus_id: str) -> Any:
        if (profiler := self.periodic_callbacks.get("profile")) and not profiler.is_running():
            profiler.start()
        kind, began = key_split(key), time.monotonic()
        if seconds := self._time_lacking_for(key, kind):
            self.tell_head(TOO_LONG, key=key, seconds=seconds)
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)
        outcome = await self._execute(key, stimulus_id)
        if isinstance(outcome, ExecuteSuccessEvent):
            seconds = outcome.stop - outcome.start
            if seconds > 1 or kind in self._last_durations:
                self._last_durations[kind] = seconds
        if key in self._last_tasks:
            self._drain()  # now, since the next task starts as soon as this returns
        if isinstance(outcome, ExecuteFailureEvent):
            error = self.error_of(outcome)
            outcome.exception_text = error_text.on_one_line(error)
            outcome.traceback_text = error_text.with_frames(error, outcome.traceback_text)
            return await self._unless_out_of_memory(outcome, error, began)
        return outcome

    async def _execute(self, key: Key, stimulus_id: str) -> Any:
        return await super().execute(key, stimulus_id=stimulus_id)

    @staticmethod
    def error_of(failure: ExecuteFailureEvent) -> BaseException | None:
        return clean_exception(failure.exception.data)[1]

    async def _unless_out_of_memory(
        self, failure: ExecuteFailureEvent, error: BaseException | None, began: float
    ) -> Any:
        """Return the task's outcome, allowing for a program that was killed for memory."""
        if not self._memory_kills.is_any_since(max(began, time.monotonic() - _KILL_SECONDS)):
            return failure
        if error is None or isinstance(error, ClusterError):
            return failure
        cause = await self.call_head(PROGRAM_KILLED, key=failure.key, worker=self.address)
        if cause is None:
            return RescheduleEvent(key=failure.key, stimulus_id=failure.stimulus_id)
        failure.exception = error_message(killed.with_cause(error, cause))["exception"]
        failure.exception_text = f"{cause} {failure.exception_text}"
        return failure


class ReportingNanny(ListensTwice, Nanny):
    """Says at once why its worker died, which the scheduler cannot tell. Memory is left to the
    node's watch."""

    report: Callable[[FromRank], None]
    on_holdings: Callable[[Holdings], None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The first three are of the rank, once for each of its Nannies.
        for name in ("monitor", "tick", "ticks", "memory_monitor"):
            self.periodic_callbacks.pop(name, None)
        self.handlers[HOLDINGS] = self._hear_holdings

    def _hear_holdings(self, holdings: records.Fields) -> None:
        self.on_holdings(records.check(holdings, Holdings, "A worker's message"))

    async def set_memory_limit(self, limit: int) -> None:
        with suppress(OSError):  # it has just ended
            await getattr(self.rpc(self.worker_address), MEMORY_LIMIT)(limit=limit)

    async def _on_worker_exit(self, exitcode: int) -> None:
        self.report(WorkerDied(self.worker_address, exitcode))
        await super()._on_worker_exit(exitcode)
