"""Follows a function to the user's own code and values that it reaches."""

import importlib.util
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import EnumMeta
from functools import partial
from importlib import import_module
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import cloudpickle

from . import bytecode, graph, installation, variables
from .bytecode import Path
from .fingerprints import Fingerprint, name_of, of_atoms, stable_module_name
from .graph import Node

#: Of a class: what only describes it, and what Python or pickle fill in along the way.
_NOT_OF_CLASS = re.compile(
    r"_abc_impl|__(doc|module|qualname|firstlineno|static_attributes|slotnames|slots|signature"
    r"|annotate_func|annotations_cache|abstractmethods|pydantic_(?!fields_|decorators_).*)__"
)
#: Code that uses these can reach any global name, or any module.
_ANY_GLOBAL = frozenset(["globals", "eval", "exec"])
_ANY_MODULE = frozenset(["import_module", "__import__"])


@dataclass
class Reached:
    """What a function reaches. It can travel to a process in which the function stays pickled."""

    digest: bytes = b""
    #: The digest of each function, class and value, by its name.
    parts: dict[str, str] = field(default_factory=dict)
    #: The text in those values, which may name files.
    words: set[str] = field(default_factory=set)
    #: Its code uses the environment, and has these words that may name variables.
    reads_variables: bool = False
    identifiers: set[str] = field(default_factory=set)
    #: After `from os import environ` in a script, its functions take the driver's along.
    environments: list[dict[bytes, bytes]] = field(default_factory=list)
    #: The names of values that cannot be identified, each with the type that is to blame.
    unidentified: dict[str, str] = field(default_factory=dict)
    #: What gives each of the user's classes, by its module and name; None if two have that name.
    classes: dict[str, Callable[[], type] | None] = field(default_factory=dict)
    #: Functions under `lru_cache`, which may hold what they have read of files.
    caches: list[object] = field(default_factory=list)
    #: It imports modules whose names are known only when it runs.
    imports_unknown: bool = False

    def for_journey(self) -> "Reached":
        """Its classes stay pickled until a result needs them."""
        classes: dict[str, Callable[[], type] | None] = {
            name: getter and partial(pickle.loads, cloudpickle.dumps(getter()))
            for name, getter in self.classes.items()
            if name.startswith("__main__.")
        }
        return replace(self, classes=classes, caches=[])


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def reached_from(value: object) -> Reached:
    reach = Reach()
    reach.add("the function", value)
    return reach.follow()


