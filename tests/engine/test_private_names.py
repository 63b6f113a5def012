"""Only engine/ uses what Dask does not promise to keep, and `needed_names` lists all of it."""

import ast
import inspect
import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import distributed
from support import ROOT

from mpicluster import engine
from mpicluster.engine import client_patches, needed_names
from mpicluster.engine.compatibility import Entry
from mpicluster.head.scheduler import Head
from mpicluster.hosting.cluster_worker import ClusterWorker

PACKAGES = ("dask", "dask_labextension", "dask_mpi", "distributed", "tornado")
OF_PYTHON = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}
#: What is read from these is taken for Dask's, even if the package has the same name somewhere.
DASKS_OBJECT = re.compile(r"(client|scheduler|worker|nanny|future|plugin)$", re.IGNORECASE)
DOCUMENTED_OF_SCHEDULER = {"add_plugin", "address", "http_server", "id", "log_event", "rpc"}


@cache
def trees():
    paths = (ROOT / "mpicluster").rglob("*.py")
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in paths}


def nodes(*, in_engine):
    for path, tree in trees().items():
        if (path.parts[1] == "engine") == in_engine:
            yield from ((path, node) for node in ast.walk(tree))


def nodes_of(folder):
    for path, tree in trees().items():
        if path.parts[1] == folder:
            yield from ast.walk(tree)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_PYTHON


def is_dasks(module):
    return module.partition(".")[0] in PACKAGES


@cache
def own_names():
    names = set()
    for tree in trees().values():
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    names.add(name)
                case ast.Name(name, ast.Store()) | ast.Attribute(
                    ast.Name("self"), name, ast.Store()
                ):
                    names.add(name)
    return names


def foreign_private_name(node):
    """The one that this node reads or writes, if it is not the package's own."""
    match node:
        case ast.Attribute(owner, name):
            pass
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]):
            pass
        case _:
            return None
    if is_private(name) and (name not in own_names() or DASKS_OBJECT.search(ast.unparse(owner))):
        return name
    return None


def private_imports(node):
    match node:
        case ast.ImportFrom(module, names, 0):
            dotted = [f"{module}.{alias.name}" for alias in names]
        case ast.Import(names):
            dotted = [alias.name for alias in names]
        case _:
            dotted = []
    return [name for name in dotted if is_dasks(name) and any(map(is_private, name.split(".")))]


@cache
def listed():
    """Pairs of a place and one of its entries."""
    tables = [table for table in vars(needed_names).values() if isinstance(table, dict)]
    tables = [table for table in tables if all(map(is_dasks, table))]
    return [
        (place, Entry.parse(text))
        for table in tables
        for place, texts in table.items()
        for text in texts
    ]


def entry_for(owner, name):
    for place, entry in listed():
        if entry.name == name and pkgutil.resolve_name(place) in owner.__mro__:
            return entry
    return None


def overridden_by(subclass):
    bases = [base for base in subclass.__mro__ if is_dasks(base.__module__)]
    names = [name for name in vars(subclass) if not name.startswith(("__", "_abc_"))]
    return [name for name in names if any(name in vars(base) for base in bases)]


def overrides_in_engine():
    for found in pkgutil.iter_modules(engine.__path__):
        module = import_module(f"{engine.__name__}.{found.name}")
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                yield from ((value, name) for name in overridden_by(value))


# Outside engine/


def test_no_other_folder_uses_a_private_name_of_dask():
    sources = Path(distributed.__file__).parent.glob("*.py")
    of_dask = {name for path in sources for name in re.findall(r"\.(_\w+)", path.read_text())}
    of_dask.discard("_data")  # which checkpoints reads of xarray's variables
    used = [(path, foreign_private_name(node)) for path, node in nodes(in_engine=False)]
    assert [(path, name) for path, name in used if name in of_dask] == []


def test_no_other_folder_imports_a_private_part_of_dask():
    assert [name for _, node in nodes(in_engine=False) for name in private_imports(node)] == []


def test_no_other_folder_overrides_dasks_scheduler_or_worker():
    subclasses, unvisited = set(), [distributed.core.Server, distributed.Client]
    while unvisited:
        found = unvisited.pop().__subclasses__()
        subclasses.update(found)
        unvisited += found
    assert subclasses >= {Head, ClusterWorker}
    ours = [each for each in subclasses if each.__module__.startswith("mpicluster.")]
    outside = [each for each in ours if not each.__module__.startswith(engine.__name__)]
    assert [(each, name) for each in outside for name in overridden_by(each)] == []


def test_the_head_calls_no_inner_method_of_the_scheduler():
    allowed = {"adaptive_target", "add_plugin", "close", "log_event", "rpc"}
    calls = [node.func for node in nodes_of("head") if isinstance(node, ast.Call)]
    assert read_from_scheduler(calls) - allowed == set()


def read_from_scheduler(some_nodes):
    attributes = [node for node in some_nodes if isinstance(node, ast.Attribute)]
    owners = ("scheduler", "self._scheduler")
    return {node.attr for node in attributes if ast.unparse(node.value) in owners}


# Inside it


def test_the_check_lists_each_private_name_that_engine_uses():
    used = {
        foreign_private_name(node)
        for path, node in nodes(in_engine=True)
        if path.name != "fork_server.py"  # which falls back
    }
    assert used - {None} - {entry.name for _, entry in listed()} == set()


def test_the_check_lists_each_private_import():
    imported = {name for _, node in nodes(in_engine=True) for name in private_imports(node)}
    places = {place.replace(":", ".") for place, _ in listed()}
    names = {f"{place}.{entry.name}" for place, entry in listed()}
    assert imported - places - names == set()


def test_the_check_lists_all_that_is_read_from_the_scheduler():
    used = read_from_scheduler([*nodes_of("head"), *nodes_of("engine")])
    unlisted = {name for name in used if not entry_for(distributed.Scheduler, name)}
    assert unlisted - DOCUMENTED_OF_SCHEDULER == set()


def test_the_check_lists_each_override():
    assert [pair for pair in overrides_in_engine() if not entry_for(*pair)] == []


def test_an_override_takes_all_that_the_check_lets_dask_pass():
    for subclass, name in overrides_in_engine():
        method, entry = vars(subclass)[name], entry_for(subclass, name)
        if not inspect.isfunction(method) or name == "initialize":  # Tornado passes on our own
            continue
        assert entry.is_function, name
        assert entry.is_async == inspect.iscoroutinefunction(method), name
        if not method.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            assert entry.fits(method) and not entry.allows_more, name


def test_the_check_has_the_signature_of_each_patched_method(monkeypatch):
    patched = []
    monkeypatch.setattr(client_patches, "_patch", lambda *arguments: patched.append(arguments))
    client_patches.install()
    assert patched
    for owner, name, replacement in patched:
        entry = entry_for(owner, name)
        assert entry and entry.is_function, name
        assert entry.is_async == inspect.iscoroutinefunction(replacement), name
