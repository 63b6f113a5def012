"""Gives the head and the ranks their driver's Dask configuration and module path."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, FrameType

from ..base import frozen_modules
from ..store.formats import Context
from ..store.record import MODULE_COPIES, Launch

#: Those that we import only once the user's folders are on the path.
_LATE = sys.stdlib_module_names | {"mpi4py", "bokeh"}


class _InstalledFirst:
    """Where installed code says `import select`, it never means the user's select.py. The user's
    own code, and a pickle, get that file as they do in the driver."""

    def __init__(self, installed: Sequence[str]) -> None:
        self._path = list(installed)
        ours = os.path.dirname(os.path.dirname(__file__))
        self._sources = ("<frozen ", *(os.path.join(folder, "") for folder in (*installed, ours)))

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _LATE:
            return None
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame is None or not frame.f_code.co_filename.startswith(self._sources):
            return None
        if not _asks_for(frame.f_code, name):
            return None
        return PathFinder.find_spec(name, self._path)


def _asks_for(code: CodeType, name: str) -> bool:
    """Whether the import is this code's own. A function that loads a pickle never names the
    modules in it. The top of a module also imports for the C extensions that it loads."""
    if code.co_name == "<module>":
        return True
    return any(used.partition(".")[0] == name for used in code.co_names)


def forget_safe_path() -> None:
    """The job script sets it for our own processes. The user's must find what lies beside them."""
    if os.environ.get("PYTHONSAFEPATH") == "mpicluster":
        del os.environ["PYTHONSAFEPATH"]


def _configure(launch: Launch, context: Context) -> None:
    """A variable that was merely inherited is already in the context, unless the driver set
    another value since. One from `env` or `job_extra` beats it."""
    import dask.config

    own = {
        name: value
        for name, value in os.environ.items()
        if name in launch.group.env or value != context.variables.get(name)
    }
    for settings in (context.config, dask.config.collect_env(own)):
        dask.config.update(dask.config.config, settings)


@contextmanager
def entering(launch: Launch) -> Iterator[None]:
    """Import Dask inside this block: it reads some settings as it loads, and so long the user's
    folders come last."""
    forget_safe_path()
    context, here = launch.record.context, os.getcwd()
    installed = [entry for entry in sys.path if entry != here]

    def usable(entries: list[str]) -> list[str]:
        """Packages that were built for the driver's Python may not fit another."""
        is_same = context.prefix == sys.prefix
        return [e for e in entries if e not in installed and (is_same or "-packages" not in e)]

    _configure(launch, context)
    asked = [entry for entry in launch.group.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    before, after = [*usable(context.path_before), here], usable(context.path_after)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _InstalledFirst(installed))
    sys.path[:] = [*installed, *before, *after]
    yield
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, asked), *before, *sys.path])
    frozen_modules.use(launch.record.folder / MODULE_COPIES)
