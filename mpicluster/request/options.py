"""Checks each keyword and value that a user can give. Text is accepted for every type, since
specs and the command line have nothing else."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from ..base import units
from ..base.errors import InvalidOption, InvalidRequest, did_you_mean
from . import foreign_keywords

Parser = Callable[[Any], Any]

MAX_ITEMS = 1000
MAX_TEMPLATE_BYTES = 256 * 1024


def line(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Integral | os.PathLike):
        raise InvalidRequest(f"must be text, not {value!r}")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if re.search(r"[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]", text):
        raise InvalidRequest(f"{text!r} holds a newline or another control character")
    if not text.strip():
        raise InvalidRequest("must not be empty")
    return text


def whole(minimum: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        match = re.fullmatch(r"\+?([0-9]+(?:_[0-9]{3})*)(?:\.0{0,2})?", str(value).strip())
        if match and len(match[1].replace("_", "")) > 9:
            raise InvalidRequest("must be less than a billion")
        if not match or int(match[1]) < minimum:  # 1.000 may be one, or a thousand
            raise InvalidRequest(f"must be a whole number of at least {minimum}, not {value!r}")
        return int(match[1])

    return parse


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InvalidRequest(f"must be true or false, not {value!r}")
    return word in ("true", "yes", "on", "1")


def _one_of(*choices: str) -> Parser:
    def parse(value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            hint = did_you_mean(str(value), choices)
            raise InvalidRequest(f"{value!r} is not one of {', '.join(choices)}{hint}")
        return str(value)

    return parse


def _optional(parse: Parser) -> Parser:
    return lambda value: None if value is None else parse(value)


def is_list(value: Any) -> bool:
    """Also a tuple, a set, a range or an array."""
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_scalar


def _items(value: Any, *, ordered: bool = True) -> list[Any]:
    if isinstance(value, Iterator):
        raise InvalidRequest("takes a list, not an iterator")
    if not is_list(value):
        return [value]
    if len(value) > MAX_ITEMS:
        raise InvalidRequest(f"takes at most {MAX_ITEMS} values")
    if ordered and isinstance(value, set | frozenset) and len(value) > 1:
        raise InvalidRequest("takes a list, not a set, because the order matters")
    return sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)


def _ladder(parse: Parser) -> Parser:
    def parse_each(value: object) -> tuple[Any, ...]:
        rungs = tuple(map(parse, _items(value)))
        if not rungs:
            raise InvalidRequest("needs at least one value")
        # Any list asks for retries, and its last value repeats.
        return rungs * 2 if len(rungs) == 1 and is_list(value) else rungs

    return parse_each


def _texts(value: object, *, ordered: bool = True) -> tuple[str, ...]:
    texts = tuple(item for item in _items(value, ordered=ordered) if item is not None)
    for text in texts:
        if isinstance(text, Mapping):
            raise InvalidRequest(f"must be text, not {text!r}; in YAML, quote a line with ': '")
        if not isinstance(text, str) or re.search(r"[\x00\ud800-\udfff]", text):
            raise InvalidRequest(f"must be text or a list of texts, not {text!r}")
    return tuple(text.replace("\r\n", "\n") for text in texts if text.strip())


def _shell_lines(value: object) -> tuple[str, ...]:
    texts = _texts(value)
    if texts and re.match(r"\s*(#\S+ +)?--?[A-Za-z]", texts[0]):
        # As dask-jobqueue's keyword of this name once took.
        raise InvalidRequest(
            f"takes shell lines, and {texts[0]!r} is a directive; those go in the batch system's "
            "own keyword, such as slurm_extra"
        )
    return texts


def _lines(value: object) -> tuple[str, ...]:
    texts = _texts(value, ordered=False)
    parts = [part.replace("\t", " ").strip() for text in texts for part in text.split("\n")]
    return tuple(line(part) for part in parts if part)


def _labels(value: object) -> tuple[str, ...]:
    return tuple(line(item) for item in _items(value, ordered=False) if item is not None)


def _command(value: object) -> tuple[str, ...]:
    import shlex

    try:
        return tuple(shlex.split(line(value))) if isinstance(value, str) else _labels(value)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def _processes(value: object) -> int | str:
    if isinstance(value, str) and value.strip().isalpha():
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
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise InvalidRequest(f"{name!r} is not the name of a variable")
        if not isinstance(text, str | Real | os.PathLike) or "\0" in str(text):
            raise InvalidRequest(f"{name} must be text, not {text!r}")
    return {name: str(text) for name, text in variables.items()}


def is_template_text(value: object) -> bool:
    return isinstance(value, str) and ("{%" in value or "\n" in value)


def _template(value: object) -> str:
    """A template's text, given as such or as a file, so that later jobs do not need the file."""
    if is_template_text(value):
        return str(value).replace("\r\n", "\n")
    path = os.path.expanduser(line(value))
    try:
        if os.path.getsize(path) > MAX_TEMPLATE_BYTES or not os.path.isfile(path):
            raise InvalidRequest(f"{path} is not a file of up to {MAX_TEMPLATE_BYTES // 1024} KiB")
        with open(path, encoding="utf-8-sig") as file:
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
    "job_extra": _shell_lines,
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
#: None means nothing for these, so it leaves them at their default.
_NEVER_NONE = {"walltime", "nworkers", "processes", "name", "reuse", "submit", "tls"}


def _unknown(key: str, keywords: Iterable[str], system: str) -> str:
    from ..batch import names

    if advice := foreign_keywords.advice(key, system):
        return f"{key} is not our keyword: {advice}"
    if key in CLUSTER_OPTIONS and key != "extra":
        scope = "workers" if key in GROUP_OPTIONS else "the whole cluster"
        return f"{key} cannot be set here, only for {scope}"
    if (other := key.removesuffix("_extra")) in names() and other != key:
        return f"{key} is for system {other}, and this is {system}, which has {system}_extra"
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
        if value is None and key in _NEVER_NONE:
            continue
        try:
            parsed[keywords[key]] = parsers[keywords[key]](value)
        except (ValueError, OverflowError) as error:  # Python's own, for a number beyond printing
            raise InvalidOption(f"{'.'.join(place)}: {error}", place) from None
    return parsed
