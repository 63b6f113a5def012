"""Identifies a value by the hash of its pickle, since a pickle holds all that a worker would get.

Pickle's memo is off, as it records whether equal strings happen to be one object. Sets are sorted,
and functions and classes are left to the caller.
"""

import copyreg
import hashlib
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from . import installation, plain_forms

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_CONTAINERS = frozenset([list, dict, set, bytearray])
#: A container of so many atoms is pickled in one go.
_LONG = 16
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_LRU_CACHE = type(cache(len))
#: Stands for a function, class or module.
Refer = Callable[[Any], object]


class _Hasher(pickle.Pickler):
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=5)
        self.fast = True

    def digest(self, value: object) -> bytes:
        self.dump(value)
        return self._hash.digest()


class _DescribingHasher(_Hasher):
    def __init__(self, describe: Callable[[Any], object]) -> None:
        self._describe = describe
        super().__init__()

    def persistent_id(self, value: Any) -> object:
        return self._describe(value)


def of_atoms(value: object) -> bytes:
    """For numbers and text, also in lists and tuples."""
    return _Hasher().digest(value)


class Fingerprint:
    """Of values that are used together. Its own labels are bytes, so as not to pass for `words`."""

    def __init__(self, refer: Refer, *, is_for_sorting: bool = False) -> None:
        self._refer, self._is_for_sorting = refer, is_for_sorting
        #: The text that was met, which may name files.
        self.words: set[str] = set()
        #: The types of what cannot be identified.
        self.unidentified: list[type] = []
        #: Objects with no state, which only their names tell apart.
        self.markers: list[object] = []
        #: Functions under `lru_cache`.
        self.caches: list[object] = []
        #: What `os.environ` or a copy of it holds, of which only what a call reads counts.
        self.environments: list[dict[bytes, bytes]] = []
        #: Those of SciPy's distributions, which are left to the caller.
        self.random_states: list[object] = []
        # Both by id, and with the object, so that no other gets that id.
        self._mutables: dict[int, tuple[int, object]] = {}
        self._digests: dict[int, tuple[object, object]] = {}

    def of(self, value: object) -> bytes:
        try:
            return self._digest(value)
        except RecursionError:
            self.unidentified.append(type(value))
            return b"too deep"

    def _digest(self, value: object) -> bytes:
        return _DescribingHasher(self._describe).digest(value)

    def _describe(self, value: Any) -> object:
        """What is pickled in the value's place; None for the value itself."""
        kind = type(value)
        if kind in _ATOMS:
            if kind is str:
                self.words.add(value)
            return None
        if kind in _CONTAINERS and (earlier := self._met_before(value)):
            return earlier
        if kind in (list, tuple, dict):
            return self._flat(value) if len(value) >= _LONG else None
        if kind in (set, frozenset):
            return kind.__name__.encode(), self._sorted(value)
        if kind is bytearray:
            return None
        if kind is pickle.PickleBuffer:  # whose pickle would say whether it is writable
            return b"buffer", hashlib.sha256(value.raw()).digest()
        return self._object(value)

    def _met_before(self, value: object) -> object:
        """A function that changes one of two equal lists can tell whether they are the same."""
        if known := self._mutables.get(id(value)):
            return b"again", known[0]
        self._mutables[id(value)] = len(self._mutables), value
        return None

    def _flat(self, container: Any) -> object:
        parts = (container, container.values()) if type(container) is dict else (container,)
        kinds = [set(map(type, part)) for part in parts]
        if not all(own <= _ATOMS for own in kinds):
            return None
        for part, own in zip(parts, kinds, strict=True):
            if str in own:
                self.words.update(item for item in part if type(item) is str)
        return b"flat", of_atoms(container)

    def _sorted(self, items: Iterable[object]) -> list[object]:
        if set(map(type, items)) <= _ATOMS:
            return sorted(items, key=repr)
        if self._is_for_sorting:  # or sets within sets would take exponential time
            return []
        return sorted(items, key=lambda item: Fingerprint(name_of, is_for_sorting=True).of(item))

    def _object(self, value: Any) -> object:
        kind: Any = type(value)
        if plain_forms.is_no_input(kind) or value is sys.stdout or value is sys.stderr:
            return b"no input"
        if kind is type(os.environ):
            self.environments.append(value._data)
            return b"environment"
        is_definition = issubclass(kind, type | FunctionType | ModuleType)
        is_own = not (is_definition or installation.has_class(kind))
        is_mutable = _is_array(value) or (is_own and not issubclass(kind, Enum | tuple))
        if is_mutable and (earlier := self._met_before(value)):
            return earlier
        if id(value) not in self._digests:
            self._digests[id(value)] = len(self._digests), value  # for a circle back to it
            parts = self._refer(value) if is_definition else self._try_parts(value, is_own)
            self._digests[id(value)] = self._digest(parts), value
        return self._digests[id(value)][0]

    def _try_parts(self, value: Any, is_own: bool) -> object:
        try:
            return self._parts(value, is_own)
        except RecursionError:
            raise
        except Exception:  # a class refuses to be pickled with whatever error it likes
            self.unidentified.append(type(value))
            return b"unidentified", type(value)

    def _parts(self, value: Any, is_own: bool) -> object:
        kind = type(value)
        if hasattr(kind, "_checkpointed_as"):  # one of ours
            stand_in = value._checkpointed_as()
            return self._refer(stand_in) if type(stand_in) is not tuple else stand_in
        if isinstance(value, Enum):
            return kind, (value.name or "").encode(), value.value
        if form := plain_forms.form_of(kind):
            return _method_name(value) or (form(value), _form_name(kind))
        if _is_array(value):
            return kind, _array_parts(value), self._tolerantly(_attributes(value))
        if kind is _LRU_CACHE and isinstance(inspect.unwrap(value), FunctionType):
            self.caches.append(value)
        if isinstance(value, os.PathLike):
            self.words.add(os.fsdecode(value))
        if is_own and hasattr(kind, "__dask_tokenize__"):
            return kind, value.__dask_tokenize__(), self._tolerantly(_attributes(value))
        if (is_own or kind is object) and not (_overrides(kind, "__eq__") or _attributes(value)):
            self.markers.append(value)
        if plain_forms.is_distribution(kind):
            state = value.__getstate__()
            self.random_states.append(state.pop("_random_state"))
            return kind, _by_name(dict(sorted(state.items())))
        reduced = _method_name(value) or _reduced(value)
        if is_own and _overrides(kind, *_PICKLING):
            return kind, reduced, self._tolerantly(_attributes(value))  # it may leave some out
        return kind, reduced

    def _tolerantly(self, value: object) -> bytes:
        """For what an object's pickle does without."""
        known = len(self.unidentified)
        digest = self._digest(value)
        del self.unidentified[known:]
        return digest


