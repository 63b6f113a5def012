"""What one call is: its arguments, and the code and values that it reaches at this moment."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..errors import InvalidRequest
from . import installation
from .fingerprints import Fingerprint, of_atoms
from .reach import Reach, Reached, reached_from

_PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
_LABEL_LENGTH = 60


class Identity(NamedTuple):
    #: Of the arguments, and of what the callable itself holds, as a partial or a method does.
    key: str
    #: The plain arguments, fit for a file's name.
    label: str
    #: Of the code and values, or of the `version` that stands in for them.
    variant: str
    #: What the variant is made of, by name.
    parts: dict[str, str]
    #: The text in the arguments, which may name files.
    words: set[str]
    reached: Reached


def of_call(
    f: Callable[..., Any],
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    version: object,
) -> Identity:
    reach = Reach()
    held = Fingerprint(_Definitions(reach, are_arguments=False).refer)
    digests: list[object] = [held.of(f), _place_in_world()]
    if held.unidentified:
        reach.reached.unidentified[f"what {name} holds"] = held.unidentified[0].__name__

    given, defaults = _by_name(f, args, kwargs)
    passed, markers = Fingerprint(_Definitions(reach, are_arguments=True).refer), []
    for parameter, value in given.items():
        digests.append((parameter, passed.of(value)))
        if passed.unidentified and parameter not in defaults:
            raise _refusal(name, parameter, passed.unidentified[0])
        markers += [(parameter, marker) for marker in passed.markers]
        passed.unidentified.clear()
        passed.markers.clear()

    reached = reach.follow()
    reached.caches += held.caches + passed.caches
    reached.environments += held.environments + passed.environments
    digests += map(reach.of_random_state, held.random_states + passed.random_states)
    for parameter, marker in markers:
        digests.append(place := reach.place_of(marker))
        if place is None and type(marker) is object:
            raise _refusal(name, parameter, object)
    parts = {"Python": _PYTHON} | reached.parts
    variant = of_atoms((_PYTHON, reached.digest)).hex()[:16]
    if version is not None:
        parts, variant = {"version": repr(version)}, _versioned(f, version)
    key = of_atoms(digests).hex()[:32]
    return Identity(key, _label(given), variant, parts, held.words | passed.words, reached)


def _versioned(f: object, version: object) -> str:
    """A variant's own name is a version too, which keeps the results that were stored under it."""
    if isinstance(version, str) and re.fullmatch(r"[0-9a-f]{16}", version):
        return version
    return of_atoms((str(getattr(f, "__module__", "")), repr(version))).hex()[:16]


def _refusal(function: str, parameter: str, kind: type) -> InvalidRequest:
    return InvalidRequest(
        f"checkpoint: the argument {parameter} of {function} has no stable token, so no later "
        f"process could recognise it: it is or holds a {kind.__name__}. Pass what it is made from, "
        "such as a path, or give its class a __dask_tokenize__ method."
    )


class _Definitions:
    """Functions and classes count for the key by name, and for the variant by their code."""

    def __init__(self, reach: Reach, *, are_arguments: bool) -> None:
        self._reach, self._are_arguments = reach, are_arguments
        self._met: dict[str, list[object]] = {}

    def refer(self, definition: Any) -> object:
        label = self._reach.refer(definition)
        if isinstance(definition, Reached):
            return definition.digest if self._are_arguments else None
        if isinstance(definition, ModuleType):
            return definition.__name__.encode()
        is_class = isinstance(definition, type)
        if (installation.has_class if is_class else installation.has_function)(definition):
            return label
        name = definition.__qualname__
        if not self._are_arguments:
            return name.rpartition("<locals>.")[2].encode()
        if "<" in name or getattr(definition, "__closure__", None):  # no name tells what it is
            return reached_from(definition).digest
        namesakes = self._met.setdefault(name, [])
        namesakes.append(definition)
        return f"{definition.__module__}.{name} {len(namesakes)}".encode()


def _by_name(
    f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Mapping[str, object], set[str]]:
    """So that f(1) is f(x=1). Also returns the names of those that are defaults."""
    try:
        # A decorator's own parameters decide, not those of what it wraps.
        is_plain = isinstance(f, FunctionType) and "__signature__" not in vars(f)
        is_wrapper = hasattr(f, "__wrapped__") or hasattr(f, "__signature__")
        if is_plain or not is_wrapper:
            call = inspect.signature(f, follow_wrapped=False).bind(*args, **kwargs)
            given = set(call.arguments)
            call.apply_defaults()
            return call.arguments, call.arguments.keys() - given
    except (TypeError, ValueError):  # it has no signature, or will itself say what is wrong
        pass
    return {**{str(place): value for place, value in enumerate(args, 1)}, **kwargs}, set()


def _place_in_world() -> tuple[int, int] | None:
    """Under the user's own mpirun, no rank must get another's result."""
    library = sys.modules.get("mpi4py.MPI")
    if library is None or not library.Is_initialized() or library.Is_finalized():
        return None
    world = library.COMM_WORLD
    return (world.rank, world.size) if world.size > 1 else None


def _label(arguments: Mapping[str, object]) -> str:
    texts = []
    for name, value in arguments.items():
        values = value[:8] if type(value) is tuple else [value]
        if plain := [text for item in values if (text := _plain_text(item))]:
            texts.append(f"{name}={','.join(plain)}")
    return re.sub(r"[^\w.=,+-]+", "_", ",".join(texts), flags=re.ASCII)[:_LABEL_LENGTH] or "call"


def _plain_text(value: object) -> str:
    if type(value) is str or isinstance(value, PurePath):
        return str(value)[-_LABEL_LENGTH // 2 :]
    is_number = type(value) in (float, bool) or (type(value) is int and value.bit_length() < 128)
    is_of_numpy = type(value).__module__ == "numpy" and type(value).__name__[:3] in ("int", "flo")
    return str(value) if is_number or is_of_numpy else ""
