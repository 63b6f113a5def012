"""Starts workers as copies of a process that has already imported Dask."""

import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import shutil
import signal
import socket
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import distributed.utils

from ..base.notices import logger
from ..base.processes import adopt_orphans
from . import local_sockets

CONFIG_PATHS = tuple(dask.config.paths)
_FORK_SERVER_STATE = {"_forkserver_address", "_forkserver_alive_fd", "_forkserver_pid"}


def start(on_start: Callable[[], None], on_end: Callable[[], None]) -> None:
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
    local_sockets.folder = folder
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
                # It must outlast a signal to the whole job, as the programs below it may.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                os.register_at_fork(after_in_child=partial(_heed_sigterm, os.getpid()))
                adopt_orphans()  # programs that tasks have left, which the server then collects
                warnings.filterwarnings("ignore", "forkserver: waitpid returned unexpected pid")
                dask.config.paths.clear()  # each worker would read them, and then get its Nanny's
                keywords: dict[str, Any] = {"authkey_r": _pipe_holding(key)} if key else {}
                multiprocessing.forkserver.main(listener.detach(), alive_read, [], **keywords)
            except SystemExit:  # the rank and all workers are gone
                shutil.rmtree(folder, ignore_errors=True)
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


def _heed_sigterm(server: int) -> None:
    if os.getppid() == server:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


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
