"""Learns the timeout of a `Client(cluster, timeout=...)`, which Dask does not pass to the cluster.

Dask's default is meant for a connection, and must not bound a wait in the queue. Its constructor
forgets at once whether the timeout was given, so the constructor is wrapped.
"""

import inspect
import sys
import threading
from collections.abc import Sequence
from functools import cache, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE = "distributed.client"
_constructing = threading.local()


def given() -> float | None:
    """Return the seconds given to the `Client(...)` that this thread is in, if any were."""
    seconds: float | None = getattr(_constructing, "timeout", None)
    return seconds


@cache
def install() -> None:
    """Wrap the constructor now, or once `distributed` is imported, which takes a second."""
    if _MODULE in sys.modules:
        from distributed import Client

        _wrap_constructor(Client)
    else:
        sys.meta_path.insert(0, _WrapOnImport())


def _wrap_constructor(client_class: Any) -> None:
    from dask.utils import parse_timedelta

    from . import compatibility, needed_names

    compatibility.require(needed_names.FOR_HANDLES)
    construct = client_class.__init__
    signature = inspect.signature(construct)
    default = signature.parameters["timeout"].default

    @wraps(construct)
    def construct_and_note(*args: Any, **kwargs: Any) -> None:
        timeout = signature.bind(*args, **kwargs).arguments.get("timeout", default)
        _constructing.timeout = None if timeout is default else parse_timedelta(timeout)
        try:
            construct(*args, **kwargs)
        finally:
            _constructing.timeout = None

    client_class.__init__ = construct_and_note


class _WrapOnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap_constructor(module.Client)

        loader.exec_module = execute_and_wrap
        return spec
