"""Every override of Dask's scheduler. Each only hands a question or an event to the head."""

import asyncio
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

import dask
from dask._task_spec import DataNode
from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import TaskState, WorkerState

from ..net.reservation_messages import ADMITTED
from . import scheduling, shuffles
from .mpi_tasks import BlockKey, Collective


class Placer(Protocol):
    def takes_queued_tasks(self, worker: WorkerState) -> bool:
        """Return whether Dask may give it queued tasks: not if its cores are all reserved."""

    def has_needs(self, task: TaskState) -> bool:
        """Whether some workers will not do for it."""

    def narrow(self, task: TaskState, valid: set[WorkerState] | None) -> set[WorkerState] | None:
        """Of the workers that Dask allows, those where it may run now. None is all."""

    def in_pool_of(self, task: TaskState) -> set[WorkerState] | None:
        """The workers of its pool, if it has one."""

    def admission(self, task: TaskState) -> object:
        """Return what lets it start on a worker with no free thread, or None if it must wait."""


class HookedScheduler(Scheduler):
    placer: Placer

    def __init__(self, **keywords: Any) -> None:
        self._shuffle_restarts = shuffles.Restarts(self)
        # Dask imports uploaded files from a folder that it makes there, whatever the umask.
        self._scratch = tempfile.mkdtemp(prefix="mpicluster-head-")
        with dask.config.set({"temporary-directory": self._scratch}):
            super().__init__(**keywords)
        self.stream_handlers["close-client"] = super().remove_client

    def remove_scratch(self) -> None:
        if self._workdir:
            self._workdir.release()
        shutil.rmtree(self._scratch, ignore_errors=True)

    # For the head to fill in

    def own_identity(self) -> dict[str, Any]:
        """What clients are told beside Dask's own account."""
        return {}

    def serve_http(self) -> None:
        """Start an HTTP server in place of Dask's own, which is open to everyone."""

    async def on_start(self) -> None:
        """The scheduler has begun to listen."""

    async def on_close(self) -> None:
        """The scheduler still runs, but is about to close."""

    def on_worker_leaving(self, worker: WorkerState, is_expected: bool) -> bool:
        """Return True if Dask is not to count the loss against the worker's tasks."""
        return is_expected

    def on_task_raised(self, task: TaskState, report: Mapping[str, Any]) -> None:
        """The task has raised an error, and Dask is about to retry or fail it."""

    def on_graph(self, client: str, graph: Mapping[Key, Any]) -> None:
        """A client's tasks are about to be added, where those of the same keys would stay."""

    def on_client_lost(self, client: str) -> None:
        """It has not closed, and its futures are about to be released."""

    def on_fire_and_forget(self, keys: Collection[Key]) -> None:
        """They are to run though nobody holds their futures."""

    def scattering(self) -> AbstractAsyncContextManager[None]:
        """Return the context in which a client's `scatter` is served."""
        return nullcontext()

    def before_gather(self) -> None:
        """A client has asked for results."""

    def on_gathered(self, keys: Collection[Key]) -> None:
        """Their results are about to be sent to the client."""

    def before_restart(self) -> Callable[[], bool]:
        """Return a test of whether all workers are back that are still wanted."""
        return lambda: True

    def before_checking_workers(self) -> None:
        """Dask is about to drop those that have been silent."""

    def most_memory_of(self, worker: WorkerState) -> int:
        """Return the most bytes that the worker could hold."""
        return int(worker.memory_limit)

    def is_fenced(self, worker: WorkerState) -> bool:
        """Whether it must take no tasks, whatever it says of itself."""
        return False

    # Starting and ending

    def identity(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return super().identity(*args, **kwargs) | self.own_identity()

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        self.serve_http()

    async def start_unsafe(self) -> Any:
        await super().start_unsafe()
        shuffles.keep_in_their_pool(self, self.placer.in_pool_of)
        await self.on_start()
        return self

    async def close(self, timeout: float | None = None, reason: str = "unknown") -> None:
        if self.status is Status.running:
            await self.on_close()
            self.remove_scratch()
        await super().close(timeout, reason)

    # Clients

    async def add_client(self, comm: Any, client: str, versions: dict[str, Any]) -> None:
        """Serve a client, after closing an earlier connection of its own that seems alive."""
        while earlier := self.client_comms.get(client):
            earlier.abort()
            await asyncio.sleep(0.02)
        await super().add_client(comm, client, versions)

    def remove_client(self, client: str, stimulus_id: str | None = None) -> None:
        if self.status is Status.running and not scheduling.is_in_task(client):
            broken = self.client_comms.pop(client, None)  # Dask would log each write to it
            self.on_client_lost(client)
            if broken:
                self.client_comms[client] = broken
        super().remove_client(client, stimulus_id)

    def _create_taskstate_from_graph(self, **arguments: Any) -> Any:
        self.on_graph(arguments["client"], arguments["dsk"])
        return super()._create_taskstate_from_graph(**arguments)

    def client_desires_keys(self, keys: Collection[Key], client: str) -> None:
        if client == scheduling.FIRE_AND_FORGET:
            self.on_fire_and_forget(keys)
        super().client_desires_keys(keys, client)

    async def scatter(self, *args: Any, **kwargs: Any) -> Any:
        async with self.scattering():
            return await super().scatter(*args, **kwargs)

    async def gather(self, keys: Collection[Key], serializers: Any = None) -> Any:
        self.before_gather()
        reply = await super().gather(keys, serializers)
        self.on_gathered(keys)
        return reply

    # Workers

    async def restart_workers(
        self, workers: Any = None, *, wait_for_workers: bool = True, **kwargs: Any
    ) -> Any:
        """Dask would wait for as many workers as there were, though `adapt` may let some go."""
        old = set(self.workers if workers is None else workers)
        timeout = kwargs.get("timeout", 30)
        deadline = time.monotonic() + timeout
        are_all_back = self.before_restart()
        outcome = await super().restart_workers(workers, wait_for_workers=False, **kwargs)
        if not wait_for_workers:
            return outcome
        while old & self.workers.keys() or not are_all_back():
            if time.monotonic() > deadline:
                if kwargs.get("on_error") == "return":
                    return dict.fromkeys(outcome, "timed out")
                raise TimeoutError(f"Not all workers were back after {timeout} s.")
            await asyncio.sleep(0.05)
        return outcome

    async def remove_worker(
        self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True
    ) -> Any:
        if worker := self.workers.get(address):
            expected = self.on_worker_leaving(worker, expected)
        return await super().remove_worker(
            address, stimulus_id=stimulus_id, expected=expected, close=close
        )

    async def check_worker_ttl(self) -> None:
        self.before_checking_workers()
        await super().check_worker_ttl()

    def handle_worker_status_change(self, status: Any, worker: Any, stimulus_id: str) -> None:
        state = self.workers.get(worker) if isinstance(worker, str) else worker
        if state and status in (Status.running, "running") and self.is_fenced(state):
            status = Status.closing_gracefully  # the one status in which Dask assigns nothing
        super().handle_worker_status_change(status, worker, stimulus_id)

    def check_idle_saturated(self, ws: WorkerState, occ: float = -1.0) -> None:
        super().check_idle_saturated(ws, occ)
        if not self.placer.takes_queued_tasks(ws):
            self.idle.pop(ws.address, None)
            self.idle_task_count.discard(ws)

    # Tasks

    def is_rootish(self, ts: TaskState) -> bool:
        """Return whether Dask may queue the task, and give it to any worker that is idle."""
        return super().is_rootish(ts) and not self.placer.has_needs(ts)

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        valid = super().valid_workers(ts)
        if shuffles.has_pinned(ts):  # anywhere else it would reschedule itself for ever
            return valid
        narrowed = self.placer.narrow(ts, valid)
        if not narrowed and ts.loose_restrictions and self.placer.has_needs(ts):
            return self.placer.narrow(ts, None)
        return narrowed

    def decide_worker_non_rootish(self, ts: TaskState) -> WorkerState | None:
        """Choose a worker. Where Dask would loosen the user's restrictions, ours still hold."""
        if ts.loose_restrictions and self.placer.has_needs(ts) and not self.valid_workers(ts):
            return None
        return super().decide_worker_non_rootish(ts)

    def _add_to_processing(self, ts: TaskState, ws: WorkerState, stimulus_id: str) -> Any:
        admission = self.placer.admission(ts)
        # Dask would refuse a task whose inputs are more than its worker's share.
        share = ws.memory_limit
        if ts.dependencies:
            ws.memory_limit = 0 if isinstance(ts.run_spec, Collective) else self.most_memory_of(ws)
        recommendations, to_clients, to_workers = super()._add_to_processing(ts, ws, stimulus_id)
        ws.memory_limit = share
        for order in to_workers.get(ws.address, ()):
            if admission is not None and order["op"] == "compute-task":
                _admit(order, ts, admission)
        return recommendations, to_clients, to_workers

    def handle_task_erred(self, key: Key, stimulus_id: str, **msg: Any) -> None:
        if self._shuffle_restarts.takes_over_error(key, stimulus_id, msg):
            return
        task = self.tasks.get(key)
        if task and task.state == "processing" and task.run_id == msg["run_id"]:
            self.on_task_raised(task, msg)
        super().handle_task_erred(key, stimulus_id, **msg)


def _admit(order: dict[str, Any], task: TaskState, admission: object) -> None:
    order["annotations"] = order["annotations"] | {ADMITTED: admission}
    order["priority"] = (-math.inf, *order["priority"])
    if isinstance(task.run_spec, Collective):  # each rank's worker fetches its own block
        keys: Any = {key: DataNode(key, BlockKey(key)) for key in order["who_has"]}
        order.update(who_has={}, nbytes={}, run_spec=ToPickle(task.run_spec.substitute(keys)))


def allowed_by_user(scheduler: Scheduler, task: TaskState) -> set[WorkerState] | None:
    """Return the workers that its `workers=` and `resources=` allow. None is all."""
    valid = Scheduler.valid_workers(scheduler, task)
    return None if task.loose_restrictions and not valid else valid


def with_resources(scheduler: Scheduler, task: TaskState) -> set[WorkerState]:
    """Return the running workers that have its `resources=`, whatever its `workers=`."""
    needed = (task.resource_restrictions or {}).items()
    return {
        worker
        for worker in scheduler.running
        if all(worker.resources.get(name, 0) >= amount for name, amount in needed)
    }
