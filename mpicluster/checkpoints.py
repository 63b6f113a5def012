"""`checkpoint`: a function whose results are stored, so that a campaign can be resumed."""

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
from typing import Any, ParamSpec, TypeVar, overload

import cloudpickle
from dask.tokenize import TokenizationError, tokenize
from dask.utils import funcname

from .base import files
from .base.errors import InvalidRequest
from .base.notices import logger

P = ParamSpec("P")
T = TypeVar("T")
Folder = str | os.PathLike[str]


def _of_function(function: FunctionType, outer: tuple[int, ...]) -> object:
    """Not the global names' values: they are elsewhere in the script."""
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
    if hasattr(kind, "_checkpointed_as"):
        return _stable(value._checkpointed_as(), outer)
    if isinstance(value, type | ModuleType):
        return getattr(value, "__module__", ""), value.__name__
    if isinstance(value, Enum):
        return kind.__name__, value.name
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):  # as it is after a transfer
        return value if value.flags.c_contiguous else value.copy()
    is_by_value = kind.__module__.partition(".")[0] in ("__main__", __package__)
    if is_by_value and not hasattr(value, "__dask_tokenize__"):
        _, *state = value.__reduce_ex__(2)
        state[2:] = [list(items or ()) for items in state[2:4]]
        return _stable((kind, inspect.getattr_static(kind, "__call__", None), state), outer)
    return value


def _token(value: object, outer: tuple[int, ...] = ()) -> str:
    return str(tokenize(_stable(value, outer), ensure_deterministic=True))


def _checked_token(value: object, what: str) -> str:
    try:
        return _token(value)
    except (TokenizationError, TypeError, pickle.PicklingError):
        raise InvalidRequest(
            f"checkpoint: {what} has no stable token, so no later process could recognise it. "
            "Pass plain values, paths or arrays, or give its class a __dask_tokenize__ method."
        ) from None


def _named(f: Callable[..., Any], args: Any, kwargs: Any) -> Mapping[str, object]:
    """So that f(1) is f(x=1)."""
    try:
        call = inspect.signature(f).bind(*args, **kwargs)
    except (TypeError, ValueError):  # it has no signature, or will itself say what is wrong
        return {**{str(place): value for place, value in enumerate(args, 1)}, **kwargs}
    call.apply_defaults()
    return call.arguments


def _call(f: Callable[..., T], folder: Path, args: Any, kwargs: Any) -> T:
    tokens = [
        (name, _checked_token(value, f"the argument {name} of {funcname(f)}"))
        for name, value in sorted(_named(f, args, kwargs).items())
    ]
    path = folder / f"{tokenize(tokens)}.pickle"
    try:
        with open(path, "rb") as file:
            stored: T = pickle.load(file)
            return stored
    except FileNotFoundError:
        pass
    except Exception as error:  # a class that was renamed can raise anything
        logger.warning(f"checkpoint: {path} cannot be read, so it is computed again: {error!r}")
    folder.mkdir(parents=True, exist_ok=True)  # now, so that a wrong folder costs no work
    result = f(*args, **kwargs)
    try:
        files.replace(path, cloudpickle.dumps(result, protocol=5))
    except (OSError, TypeError, pickle.PicklingError) as error:
        logger.warning(f"checkpoint: a result of {funcname(f)} is not stored in {folder}: {error}")
    return result


@overload
def checkpoint(f: Callable[P, T], folder: Folder) -> Callable[P, T]: ...
@overload
def checkpoint(*, folder: Folder) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def checkpoint(f: Any = None, folder: Any = None) -> Any:
    """`f`, but each result is stored in `folder`, and returned when `f` is called with equal
    arguments again, in any later process. Also a decorator: `@checkpoint(folder=...)`."""
    if not isinstance(folder, str | os.PathLike) or not (f is None or callable(f)):
        raise InvalidRequest("Write checkpoint(f, folder), or @checkpoint(folder=...).")
    if f is None:
        return functools.partial(checkpoint, folder=folder)
    name = re.sub(r"[^\w.-]", "", funcname(f), flags=re.ASCII)
    token = _checked_token(f, f"a value that {funcname(f)} encloses")
    own = Path(folder).expanduser().absolute() / f"{name}-{token[:16]}"

    @functools.wraps(f)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return _call(f, own, args, kwargs)

    return checkpointed
