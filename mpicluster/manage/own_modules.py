"""Finds the user's own modules that a script imports, without running any of them."""

import ast
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from ..checkpoints import installation

_IMPORTERS = ("import_module", "__import__")


def _names(node: ast.AST, package: str) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            parent = resolve_name("." * level + (module or ""), package)
            return [parent, *(f"{parent}.{alias.name}" for alias in aliases)]
        case ast.Call(
            func=ast.Name(id=called) | ast.Attribute(attr=called),
            args=[ast.Constant(value=str(name)), *_],
        ) if called in _IMPORTERS:
            return [resolve_name(name, package)]
    return []


def _imported_by(file: str, package: str) -> list[str]:
    names = []
    with suppress(OSError, SyntaxError, ValueError):  # which is told if it is ever imported
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            with suppress(ImportError):  # relative, but in no package
                names += _names(node, package)
    return names


def _is_own(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(not installation.has_file(str(place)) for place in places)


def _find_top(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    if name in (*sys.builtin_module_names, "__main__", "mpicluster"):
        return None
    return PathFinder.find_spec(name, folders) or find_spec(name)  # as after `pip install -e`


def _own_specs(name: str, folders: Sequence[str]) -> Iterator[tuple[str, ModuleSpec]]:
    """Yield the packages above the module, and the module, as far as they are the user's."""
    parts = name.split(".")
    for depth, part in enumerate(parts):
        if not part.isidentifier():
            return
        spec = PathFinder.find_spec(part, folders) if depth else _find_top(part, folders)
        if spec is None or not _is_own(spec):
            return
        yield ".".join(parts[: depth + 1]), spec
        folders = list(spec.submodule_search_locations or ())


def of_script(script: str, also: Iterable[str] = ()) -> dict[str, str]:
    """Return the file of each module, by its name. A package counts whole.

    Args:
        script: Its imports are followed, and theirs.
        also: More modules, by name.
    """
    folders = [os.path.dirname(os.path.realpath(script)), *sys.path, os.getcwd()]
    pending, seen = [*_imported_by(script, package=""), *also], set()
    found: dict[str, str] = {}
    while pending:
        wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        for name, spec in _own_specs(wanted, folders):
            if name in found or not spec.origin:
                continue
            found[name] = os.path.abspath(spec.origin)
            inside = spec.submodule_search_locations or []
            pending += [f"{name}.{module.name}" for module in pkgutil.iter_modules(inside)]
            if spec.origin.endswith(".py"):
                pending += _imported_by(spec.origin, name if inside else name.rpartition(".")[0])
    return found