def _overrides(kind: type, *methods: str) -> bool:
    return any(getattr(kind, name, None) is not getattr(object, name, None) for name in methods)


def name_of(definition: Any) -> object:
    return getattr(definition, "__qualname__", None) or getattr(definition, "__name__", None)


def _form_name(kind: type) -> bytes:
    return plain_forms.name_of(kind).replace("ArrowString", "String").encode()


def _method_name(value: object) -> bytes | None:
    """As `random.gauss`: a module's function to its user, but a method of a hidden object."""
    if not callable(value) or (owner := getattr(value, "__self__", None)) is None:
        return None
    module, name = sys.modules.get(type(owner).__module__), getattr(value, "__name__", "")
    if module and installation.has_module(module) and vars(module).get(name) is value:
        return f"{module.__name__}.{name}".encode()
    return None


def _reduced(value: Any) -> object:
    reducer: Any = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduced, str):  # found by its name; it may be a decorator's, as lru_cache makes
        module = getattr(value, "__module__", None) or ""
        wrapped = getattr(value, "__wrapped__", None)
        name = f"{'' if wrapped else stable_module_name(module)}.{reduced}"
        return name.encode(), wrapped, installation.own_binary(sys.modules.get(module))
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return make, arguments, _by_name(state), tuple(items or ()), tuple(pairs or ())


def stable_module_name(name: str) -> str:
    """The same for NumPy 1 and 2, and whichever Cython has built a package."""
    return re.sub(r"^_cython_\w+|^<.*>", "cython", name.replace("numpy._core", "numpy.core"))


def _by_name(state: Any) -> object:
    """The names of attributes are no files' names, and a docstring is no state."""
    if type(state) is not dict or not all(type(name) is str for name in state):
        return b"state", state
    return tuple((name.encode(), part) for name, part in state.items() if name != "__doc__")


def _attributes(value: object) -> object:
    members = (member for base in type(value).__mro__ for member in vars(base).values())
    slots = [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]
    state = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return _by_name(state | dict(getattr(value, "__dict__", ())))


def _is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), getattr(numpy, "ndarray", ()))


def _array_parts(value: Any) -> object:
    """As it is after a journey, which keeps Fortran's order and makes any other C's."""
    numpy = sys.modules["numpy"]
    array = numpy.ndarray.view(value, numpy.ndarray)
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    flat = array.ravel("F" if is_fortran else "C")
    dtype = array.dtype
    if dtype.hasobject or dtype.kind == "T":
        content: object = flat.tolist()
    elif dtype.names:  # whose padding holds anything
        content = tuple(flat[name] for name in dtype.names)
    else:
        content = pickle.PickleBuffer(flat.view("u1")) if dtype.itemsize else b""
    is_plain = dtype.kind in "biufcSUO" and not dtype.metadata
    return dtype.str.encode() if is_plain else dtype, array.shape, is_fortran, content
