"""Finds the results that release 80625d1 stored, in format 1. They do not say what they depend on,
and are named by Dask's tokens, so this is that release's way to name them."""

import functools
import inspect
import os
import pickle
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from dask.tokenize import TokenizationError, tokenize
from dask.utils import funcname

from ..base import files
from ..base.units import count

_NO_TOKEN = (TokenizationError, TypeError, pickle.PicklingError)


def _of_function(function: FunctionType, outer: tuple[int, ...]) -> object:
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            enclosed[name] = cell.cell_contents
    parts = function.__code__, function.__defaults__, function.__kwdefaults__, enclosed
    return function.__module__, function.__name__, _stable(parts, outer)


def _stable(value: Any, outer: tuple[int, ...] = ()) -> object:
    """Dask's token of these would differ between two processes, or with a line's number."""
    if id(value) in outer:
        return {"itself": outer.index(id(value))}
    outer, kind = (*outer, id(value)), type(value)
    if kind in (list, tuple):
        return kind(_stable(item, outer) for item in value)
    if kind in (set, frozenset):
        return {"set": sorted(_token(item, outer) for item in value)}
    if kind is dict:
        return {"dict": sorted(_token(pair, outer) for pair in value.items())}
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount
        return value.co_code, names, _stable(value.co_consts, outer)
    if isinstance(value, FunctionType):
        return _of_function(value, outer)
    if isinstance(value, MethodType):
        return _stable((value.__func__, value.__self__), outer)
    if isinstance(value, functools.partial):
        return _stable((value.func, value.args, value.keywords), outer)
    if hasattr(kind, "_in_first_format"):
        return _stable(value._in_first_format(), outer)
    if isinstance(value, type | ModuleType):
        return getattr(value, "__module__", ""), value.__name__
    if isinstance(value, Enum):
        return kind.__name__, value.name
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):  # as it is after a transfer
        return value if value.flags.c_contiguous else value.copy()
    is_by_value = kind.__module__.partition(".")[0] in ("__main__", "mpicluster")
    if is_by_value and not hasattr(value, "__dask_tokenize__"):
        _, *state = value.__reduce_ex__(2)
        state[2:] = [list(items or ()) for items in state[2:4]]
        return _stable((kind, inspect.getattr_static(kind, "__call__", None), state), outer)
    return value


def _token(value: object, outer: tuple[int, ...] = ()) -> str:
    return str(tokenize(_stable(value, outer), ensure_deterministic=True))


def _named(f: Callable[..., Any], args: Any, kwargs: Any) -> Mapping[str, object]:
    """So that f(1) is f(x=1)."""
    try:
        call = inspect.signature(f).bind(*args, **kwargs)
    except (TypeError, ValueError):  # it has no signature, or will itself say what is wrong
        return {**{str(place): value for place, value in enumerate(args, 1)}, **kwargs}
    call.apply_defaults()
    return call.arguments


def _prefix(name: str) -> str:
    return re.sub(r"[^\w.-]", "", name, flags=re.ASCII)


def folder_of(f: Callable[..., Any], folder: str) -> str | None:
    """None if that release would have refused the function."""
    with suppress(*_NO_TOKEN):
        return os.path.join(folder, f"{_prefix(funcname(f))}-{_token(f)[:16]}")
    return None


def find(folder: str, f: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    try:
        tokens = [(name, _token(value)) for name, value in sorted(_named(f, args, kwargs).items())]
    except _NO_TOKEN:
        return None
    path = os.path.join(folder, f"{tokenize(tokens)}.pickle")
    return path if os.path.exists(path) else None


@functools.cache
def notice(folder: str, name: str) -> str | None:
    """If a function of this name has any."""
    pattern = re.escape(_prefix(name)) + r"-[0-9a-f]{16}"
    number = 0
    with suppress(OSError):
        for own in files.names(Path(folder)):
            if re.fullmatch(pattern, own):
                number += sum(file.endswith(".pickle") for file in files.names(Path(folder, own)))
    if not number:
        return None
    return (
        f"{folder} holds {count(number, 'result')} of {name} from mpicluster 0.1, which did not "
        "record what a result depends on. They are kept, but not used. If they are still true, "
        "checkpoint(..., adopt=True) takes them over."
    )
