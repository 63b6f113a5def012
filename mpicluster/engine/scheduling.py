"""What the head does to Dask's scheduler and its tasks, for which Dask has no public call."""

import asyncio
import math
import pickle
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from itertools import cycle, islice
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.collections import HeapSet
from distributed.scheduler import TaskState, WorkerState, heartbeat_interval

__all__ = ["HeapSet"]

_STIMULUS = "mpicluster"
#: Dask's own client for tasks that nobody waits for.
FIRE_AND_FORGET = "fire-and-forget"
#: So many tasks are moved off a full worker at a time.
_MOVES = 100


def listen(
    scheduler: Scheduler,
    *,
    calls: Mapping[str, Callable[..., Any]] = {},
    streams: Mapping[str, Callable[..., Any]] = {},
) -> None:
    """`calls` are answered; `streams` come in order with a worker's or client's other messages."""
    scheduler.handlers.update(calls)
    scheduler.stream_handlers.update(streams)


def send_to_worker(scheduler: Scheduler, worker: str, operation: str, **fields: object) -> None:
    if worker in scheduler.workers:
        scheduler.worker_send(worker, {"op": operation, **fields})


# Clients


def is_receiving_graph(scheduler: Scheduler) -> bool:
    return bool(scheduler._active_graph_updates)


async def graphs_received(scheduler: Scheduler) -> None:
    """Wait until the scheduler knows all that clients have sent so far."""
    while is_receiving_graph(scheduler):
        await asyncio.sleep(0.02)


def is_in_task(client: str) -> bool:
    return client.startswith("Client-worker")


def clients_in_tasks(scheduler: Scheduler) -> list[str]:
    return list(filter(is_in_task, scheduler.clients))


def wanted_by(scheduler: Scheduler, client: str) -> Collection[TaskState]:
    state = scheduler.clients.get(client)
    return state.wants_what if state else ()


def clients_of(task: TaskState) -> list[str]:
    return [client.client_key for client in task.who_wants or ()]


def unfinished_for(scheduler: Scheduler, clients: Iterable[str]) -> set[TaskState]:
    """Return all tasks that have yet to run for these clients' futures."""
    unvisited = [task for client in clients for task in wanted_by(scheduler, client)]
    found: set[TaskState] = set()
    while unvisited:
        task = unvisited.pop()
        if task.state not in ("memory", "erred") and task not in found:
            found.add(task)
            unvisited += task.waiting_on or ()
    return found


def want(scheduler: Scheduler, keys: Collection[Key], client: str) -> None:
    scheduler.client_desires_keys(keys, client)


def stop_wanting(scheduler: Scheduler, keys: Collection[Key], client: str) -> None:
    scheduler.client_releases_keys(keys, client, _STIMULUS)


def forget_client(scheduler: Scheduler, client: str) -> None:
    Scheduler.remove_client(scheduler, client, _STIMULUS)


def tell_cancelled(
    scheduler: Scheduler, client: str, keys: Collection[Key], reason: str, why: str
) -> None:
    if keys:
        message = {"op": "cancelled-keys", "keys": list(keys), "reason": reason, "msg": why}
        scheduler.client_send(client, message)


def has_live_client(scheduler: Scheduler) -> bool:
    """Return whether any client's heartbeats still come. Dask never drops a frozen one."""
    clients = scheduler.clients
    heard_since = time.time() - 2.5 * 10 * heartbeat_interval(len(clients))
    own = [name for name in scheduler.client_comms if not is_in_task(name)]
    return any(name in clients and clients[name].last_seen > heard_since for name in own)


def connected_clients_of(scheduler: Scheduler, task: TaskState) -> list[str]:
    """Return the connected clients that hold its future."""
    names = (client.client_key for client in task.who_wants or ())
    return [name for name in names if name in scheduler.client_comms]


def keep_until_done(scheduler: Scheduler, keys: Collection[Key]) -> None:
    scheduler.client_desires_keys(keys, FIRE_AND_FORGET)


def cancel_futures(scheduler: Scheduler, tasks: Iterable[TaskState], reason: str, why: str) -> None:
    """Cancel the futures of these tasks, and of all tasks that wait for them."""
    doomed = set(tasks)
    unvisited = list(doomed)
    while unvisited:
        waiters = (unvisited.pop().waiters or set()) - doomed
        doomed |= waiters
        unvisited += waiters
    wanted: dict[str, list[Key]] = {}
    for task in doomed:
        for client in task.who_wants or ():
            wanted.setdefault(client.client_key, []).append(task.key)
    for client_key, keys in wanted.items():
        tell_cancelled(scheduler, client_key, keys, reason=reason, why=why)
        stop_wanting(scheduler, keys, client_key)


