"""Refuses a version of Dask or Tornado that does not fit what `needed_names` lists."""

import inspect
from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

from ..errors import ClusterError
from . import needed_names
from .needed_names import Table

_PACKAGES = ("dask", "distributed", "tornado")


class Entry(NamedTuple):
    """One line of a table."""

    name: str
    is_function: bool = False
    is_async: bool = False
    positional: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
    allows_more: bool = False

    @classmethod
    def parse(cls, text: str) -> "Entry":
        name, bracket, parameters = text.removeprefix("async ").partition("(")
        if not bracket:
            return cls(name)
        positional, _, keywords = parameters.rstrip(".)").replace(",", " ").partition("*")
        return cls(
            name,
            is_function=True,
            is_async=text.startswith("async "),
            positional=tuple(positional.split()),
            keywords=tuple(keywords.split()),
            allows_more=parameters.endswith("...)"),
        )

    def fits(self, function: Callable[..., Any]) -> bool:
        if inspect.iscoroutinefunction(function) != self.is_async:
            return False
        parameters = dict(inspect.signature(function).parameters)
        parameters.pop("self", None)
        positional = [name for name, own in parameters.items() if own.kind < own.VAR_POSITIONAL]
        if tuple(positional[: len(self.positional)]) != self.positional:
            return False
        known = {*self.positional, *self.keywords}
        if not known <= parameters.keys():
            return False
        others = [parameter for name, parameter in parameters.items() if name not in known]
        if self.allows_more:
            return all(map(_is_optional, others))
        return not others


def _is_optional(parameter: inspect.Parameter) -> bool:
    is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_starred or parameter.default is not parameter.empty


def _is_replaced(function: object) -> bool:
    """Whether another library has put its own in Dask's place, which says nothing of Dask."""
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] not in _PACKAGES


def _may_be_set_by_constructor(owner: object, name: str) -> bool:
    if not isinstance(owner, type):
        return False
    for base in owner.__mro__:
        if _is_replaced(base) or "__init__" not in vars(base):
            continue
        constructor = inspect.unwrap(vars(base)["__init__"])
        if _is_replaced(constructor) or name in constructor.__code__.co_names:
            return True
    return False


def _misfit(owner: object, text: str) -> str | None:
    """Return in what way the owner differs from the entry, if it does."""
    entry = Entry.parse(text)
    if not hasattr(owner, entry.name):
        if not entry.is_function and _may_be_set_by_constructor(owner, entry.name):
            return None
        return f"has no {entry.name}"
    if not entry.is_function:
        return None
    function = inspect.unwrap(getattr(owner, entry.name))
    if not callable(function):
        return f"has a {entry.name} that is no function"
    if _is_replaced(function) or entry.fits(function):
        return None
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    parameters = [name for name in inspect.signature(function).parameters if name != "self"]
    return f"has {prefix}{entry.name}({', '.join(parameters)}) in place of {text}"


def _refusal(place: str, misfit: str) -> ClusterError:
    from importlib.metadata import version  # which is slow to import

    dotted = place.replace(":", ".")
    package = dotted.partition(".")[0]
    return ClusterError(
        f"mpicluster cannot use {package} {version(package)} ({dotted} {misfit}). Upgrade "
        f"mpicluster, or install an older {package}"
    )


def require(table: Table) -> None:
    """Raise ClusterError, with the version and the name, for the first entry that does not fit."""
    for place, entries in table.items():
        try:
            owner = resolve_name(place)
        except (ImportError, AttributeError) as error:
            raise _refusal(place, f"is not there: {error}") from None
        for text in entries:
            if misfit := _misfit(owner, text):
                raise _refusal(place, misfit)


@cache
def check() -> None:
    """Require all that a job's processes need."""
    for table in needed_names.FOR_JOBS:
        require(table)
