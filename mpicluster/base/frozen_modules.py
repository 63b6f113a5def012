"""Imports the user's own modules as they were at a detached run's submission.

Each keeps its `__file__`, so that it finds the data beside it, and is the same to `checkpoint`.
"""

import linecache
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType

from msgspec import Struct

from . import records
from .notices import warn_once


class Module(Struct):
    path: str
    source: bytes


class Modules(Struct):
    """modules.json."""

    time: float
    by_name: dict[str, Module]


#: The file that this process imports from, for the processes that it starts.
in_use: str | None = None
_sources: dict[str, bytes] = {}


def source_of(path: str) -> bytes | None:
    """Return what this process takes for the file's content, if it is frozen."""
    return _sources.get(os.path.realpath(path)) if _sources and path.endswith(".py") else None


class _Loader(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        source = source_of(path)
        return super().get_data(path) if source is None else source

    def get_code(self, fullname: str) -> CodeType:
        """Pass over __pycache__, which belongs to the file as it is now."""
        source = self.get_data(self.path)
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[self.path] = len(source), None, lines, self.path  # for tracebacks
        return compile(source, self.path, "exec", dont_inherit=True)


def _found_in(path: str) -> str:
    """Return the folder on the module path that holds this module or package."""
    return os.path.realpath(os.path.dirname(path.removesuffix("/__init__.py")))


class _Finder:
    def __init__(self, frozen: Modules) -> None:
        self._frozen = frozen

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        module, present = self._frozen.by_name.get(name), PathFinder.find_spec(name, path)
        file = present.origin if present else None
        # The script may have put another folder first, which has a module of the same name.
        if module and (not file or _found_in(file) == _found_in(module.path)):
            return spec_from_file_location(name, module.path, loader=_Loader(name, module.path))
        if file and "-packages" not in file and name not in sys.stdlib_module_names:
            self._warn_if_edited(file)
        return present

    def _warn_if_edited(self, file: str) -> None:
        if os.path.isfile(file) and os.path.getmtime(file) > self._frozen.time:
            warn_once(
                f"{file} has changed since the submission, and is imported as it is now. To have "
                "it frozen, import it by name, from the script's folder or PYTHONPATH."
            )


def use(file: str | Path | None) -> None:
    """From now on, import from this file, if there is one."""
    global in_use
    if in_use or not file or not (frozen := records.read(Path(file), Modules)):
        return
    in_use = str(file)
    _sources.update({os.path.realpath(each.path): each.source for each in frozen.by_name.values()})
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(frozen))
