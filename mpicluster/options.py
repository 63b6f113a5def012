"""Checks each keyword and value that a user can give. Text is accepted for every type, since
specs and the command line have nothing else."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import units
from .errors import InvalidOption, InvalidRequest, did_you_mean

Parser = Callable[[Any], Any]

_FROM_DASK_JOBQUEUE = {
    "cores": "cpus_per_task",
    "job_cpu": "cpus_per_task",
    "job_mem": "memory",
    "job_extra_directives": "{system}_extra",
    "resource_spec": "{system}_extra",
    "job_script_prologue": "job_extra",
    "env_extra": "job_extra",
    "job_directives_skip": "skip_directives",
    "header_skip": "skip_directives",
    "job_name": "name",
    "project": "account",
    "partition": "queue",
    "n_workers": "nworkers",
    "nodes": "nworkers",
    "log_directory": "workdir",
    "shared_temp_directory": "workdir",
    "security": "tls",
    "protocol": "tls",
    "scheduler_options": "head_options",
    "shebang": "template",
    "death_timeout": "grace",
    "local_directory": 'env={{"DASK_TEMPORARY_DIRECTORY": ...}}',
    "worker_extra_args": "env, with Dask's DASK_* variables,",
    "nanny": "processes (every worker has a Nanny)",
}


def line(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise InvalidRequest(f"must be text, not {value!r}")
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if re.search(r"[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]", text):
        raise InvalidRequest(f"{text!r} holds a newline or another control character")
    if not text.strip():
        raise InvalidRequest("must not be empty")
    return text


def whole(minimum: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()) or int(str(value)) < minimum:
            raise InvalidRequest(f"must be a whole number of at least {minimum}, not {value!r}")
        return int(str(value))

    return parse


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InvalidRequest(f"must be true or false, not {value!r}")
    return word in ("true", "yes", "on", "1")


def _one_of(*choices: str) -> Parser:
    def parse(value: object) -> object:
        if value not in choices:
            hint = did_you_mean(str(value), choices)
            raise InvalidRequest(f"{value!r} is not one of {', '.join(choices)}{hint}")
        return value

    return parse


def _optional(parse: Parser) -> Parser:
    return lambda value: None if value is None else parse(value)


def _items(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _ladder(parse: Parser) -> Parser:
    def parse_each(value: object) -> tuple[Any, ...]:
        if not _items(value):
            raise InvalidRequest("needs at least one value")
        return tuple(parse(item) for item in _items(value))

    return parse_each


def _texts(value: object) -> tuple[str, ...]:
    texts = tuple(item for item in _items(value) if item is not None)
    for text in texts:
        if not isinstance(text, str) or re.search(r"[\x00\ud800-\udfff]", text):
            raise InvalidRequest(f"must be text or a list of texts, not {text!r}")
    return tuple(text.replace("\r\n", "\n") for text in texts if text.strip())


def _lines(value: object) -> tuple[str, ...]:
    parts = [part.replace("\t", " ").strip() for text in _texts(value) for part in text.split("\n")]
    return tuple(line(part) for part in parts if part)


def _labels(value: object) -> tuple[str, ...]:
    return tuple(line(item) for item in _items(value) if item is not None)


def _command(value: object) -> tuple[str, ...]:
    import shlex

    try:
        return tuple(shlex.split(line(value))) if isinstance(value, str) else _labels(value)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def _processes(value: object) -> int | str:
    if isinstance(value, str) and not value.strip().isdigit():
        return str(_one_of("auto")(value))
    return whole(1)(value)


def _never_or_duration(value: object) -> float | None:
    return None if str(value).lower() in ("none", "never") else units.parse_duration(value)


def _mapping(value: object) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InvalidRequest(f"must be a mapping, not {value!r}")
    return dict(value or {})


def _environment(value: object) -> dict[str, str]:
    variables = _mapping(value)
    for name, text in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise InvalidRequest(f"{name!r} is not the name of a variable")
        if not isinstance(text, str | int | float | os.PathLike) or "\0" in str(text):
            raise InvalidRequest(f"{name} must be text, not {text!r}")
    return {name: str(text) for name, text in variables.items()}


def _template(value: object) -> str:
    """A template's text, given as such or as a file, so that later jobs do not need the file."""
    if isinstance(value, str) and ("{%" in value or "\n" in value):
        return value
    try:
        with open(os.path.expanduser(line(value)), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"cannot be read: {error}") from None


#: One value per attempt.
LADDERS: dict[str, Parser] = {
    "cpus_per_task": _ladder(_optional(whole(1))),
    "memory": _ladder(_optional(units.parse_memory)),
    "walltime": _ladder(units.parse_walltime),
    "queue": _ladder(_optional(line)),
    "gpus": _ladder(_optional(whole(0))),
    "tasks_max": _ladder(_optional(whole(1))),
}
#: What a pool can set for itself. `extra` is typed as `<system>_extra`.
GROUP_OPTIONS: dict[str, Parser] = {
    **LADDERS,
    "account": _optional(line),
    "nworkers": whole(0),
    "processes": _processes,
    "extra": _lines,
    "skip_directives": _lines,
    "job_extra": _texts,
    "exclusive": _optional(_flag),
    "interface": _optional(line),
    "python": _optional(line),
    "launcher": _command,
    "template": _optional(_template),
    "env": _environment,
    "max_retries": _optional(whole(0)),
}
HEAD_OPTIONS = {
    key: parse
    for key, parse in GROUP_OPTIONS.items()
    if key not in ("nworkers", "processes", "launcher", "max_retries", "tasks_max")
}
CLUSTER_OPTIONS: dict[str, Parser] = {
    **GROUP_OPTIONS,
    "name": line,
    "tags": _labels,
    "workdir": _optional(line),
    "after": _labels,
    "reuse": _flag,
    "submit": _flag,
    "tls": _flag,
    "grace": _never_or_duration,
    "idle_timeout": _never_or_duration,
    "head": _optional(_one_of("shared", "job", "here")),
    "head_options": _mapping,
    "pools": _mapping,
}


def _unknown(key: str, keywords: Iterable[str], system: str) -> str:
    if key in _FROM_DASK_JOBQUEUE:
        ours = _FROM_DASK_JOBQUEUE[key].format(system=system)
        return f"{key} is not our keyword: use {ours} instead"
    if key in CLUSTER_OPTIONS and key != "extra":
        return f"{key} cannot be set here, only for the whole cluster"
    if key.endswith("extra") and not key.startswith("j"):
        return f"unknown keyword {key} on {system}; did you mean {system}_extra?"
    return f"unknown keyword {key}{did_you_mean(key, keywords)}"


def parse(
    given: Mapping[Any, Any], parsers: Mapping[str, Parser], system: str, path: tuple[str, ...] = ()
) -> dict[str, Any]:
    keywords = {f"{system}_extra" if name == "extra" else name: name for name in parsers}
    parsed = {}
    for typed, value in given.items():
        key = str(typed).replace("-", "_")
        place = (*path, key)
        if key not in keywords:
            where = f"{'.'.join(path)}: " if path else ""
            raise InvalidOption(where + _unknown(key, keywords, system), place)
        try:
            parsed[keywords[key]] = parsers[keywords[key]](value)
        except InvalidRequest as error:
            raise InvalidOption(f"{'.'.join(place)}: {error}", place) from None
    return parsed
