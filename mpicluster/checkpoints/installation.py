"""Tells the user's own code and files from those of the installation, which are not followed."""

import os
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from ..base import frozen_modules

_PACKAGES = re.compile(r"/(site|dist)-packages(/|$)")
_LIBRARIES = tuple(
    os.path.join(os.path.dirname(path), "") for path in (os.__file__, os.path.dirname(__file__))
)
_SCRIPTS = ("__main__", "__mp_main__")
_COMPILED_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
#: These differ from node to node, and hold no experiment's input.
_SYSTEM = re.compile(r"/(proc|sys|etc|run(?!/media)|dev(?!/shm))/")


@lru_cache(maxsize=4096)
def has_file(path: str) -> bool:
    is_library = path.startswith(_LIBRARIES)
    return is_library or bool(_PACKAGES.search(path) or _SYSTEM.match(path))


def has_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ in _SCRIPTS:
        return False
    names = vars(module)
    if place := names.get("__file__") or next(iter(names.get("__path__", ())), None):
        return has_file(place)
    package = module.__name__.partition(".")[0]
    if package != module.__name__:  # as an extension module makes them
        return has_module(sys.modules.get(package))
    return package in sys.stdlib_module_names or package in sys.builtin_module_names


def has_function(function: FunctionType) -> bool:
    """By its globals: a decorator's wrapper takes the module of what it wraps, and cloudpickle
    drops the name of the code's file."""
    return has_globals(function.__globals__)


def has_globals(names: Mapping[str, Any]) -> bool:
    module, path = names.get("__name__"), names.get("__file__")
    if module in _SCRIPTS:
        return False
    return has_file(path) if path else has_module(sys.modules.get(str(module)))


def has_class(kind: type) -> bool:
    if kind.__flags__ & _COMPILED_TYPE:
        return True
    if not has_module(sys.modules.get(kind.__module__)):
        return False
    # A class that a library has made from the user's parts claims to be the library's.
    is_made_to_order = kind.__module__ in ("types", "abc") and "__module__" in vars(kind)
    return not is_made_to_order or is_importable(kind)


def is_importable(definition: type | FunctionType) -> bool:
    """Whether its module and name lead to it."""
    found: object = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def own_binary(module: ModuleType | None) -> str | None:
    """The file of a module that the user has compiled, as with f2py. Its code cannot be read."""
    path = vars(module).get("__file__") if module else None
    return path if path and path.endswith(".so") and not has_file(path) else None


def own_module_files() -> list[str]:
    """Of the modules that this process has imported."""
    modules = [each for each in sys.modules.copy().values() if isinstance(each, ModuleType)]
    own = [each for each in modules if each.__name__ != "__main__" and not has_module(each)]
    return [path for module in own if (path := vars(module).get("__file__"))]


class ImportedModules:
    """Notices that a module of the user's was edited after this process had imported it."""

    def __init__(self) -> None:
        #: Of each file, as it was when it was first noted.
        self.stamps: dict[str, int | None] = {}
        self._known = 0

    def note_new(self) -> None:
        if len(sys.modules) != self._known:
            self._known = len(sys.modules)
            for path in own_module_files():
                if frozen_modules.source_of(path) is None:
                    self.stamps.setdefault(path, _stamp(path))


def edited(stamps: Mapping[str, int | None]) -> list[str]:
    return [path for path, stamp in stamps.items() if _stamp(path) != stamp]


def _stamp(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
