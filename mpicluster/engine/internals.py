"""Every use, inside a job, of the private names of Dask and of multiprocessing."""

import gc
import logging
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import pickle
import socket
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dask
import distributed.utils
from dask.typing import Key
from distributed import Nanny, Scheduler
from distributed.scheduler import TaskState
from distributed.shuffle._core import id_from_key

logger = logging.getLogger("mpicluster")
CONFIG_PATHS = tuple(dask.config.paths)
_BEFORE_SHUFFLE = "shuffle_original_restrictions"
_FORK_SERVER_STATE = {"_forkserver_address", "_forkserver_alive_fd", "_forkserver_pid"}


def start_fork_server(on_start: Callable[[], None], on_end: Callable[[], None]) -> None:
    """Make a copy of this process the server from which the Nannies get their workers, restarted
    ones too. Call it after the imports, and before MPI or any thread has started.

    The stock server would import everything again. It is used if this cannot be done.
    """
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    server: Any = getattr(multiprocessing.forkserver, "_forkserver", None)
    state = {name for name in dir(server) if name.startswith("_forkserver_")}
    if state - {"_forkserver_authkey"} != _FORK_SERVER_STATE:
        logger.warning("This Python's forkserver is unknown to us, so workers start more slowly.")
        return
    distributed.utils._forkserver_preload_set = True  # or it imports pandas, for nothing
    _start_resource_tracker()

    folder = tempfile.mkdtemp(
        prefix="mpicluster-", dir="/tmp" if os.access("/tmp", os.W_OK) else None
    )
    address = os.path.join(folder, "fork")  # a socket's path must be short
    alive_read, alive_write = os.pipe()
    key = os.urandom(32) if "_forkserver_authkey" in state else None  # from Python 3.14
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        gc.freeze()  # or each worker's collector would touch, and so copy, the shared pages
        if (pid := os.fork()) == 0:
            try:
                os.close(alive_write)
                on_start()
                dask.config.paths.clear()  # each worker would read them, and then get its Nanny's
                keywords: dict[str, Any] = {"authkey_r": _pipe_holding(key)} if key else {}
                multiprocessing.forkserver.main(listener.detach(), alive_read, [], **keywords)
            except SystemExit:  # the rank and all workers are gone
                with suppress(OSError):
                    os.unlink(address)
                    os.rmdir(folder)
                on_end()
            except BaseException:
                logger.exception("The fork server failed")
            finally:
                os._exit(0)
    os.close(alive_read)
    server._forkserver_address, server._forkserver_alive_fd = address, alive_write
    server._forkserver_pid = pid
    if key:
        server._forkserver_authkey = key


def _pipe_holding(data: bytes) -> int:
    read, write = os.pipe()
    os.write(write, data)
    os.close(write)
    return read


def _start_resource_tracker() -> None:
    """It removes the Nannies' semaphores. The stock one is a new interpreter, and complains
    whenever a job is cancelled."""
    tracker: Any = getattr(multiprocessing.resource_tracker, "_resource_tracker", None)
    if getattr(tracker, "_fd", "unknown") is not None:
        return
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(write)
            warnings.simplefilter("ignore")
            multiprocessing.resource_tracker.main(read)
        finally:
            os._exit(0)
    os.close(read)
    tracker._fd, tracker._pid = write, pid


class ReportingNanny(Nanny):
    """Says at once why its worker died, which the scheduler cannot tell."""

    report: Callable[..., None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("monitor", "tick", "ticks"):  # of the rank, once for each of its Nannies
            self.periodic_callbacks.pop(name, None)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == "worker-restart-memory":
            self.report(op="memory", worker=msg["worker"], used=msg["rss"])
        super().log_event(topic, msg)

    async def _on_worker_exit(self, exitcode: int) -> None:
        self.report(op="died", worker=self.worker_address, status=exitcode)
        await super()._on_worker_exit(exitcode)


def is_receiving_graph(scheduler: Scheduler) -> bool:
    return bool(getattr(scheduler, "_active_graph_updates", 0))


def users_restriction(task: TaskState) -> set[str] | None:
    """A shuffle puts its own in that place, and names a worker that may be gone by the retry."""
    noted: dict[str, set[str] | None] = task.annotations or {}
    return noted.get(_BEFORE_SHUFFLE, task.worker_restrictions)


def restrict(task: TaskState, workers: set[str] | None) -> None:
    """A shuffle pins its output task only once. Moved off that worker, the task would reschedule
    itself for ever; so ours takes effect when the shuffle lets go."""
    if task.annotations and _BEFORE_SHUFFLE in task.annotations:
        task.annotations[_BEFORE_SHUFFLE] = workers
    else:
        task.worker_restrictions = workers


def restart_shuffle(scheduler: Scheduler, barrier: Key, stimulus_id: str) -> None:
    plugin: Any = scheduler.plugins["shuffle"]
    plugin._restart_shuffle(id_from_key(barrier), scheduler, stimulus_id=stimulus_id)


def is_shuffle_barrier(key: Key) -> bool:
    return id_from_key(key) is not None


def reschedule(scheduler: Scheduler, key: Key, worker: str | None = None) -> None:
    if key in scheduler.tasks:
        scheduler._reschedule(key, worker, stimulus_id="mpicluster-reschedule")


def fail_task(scheduler: Scheduler, key: Key, error: Exception) -> None:
    """For a task that is queued, has no worker, or is on a worker that has just died."""
    stimulus = "mpicluster-fail"
    follow_ups = scheduler.transition(
        key,
        "erred",
        stimulus,
        cause=key,
        exception=pickle.dumps(error),
        exception_text=repr(error),
    )
    scheduler.transitions(follow_ups, stimulus)