# Tasks


def go_first(task: TaskState) -> None:
    if task.priority and task.state != "queued":  # the queue is a heap, ordered by priority
        task.priority = (-math.inf, *task.priority[1:])


def count_deaths(task: TaskState, change: int = 0) -> int:
    """Change and return how many workers died with it. Past `allowed-failures`, it fails."""
    task.suspicious = max(0, task.suspicious + change)
    return task.suspicious


def is_pinned(task: TaskState) -> bool:
    """Return whether its user or Dask has bound it to particular workers."""
    return bool(task.worker_restrictions or task.host_restrictions or task.actor)


def restrictions_of(task: TaskState) -> Hashable:
    places = frozenset(task.worker_restrictions or ()), frozenset(task.host_restrictions or ())
    return frozenset((task.resource_restrictions or {}).items()), places, task.loose_restrictions


def is_pinned_to_nobody(scheduler: Scheduler, task: TaskState) -> bool:
    if not (task.worker_restrictions or task.host_restrictions):
        return False
    hosts = map(scheduler.coerce_hostname, task.host_restrictions or ())
    is_there = any(address in scheduler.workers for address in task.worker_restrictions or ())
    return not (is_there or any(host in scheduler.host_info for host in hosts))


def start(scheduler: Scheduler, tasks: Iterable[TaskState]) -> None:
    """Give a worker to each of these tasks that has none, if it can have one now."""
    waiting = [task for task in tasks if task.state == "no-worker"]
    waiting.sort(key=lambda task: task.priority or (), reverse=True)  # Dask takes the last first
    scheduler.transitions({task.key: "processing" for task in waiting}, _STIMULUS)


def start_queued(scheduler: Scheduler) -> None:
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=_STIMULUS)


def offer_waiting_tasks(scheduler: Scheduler, workers: Iterable[WorkerState]) -> None:
    """Have Dask look at all waiting tasks again, if any of these workers takes tasks."""
    if worker := next((each for each in workers if each in scheduler.running), None):
        runnable = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
        scheduler.transitions(runnable, _STIMULUS)


def reschedule(scheduler: Scheduler, key: Key, worker: str | None = None) -> None:
    if key in scheduler.tasks:
        scheduler._reschedule(key, worker, stimulus_id=_STIMULUS)


def compute_again(scheduler: Scheduler, keys: Iterable[Key]) -> None:
    finished = [key for key in keys if scheduler.tasks[key].state == "memory"]
    scheduler.transitions(dict.fromkeys(finished, "released"), _STIMULUS)


def fail_task(scheduler: Scheduler, key: Key, error: Exception) -> None:
    """Fail a task that is queued, has no worker, or is on a worker that is leaving."""
    follow_ups = scheduler.transition(
        key,
        "erred",
        _STIMULUS,
        cause=key,
        exception=pickle.dumps(error),
        exception_text=repr(error),
    )
    scheduler.transitions(follow_ups, _STIMULUS)


# Workers


async def remove_lost_worker(scheduler: Scheduler, address: str) -> None:
    await scheduler.remove_worker(address, stimulus_id=f"lost-{address}")


async def remove_retired_worker(scheduler: Scheduler, address: str) -> None:
    """Remove it without counting that against its tasks. Its own node closes it."""
    # With an id that it has seen before, Dask would restart those shuffles again.
    stimulus = f"retire-{address}"
    await scheduler.remove_worker(address, stimulus_id=stimulus, expected=True, close=False)


def mark_all_heard(scheduler: Scheduler) -> None:
    for worker in scheduler.workers.values():
        worker.last_seen = time.time()


def note_capacity(scheduler: Scheduler, worker: WorkerState) -> None:
    """Tell Dask that the worker has become full, or has room again."""
    scheduler.check_idle_saturated(worker)


def move_unstarted(scheduler: Scheduler, full: Iterable[WorkerState]) -> None:
    """Move unstarted tasks to idle workers. Dask does not know that the threads are taken."""
    stealing: Any = scheduler.extensions.get("stealing")
    idle = {each for each in scheduler.idle.values() if len(each.processing) < each.nthreads}
    if not (stealing and idle):
        return
    turns = cycle(idle)
    for victim in full:
        for task in list(islice(victim.processing, _MOVES)):
            if task in victim.executing or task in victim.long_running:
                continue
            if able := idle & (scheduler.valid_workers(task) or set()):
                stealing.move_task_request(task, victim, next(w for w in turns if w in able))
