"""Imports the user's libraries before the workers are forked."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module

import psutil

from ..base import preloads
from .imports import fast_imports

#: Pandas imports Arrow, whose allocator would start a thread.
_NO_THREAD = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
TRIAL_SECONDS = 300
#: Each worker tells the head, which announces them.
notices: list[str] = []
#: The modules that each worker has to import for itself.
_deferred: list[str] = []
_HOLDS_SOMETHING = 113


def _files_and_threads() -> tuple[int, int]:
    process = psutil.Process()
    return process.num_fds(), process.num_threads()


def _try_in_fork(name: str) -> int:
    """A library that was built for other CPUs, say, must not take the fork server with it."""
    if (pid := os.fork()) == 0:
        status = 0
        try:
            signal.alarm(TRIAL_SECONDS)
            before = _files_and_threads()
            import_module(name)
            status = 0 if _files_and_threads() == before else _HOLDS_SOMETHING
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@contextmanager
def _noting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        notices.append(f"preload: {name} cannot be imported on the nodes: {error!r}")


def load(names: Iterable[str]) -> None:
    os.environ.update(_NO_THREAD | dict(os.environ))
    for name in names:
        with _noting_failure(name):
            status = 0 if name in preloads.SAFE else _try_in_fork(name)
            if status == _HOLDS_SOMETHING:  # copies would share a file's offset, and lack a thread
                _deferred.append(name)
                notices.append(
                    f"preload: {name} keeps a file or a thread open, which workers cannot share, "
                    "so each of them imports it"
                )
            elif status:
                raise ImportError(f"it ended its process, with status {status}")
            else:
                with fast_imports():
                    import_module(name)


def load_deferred() -> None:
    for name in _deferred:
        with _noting_failure(name):
            import_module(name)
