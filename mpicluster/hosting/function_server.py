"""A process that runs the calls of `task`, or one rank of those of `mpi.function`. It does not
import Dask, so as to start fast."""

import ctypes
import faulthandler
import io
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
from tblib import pickling_support

from ..base import frozen_modules
from ..base.timeouts import FINALIZE_SECONDS
from ..checkpoints.installation import ImportedModules
from ..errors import ClusterError, InvalidRequest
from . import channel, wrapper
from .function_messages import Reply, Setting

#: `checkpoint` looks for this in the main module.
SERVES_MPI_FUNCTIONS = False


class _ErrorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        """To load an error of mpi4py's would start MPI in the worker, and in the driver."""
        if isinstance(value, Exception) and type(value).__module__.startswith("mpi4py"):
            error = ClusterError(f"MPI.Exception: {value}").with_traceback(value.__traceback__)
            return pickling_support.pickle_exception(error)
        return super().reducer_override(value)


def _pickled(error: BaseException) -> bytes:
    """With its traceback. One that would end a worker, or not survive the journey, becomes text."""
    with suppress(Exception):
        pickling_support.install(error)
        file = io.BytesIO()
        _ErrorPickler(file).dump(error)
        if isinstance(pickle.loads(file.getvalue()), Exception):
            return file.getvalue()
    text = RuntimeError(f"{type(error).__name__}: {error}")
    return _pickled(text.with_traceback(error.__traceback__))


def _by_value_if_of_script(_: object, value: object) -> Any:
    """For `multiprocessing`, which would look for the script's functions in this module."""
    if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


def _refuse_to_spawn(*_: object) -> None:
    raise InvalidRequest(
        "MPIPoolExecutor would start more ranks than this task has asked for. Use "
        "MPICommExecutor, which shares out the ranks that it has."
    )


def _cpu_seconds() -> float:
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return sum(sum(resource.getrusage(who)[:2]) for who in whose)


def _forget_peak() -> None:
    with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")


class Server:
    def __init__(self, worker: socket.socket, ranks: int) -> None:
        """With no ranks, it does not use MPI."""
        self._worker, self._ranks, self._pid = worker, ranks, os.getpid()
        self._imported, self._libc = ImportedModules(), ctypes.CDLL(None)
        self._cpus: list[int] = []
        self._has_served = False
        self._mpi: Any = None
        if ranks:
            from mpi4py import MPI, futures

            self._mpi = MPI
            futures.MPIPoolExecutor._make_pool = _refuse_to_spawn  # type: ignore[attr-defined]

    def _is_in_mpi(self) -> bool:
        return self._mpi is not None and not self._mpi.Is_finalized()

    def _await_call(self) -> None:
        """Another rank may wait for our last message, which moves only while MPI is called."""
        began = time.monotonic()
        while self._ranks > 1 and self._is_in_mpi():
            pause = min(1.0, 0.001 + (time.monotonic() - began) / 5)
            if select.select([self._worker], [], [], pause)[0]:
                return
            self._mpi.COMM_WORLD.Iprobe()

    def _has_unreceived_message(self) -> bool:
        """Collective. Every rank has finished the last call, and none has begun this one."""
        if not (self._has_served and self._is_in_mpi()):
            return False
        world = self._mpi.COMM_WORLD
        world.Barrier()
        found = bytearray([world.Iprobe() or world.Iprobe()])  # the first may only fetch it
        world.Allreduce(self._mpi.IN_PLACE, [found, self._mpi.BYTE], self._mpi.BOR)
        return bool(found[0])

    def _apply(self, setting: Setting) -> None:
        if self._mpi and (size := self._mpi.COMM_WORLD.Get_size()) != self._ranks:
            raise RuntimeError(
                f"wrong MPI: the world has size {size}, not {self._ranks}. mpi4py loads "
                f"{self._mpi.get_vendor()[0]}, which does not match the launcher"
            )
        sys.path[:] = setting.path
        frozen_modules.use(setting.modules)
        os.chdir(setting.cwd)
        if self._has_served and setting.cpus != self._cpus:
            for thread in wrapper.threads(self._pid):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, setting.cpus)
        self._cpus = list(setting.cpus)

    def _call(self, setting: Setting, arguments: channel.Frames, block: channel.Frames) -> Any:
        self._apply(setting)
        args, kwargs = channel.load(arguments)
        function = pickle.loads(setting.function)
        self._imported.note_new()
        try:
            return function(*channel.load(block), *args, **kwargs)
        finally:
            if os.getpid() != self._pid:  # the function has forked, and its child has returned
                os._exit(1)
            self._imported.note_new()

    def _reply(self, cpu_before: float, **outcome: Any) -> channel.Frames:
        peak, memory = wrapper.peak_and_present(self._pid)
        reply = Reply(
            is_spoiled=bool(self._mpi and not self._is_in_mpi()),
            module_stamps=self._imported.stamps,
            cpu_seconds=_cpu_seconds() - cpu_before,
            peak_memory=peak,
            memory=memory,
            **outcome,
        )
        return channel.dump(reply)

    def _answer(self) -> channel.Frames:
        _forget_peak()
        setting, arguments, block = [channel.receive(self._worker) for _ in range(3)]
        if self._has_unreceived_message():
            return channel.dump(Reply(is_stale=True, is_spoiled=True))
        before = _cpu_seconds()
        try:
            return self._reply(before, value=self._call(channel.load(setting), arguments, block))
        except BaseException as error:
            return self._reply(before, error=_pickled(error))
        finally:
            self._has_served = True
            self._libc.fflush(None)

    def serve(self) -> None:
        channel.send(self._worker, channel.dump(None))
        while True:
            self._await_call()
            channel.send(self._worker, self._answer())


def main(ranks: int, connection: int) -> None:
    global SERVES_MPI_FUNCTIONS
    SERVES_MPI_FUNCTIONS = ranks > 0
    faulthandler.enable()
    ForkingPickler.reducer_override = _by_value_if_of_script  # type: ignore[method-assign]
    with socket.socket(fileno=connection) as worker, suppress(EOFError, ConnectionError):
        worker.set_inheritable(False)
        Server(worker, ranks).serve()
    signal.alarm(FINALIZE_SECONDS)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
