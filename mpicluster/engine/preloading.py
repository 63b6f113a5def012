"""Imports the user's libraries before the workers are forked."""

import os
import signal
from collections.abc import Iterable
from importlib import import_module

from ..base import preloads
from .imports import fast_imports

#: Pandas imports Arrow, whose allocator would start a thread.
_NO_THREAD = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
TRIAL_SECONDS = 300
#: Each worker tells the head, which announces them.
failures: list[str] = []


def _kills_a_process(name: str) -> int:
    """A library that was built for other CPUs, say, must not take the fork server with it."""
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(TRIAL_SECONDS)
            import_module(name)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def load(names: Iterable[str]) -> None:
    os.environ.update(_NO_THREAD | dict(os.environ))
    for name in names:
        try:
            if name not in preloads.SAFE and (status := _kills_a_process(name)):
                raise ImportError(f"it ended its process, with status {status}")
            with fast_imports():
                import_module(name)
        except (Exception, SystemExit) as error:
            failures.append(f"preload: {name} cannot be imported on the nodes: {error!r}")
