"""Every keyword, once: its type, which editors and mypy read, and the parser of its value."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, TypedDict, TypeVar

from .. import batch
from ..base import units
from ..errors import InvalidOption, did_you_mean
from . import foreign_keywords, keyword_help, values
from .frozen import GroupRequest, Request, Resources
from .values import Ladder, Parser, line, optional, whole

F = TypeVar("F", bound=Callable[..., Any])
Queue = str | Sequence[str | None] | None
_Counts = int | Sequence[int | None] | None
_Time = str | float | timedelta
_Path = str | os.PathLike[str] | None
_Texts = str | Sequence[str] | None
_Lines = Annotated[_Texts, values.lines]


class _Positional(TypedDict, total=False):
    account: Annotated[str | None, optional(line)]
    queue: Annotated[Queue, Ladder(optional(line))]


class _PoolKeywords(TypedDict, total=False):
    nworkers: Annotated[int, whole(0)]
    cpus_per_task: Annotated[_Counts, Ladder(optional(whole(1)))]
    memory: Annotated[str | Sequence[str | None] | None, Ladder(optional(units.parse_memory))]
    walltime: Annotated[_Time | Sequence[_Time], Ladder(units.parse_walltime)]
    gpus: Annotated[int | str | Sequence[int | str | None] | None, Ladder(optional(values.gpus))]
    tasks_max: Annotated[_Counts, Ladder(optional(whole(1)))]
    max_retries: Annotated[int | None, optional(whole(0))]
    processes: Annotated[int | str | None, values.processes]
    exclusive: Annotated[bool | None, optional(values.flag)]
    skip_directives: _Lines
    job_extra: Annotated[_Texts, values.shell_lines]
    env: Annotated[Mapping[str, object] | None, values.environment]
    interface: Annotated[str | None, optional(line)]
    python: Annotated[_Path | Sequence[str], optional(values.python)]
    launcher: Annotated[_Texts, values.command]
    template: Annotated[_Path, optional(values.template)]


class Keywords(_PoolKeywords, total=False):
    name: Annotated[str, line]
    tags: Annotated[_Texts, values.labels]
    workdir: Annotated[_Path, optional(values.path)]
    after: Annotated[object, values.labels]
    preload: Annotated[_Texts, optional(values.modules)]
    reuse: Annotated[bool, values.flag]
    submit: Annotated[bool, values.flag]
    tls: Annotated[bool, values.flag]
    grace: Annotated[str | timedelta | None, values.never_or_duration]
    idle_timeout: Annotated[str | timedelta | None, values.never_or_duration]
    head: Annotated[str | None, optional(values.one_of("shared", "job", "here"))]
    head_options: Annotated[Mapping[str, Any] | None, values.mapping]
    pools: Annotated[Mapping[str, Mapping[str, Any] | None] | None, values.mapping]


class SlurmKeywords(Keywords, total=False):
    slurm_extra: _Lines


class GridEngineKeywords(Keywords, total=False):
    gridengine_extra: _Lines


class PbsKeywords(Keywords, total=False):
    pbs_extra: _Lines


class LsfKeywords(Keywords, total=False):
    lsf_extra: _Lines


class FluxKeywords(Keywords, total=False):
    flux_extra: _Lines


def _parsers(keywords: type) -> dict[str, Parser]:
    hints = _Positional.__annotations__ | keywords.__annotations__
    return {name: hint.__metadata__[0] for name, hint in hints.items()} | {"extra": values.lines}


#: In these, `extra` stands for `<system>_extra`.
CLUSTER_OPTIONS = _parsers(Keywords)
GROUP_OPTIONS = _parsers(_PoolKeywords)
CLUSTER_OPTIONS["resubmit"] = whole(0)  # for `run --detach`, so no constructor shows it
LADDERS = {key: parse for key, parse in GROUP_OPTIONS.items() if isinstance(parse, Ladder)}
HEAD_OPTIONS = {
    key: parse
    for key, parse in GROUP_OPTIONS.items()
    if key not in ("nworkers", "processes", "launcher", "max_retries", "tasks_max")
}
#: None means nothing for these, so it leaves them at their default.
_NEVER_NONE = {"walltime", "nworkers", "processes", "name", "reuse", "submit", "tls", "resubmit"}


def _unknown(key: str, keywords: Iterable[str], system: str) -> str:
    advice = foreign_keywords.advice(key, system)
    if advice:
        return f"{key} is not our keyword: {advice}"
    if key in CLUSTER_OPTIONS and key != "extra":
        scope = "workers" if key in GROUP_OPTIONS else "the whole cluster"
        return f"{key} cannot be set here, only for {scope}"
    other = key.removesuffix("_extra")
    if other != key and other in batch.names():
        return f"{key} is for system {other}, and this is {system}, which has {system}_extra"
    return f"unknown keyword {key}{did_you_mean(key, keywords)}"


def parse(
    given: Mapping[Any, Any], parsers: Mapping[str, Parser], system: str, path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Check and convert each keyword. `path` is their place among nested ones, for errors."""
    keywords = {f"{system}_extra" if name == "extra" else name: name for name in parsers}
    parsed = {}
    for typed, value in given.items():
        key = str(typed).replace("-", "_")
        place = (*path, key)
        if key not in keywords:
            where = f"{'.'.join(path)}: " if path else ""
            raise InvalidOption(where + _unknown(key, keywords, system), place)
        if value is None and key in _NEVER_NONE:
            continue
        try:
            parsed[keywords[key]] = parsers[keywords[key]](value)
        except (ValueError, OverflowError) as error:  # Python's own, for a number beyond printing
            raise InvalidOption(f"{'.'.join(place)}: {error}", place) from None
    return parsed


def without_blanks(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out an account or queue of None, so that the configured one counts."""
    blanks = [("account", None), ("queue", (None,))]
    return {key: value for key, value in parsed.items() if (key, value) not in blanks}


def _shown_defaults() -> dict[str, object]:
    """Return the defaults that are not None, as a user would type them."""
    request = Request._field_defaults
    return {
        "nworkers": GroupRequest().nworkers,
        "processes": GroupRequest().processes,
        "walltime": f"{Resources().walltime // 60}m",
        "name": request["name"],
        "reuse": False,
        "submit": True,
        "tls": request["tls"],
        "grace": f"{request['grace'] // 60}m",
    }


def spelled_out(keywords: type, **own_defaults: object) -> Callable[[F], F]:
    """Show a constructor's `**keywords` one by one, in help() and in Jupyter."""
    defaults = _shown_defaults() | own_defaults

    def decorate(constructor: F) -> F:
        signature = inspect.signature(constructor)
        *named, _ = signature.parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        for name in keywords.__annotations__:
            named.append(inspect.Parameter(name, kind, default=defaults.get(name)))
        constructor.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        constructor.__doc__ = f"{inspect.getdoc(constructor)}\n\n{keyword_help.KEYWORDS}"
        return constructor

    return decorate
