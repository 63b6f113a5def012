"""One rank of a world that runs Python functions. It does not import Dask, so as to start fast."""

import faulthandler
import os
import pickle
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import cloudpickle
from tblib import pickling_support

from ..checkpoints.installation import ImportedModules
from . import channel

#: For MPI_Finalize, which waits for ranks that may have been killed.
EXIT_SECONDS = 3
#: `checkpoint` looks for this in the main module.
SERVES_MPI_FUNCTIONS = True
_imported = ImportedModules()


def _pickled(error: BaseException) -> bytes:
    """With its traceback. One that would end a worker, or not survive the journey, becomes text."""
    with suppress(Exception):
        pickling_support.install(error)
        if isinstance(pickle.loads(pickled := cloudpickle.dumps(error)), Exception):
            return bytes(pickled)
    text = RuntimeError(f"{type(error).__name__}: {error}")
    return _pickled(text.with_traceback(error.__traceback__))


def _answer(worker: socket.socket, library: Any, ranks: int) -> channel.Frames:
    setting, arguments, block = [channel.receive(worker) for _ in range(3)]
    try:
        if (size := library.COMM_WORLD.Get_size()) != ranks:
            raise RuntimeError(
                f"wrong MPI: the world has size {size}, not {ranks}. mpi4py loads "
                f"{library.get_vendor()[0]}, which does not match the launcher"
            )
        sys.path[:], folder, function = channel.load(setting)
        os.chdir(folder)
        args, kwargs = channel.load(arguments)
        loaded = pickle.loads(function)
        _imported.note_new()
        value = loaded(*channel.load(block), *args, **kwargs)
        _imported.note_new()
        return channel.dump((None, value, library.Is_finalized(), _imported.stamps))
    except BaseException as error:
        return channel.dump((_pickled(error), None, False, {}))
    finally:
        sys.stdout.flush()


def _await_call(worker: socket.socket, library: Any) -> None:
    """Another rank may still wait for our last message, which moves only while MPI is called."""
    began = time.monotonic()
    with selectors.DefaultSelector() as selector:
        selector.register(worker, selectors.EVENT_READ)
        while not selector.select(min(1.0, 0.001 + (time.monotonic() - began) / 5)):
            if not library.Is_finalized():
                library.COMM_WORLD.Iprobe()


def main(ranks: int) -> None:
    os.dup2(1, 2)  # the launcher's stderr is not for the job's log, where it would mislead
    faulthandler.enable()
    from mpi4py import MPI

    with socket.socket(socket.AF_UNIX) as worker, suppress(EOFError, ConnectionError):
        worker.connect(os.environ.pop("MPICLUSTER_RANK_SOCKET"))
        worker.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, channel.BUFFER)
        while True:
            _await_call(worker, MPI)
            channel.send(worker, _answer(worker, MPI, ranks))
    signal.alarm(EXIT_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]))