class Reach:
    """Definitions refer to each other by name, so an edit changes just the part that holds it."""

    def __init__(self) -> None:
        self.reached = Reached()
        #: All names and attributes in the code.
        self.names: set[str] = set()
        # Both by id, and with the object, so that no other gets that id.
        self._markers: dict[int, tuple[str, object]] = {}
        self._nodes: dict[object, tuple[Node, object]] = {}
        self._pending: deque[tuple[Node, Callable[[], object]]] = deque()
        self._root = self._current = Node("")

    def add(self, name: str, value: object) -> object:
        return self._node((name, id(value)), name, value, lambda: value)

    def follow(self) -> Reached:
        reached, random_states = self.reached, []
        while self._pending:
            node, content = self._pending.popleft()
            self._current, fingerprint = node, Fingerprint(self.refer)
            node.digest = fingerprint.of(content())
            for place, marker in enumerate(fingerprint.markers):
                found = self._markers.setdefault(id(marker), (f"{node.name} {place}", marker))
                node.digest = of_atoms((node.digest, found[0]))
            if node.name != "__file__":  # the script, in which a comment does not count
                reached.words |= fingerprint.words
            reached.caches += fingerprint.caches
            reached.environments += fingerprint.environments
            random_states += [(node, state) for state in fingerprint.random_states]
            if fingerprint.unidentified:
                reached.unidentified[node.name] = fingerprint.unidentified[0].__name__
        for node, state in random_states:
            node.digest = of_atoms((node.digest, self.of_random_state(state)))
        nodes = [self._root, *(node for node, _ in self._nodes.values())]
        reached.digest, reached.parts = graph.summarise(nodes)
        reached.parts = {name: part for name, part in reached.parts.items() if name[:1] not in "#"}
        return reached

    def of_random_state(self, state: object) -> bytes:
        """Each of SciPy's distributions holds NumPy's global generator, which is new in each
        process, and matters only to code that draws from it."""
        return Fingerprint(name_of).of(state) if "rvs" in self.names else b""

    def place_of(self, marker: object) -> str | None:
        return self._markers.get(id(marker), (None,))[0]

    def _node(self, key: object, name: str, kept: object, content: Callable[[], object]) -> object:
        if key not in self._nodes:
            self._nodes[key] = Node(name), kept
            self._pending.append((self._nodes[key][0], content))
        self._current.refers_to.append(self._nodes[key][0])
        return name.encode(), len(self._current.refers_to)

    def refer(self, definition: Any) -> object:
        """What stands for a function, class or module in a fingerprint."""
        if isinstance(definition, Reached):
            return self._merge(definition)
        if isinstance(definition, ModuleType):
            if installation.has_module(definition):
                return definition.__name__.encode()
            name, content = definition.__name__, partial(self._of_module, definition)
        elif isinstance(definition, type):
            if installation.has_class(definition):
                return stable_module_name(class_name(definition)).encode()
            name, content = definition.__qualname__, partial(self._of_class, definition)
        elif installation.has_function(definition):
            return _of_installed(definition)
        else:
            name, content = definition.__qualname__, partial(self._of_function, definition)
        return self._node(id(definition), name.rpartition("<locals>.")[2], definition, content)

    def _merge(self, other: Reached) -> object:
        reached = self.reached
        reached.words |= other.words
        reached.identifiers |= other.identifiers
        reached.reads_variables |= other.reads_variables
        reached.environments += other.environments
        reached.unidentified |= other.unidentified
        reached.classes = other.classes | reached.classes
        reached.imports_unknown |= other.imports_unknown
        for name, digest in other.parts.items():  # so that a change can be named
            self._node((name, digest), name.partition("#")[0], None, digest.encode)
        return self._node(other.digest, "", None, lambda: other.digest)

    def _of_module(self, module: ModuleType) -> object:
        """For one that is used as a whole."""
        return installation.own_binary(module) or self._namespace(vars(module))

    def _namespace(self, values: Mapping[str, object]) -> object:
        names = sorted(name for name in values.copy() if not name.startswith("__"))  # type: ignore[attr-defined]
        return tuple(self.add(name, values[name]) for name in names)

    def _of_class(self, kind: type) -> object:
        classes, name = self.reached.classes, class_name(kind)
        classes[name] = None if name in classes else lambda: kind
        members = {
            name: member
            for name, member in vars(kind).items()
            if not _NOT_OF_CLASS.fullmatch(name)
            and not isinstance(member, GetSetDescriptorType | MemberDescriptorType)
        }
        if isinstance(kind, EnumMeta):
            values: Any = kind.__members__
            members = {n: m for n, m in members.items() if n not in values and _is_own_code(m)}
            members["__members__"] = [(n.encode(), m.value) for n, m in values.items()]
        named = tuple((name.encode(), members[name]) for name in sorted(members))
        return type(kind), kind.__bases__, named

    def _of_function(self, function: FunctionType) -> object:
        code = bytecode.read(function.__code__)
        used: list[object] = []
        for name, paths in code.globals.items():
            if name in function.__globals__ and name != "__name__":
                used.append(tuple(self._uses(name, function.__globals__[name], paths)))
            else:
                used.append(None)
        for name, value in enclosed(function).items():
            used.append(tuple(self._uses(name, value, code.variables.get(name, [()]))))
        used += [self._imported(function, each, code) for each in code.imports]
        if not _ANY_GLOBAL.isdisjoint(code.globals):
            used.append(self._namespace(function.__globals__))
        self.names |= code.names
        self.reached.words |= code.data_files
        self.reached.identifiers |= code.identifiers
        self.reached.reads_variables |= not variables.READERS.isdisjoint(code.names)
        self.reached.imports_unknown |= not _ANY_MODULE.isdisjoint(code.names)
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).values())
        attributes = tuple((name.encode(), value) for name, value in vars(function).items())
        return code.digest, tuple(used), defaults, attributes

    def _uses(self, name: str, value: object, paths: Iterable[Path]) -> Iterator[object]:
        """Of the user's own modules, only what is read counts."""
        for path in sorted(paths):
            last, found = name, value
            for attribute in path:
                if not isinstance(found, ModuleType) or installation.has_module(found):
                    break
                if installation.own_binary(found) or not hasattr(found, attribute):
                    break
                last, found = attribute, getattr(found, attribute)
            yield self.add(last, found)

    def _imported(
        self, function: FunctionType, wanted: bytecode.Import, code: bytecode.Code
    ) -> Any:
        """The user's modules that a function imports as it runs are imported now."""
        try:
            package = function.__globals__.get("__package__")
            name = importlib.util.resolve_name("." * wanted.level + wanted.module, package)
            if not _is_own_package(name.partition(".")[0]):
                return None
            module = __import__(name, fromlist=wanted.names)
        except Exception:  # the function meets that itself, or first changes the module path
            self.reached.imports_unknown = True
            return None
        if wanted.names:
            return tuple(self._uses(name, module, [(each,) for each in wanted.names]))
        if wanted.variable:
            return tuple(self._uses(name, module, code.variables.get(wanted.variable, ())))
        return self.add(name, import_module(name))


def enclosed(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            values[name] = cell.cell_contents
    return values


def _of_installed(function: FunctionType) -> object:
    """A decorator's wrapper is not followed, but what it wraps and was given is."""
    module = sys.modules.get(function.__module__)
    if installation.has_module(module) and installation.is_importable(function):
        return stable_module_name(f"{function.__module__}.{function.__qualname__}").encode()
    values = tuple(enclosed(function).values())
    wrapped = vars(function).get("__wrapped__") if not values else None
    return bytecode.read(function.__code__).digest, values, function.__defaults__, wrapped


def _is_own_code(member: object) -> bool:
    function = getattr(member, "__func__", None) or getattr(member, "fget", None) or member
    return isinstance(function, FunctionType) and not installation.has_function(function)


def _is_own_package(name: str) -> bool:
    """Found out without importing it. Raises ImportError if there is none."""
    if name in sys.modules:
        return not installation.has_module(sys.modules[name])
    if (spec := importlib.util.find_spec(name)) is None:
        raise ImportError(name)
    place = (
        spec.origin
        if spec.has_location
        else next(iter(spec.submodule_search_locations or ()), None)
    )
    return place is not None and not installation.has_file(place)
