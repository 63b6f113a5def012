"""Checks each value that a user can give. Text is accepted for every type, since
specs and the command line have nothing else."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..base import units
from ..errors import InvalidRequest, did_you_mean

Parser = Callable[[Any], Any]

MAX_ITEMS = 1000
MAX_TEMPLATE_BYTES = 256 * 1024
VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([^}]+)\})", re.ASCII)


def line(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Integral | os.PathLike):
        raise InvalidRequest(f"must be text, not {value!r}")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if re.search(r"[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]", text):
        raise InvalidRequest(f"{text!r} holds a newline or another control character")
    if not text.strip():
        raise InvalidRequest("must not be empty")
    return text


def _variable(match: re.Match[str]) -> str:
    value = os.environ.get(match[1] or match[2])
    if value:
        return value
    rest_of_name = match.string[match.end() :].partition("/")[0]
    if os.path.lexists(match.string[: match.end()] + rest_of_name):
        return match[0]  # a file or folder that really has this name
    raise InvalidRequest(f"{match[0]} is not set on this host, so {match.string} is no path")


def path(value: object) -> str:
    """Return the path with ~ and this process's variables expanded, as a shell would."""
    return line(os.path.expanduser(VARIABLE.sub(_variable, line(value))))


def whole(minimum: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        match = re.fullmatch(r"\+?([0-9]+(?:_[0-9]{3})*)(?:\.0{0,2})?", str(value).strip())
        if match and len(match[1].replace("_", "")) > 9:
            raise InvalidRequest("must be less than a billion")
        if not match or int(match[1]) < minimum:  # 1.000 may be one, or a thousand
            raise InvalidRequest(f"must be a whole number of at least {minimum}, not {value!r}")
        return int(match[1])

    return parse


def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InvalidRequest(f"must be true or false, not {value!r}")
    return word in ("true", "yes", "on", "1")


def one_of(*choices: str) -> Parser:
    def parse(value: object) -> object:
        if not isinstance(value, str) or value.lower() not in choices:
            hint = did_you_mean(str(value), choices)
            raise InvalidRequest(f"{value!r} is not one of {', '.join(choices)}{hint}")
        return value.lower()

    return parse


def optional(parse: Parser) -> Parser:
    return lambda value: None if value is None else parse(value)


def is_list(value: Any) -> bool:
    """Whether it is a list, or else a tuple, a set, a range or an array."""
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_scalar


def _items(value: Any, *, ordered: bool = True) -> list[Any]:
    if isinstance(value, Iterator):
        raise InvalidRequest("takes a list, not an iterator")
    if not is_list(value):
        return [value]
    if len(value) > MAX_ITEMS:
        raise InvalidRequest(f"takes at most {MAX_ITEMS} values")
    if not isinstance(value, set | frozenset):
        return list(value)
    if ordered and len(value) > 1:
        raise InvalidRequest("takes a list, not a set, because the order matters")
    return sorted(value, key=str)


class Ladder(NamedTuple):
    """Parses one value for each attempt."""

    parse: Parser

    def __call__(self, value: object) -> tuple[Any, ...]:
        rungs = tuple(map(self.parse, _items(value)))
        if not rungs:
            raise InvalidRequest("needs at least one value")
        # Any list asks for retries, and its last value repeats.
        return rungs * 2 if len(rungs) == 1 and is_list(value) else rungs


def _texts(value: object, *, ordered: bool = True) -> tuple[str, ...]:
    texts = tuple(item for item in _items(value, ordered=ordered) if item is not None)
    for text in texts:
        if isinstance(text, Mapping):
            raise InvalidRequest(f"must be text, not {text!r}; in YAML, quote a line with ': '")
        if not isinstance(text, str) or re.search(r"[\x00\ud800-\udfff]", text):
            raise InvalidRequest(f"must be text or a list of texts, not {text!r}")
    return tuple(text.replace("\r\n", "\n") for text in texts if text.strip())


def shell_lines(value: object) -> tuple[str, ...]:
    texts = _texts(value)
    if texts and re.match(r"\s*(#\S+ +)?--?[A-Za-z]", texts[0]):
        # As dask-jobqueue's keyword of this name once took.
        raise InvalidRequest(
            f"takes shell lines, and {texts[0]!r} is a directive; those go in the batch system's "
            "own keyword, such as slurm_extra"
        )
    return texts


def lines(value: object) -> tuple[str, ...]:
    texts = _texts(value, ordered=False)
    parts = [part.replace("\t", " ").strip() for text in texts for part in text.split("\n")]
    return tuple(line(part) for part in parts if part)


def labels(value: object) -> tuple[str, ...]:
    return tuple(line(item) for item in _items(value, ordered=False) if item is not None)


def modules(value: object) -> tuple[str, ...] | None:
    """Return the names of modules. A yes gives None, the default choice, and a no gives none."""
    with suppress(InvalidRequest):
        return None if flag(value) else ()
    names = tuple(name for text in _texts(value) for name in text.replace(",", " ").split())
    for name in names:
        if not all(map(str.isidentifier, name.split("."))):
            raise InvalidRequest(f"takes the names of modules, and {name!r} is none")
    return names


def command(value: object) -> tuple[str, ...]:
    import shlex

    try:
        return tuple(shlex.split(line(value))) if isinstance(value, str) else labels(value)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def python(value: object) -> str:
    """Return a path or a command, as one text that `GroupRequest.python_command` reads."""
    import shlex

    if not is_list(value) and os.path.exists(path(value)):
        return path(value)
    words = [path(word) for word in command(value)]
    if not words:
        raise InvalidRequest("must not be empty")
    return shlex.join(words)


def gpus(value: object) -> int | tuple[str, int]:
    """Return a number, or a type and a number."""
    if not isinstance(value, str) or not re.search(r"[A-Za-z:]", value):
        return whole(0)(value)
    match = re.fullmatch(r"\s*(?:gpu:)?(?:(\w[\w.+-]*) *: *)?([0-9]+)\s*", value, re.A)
    if not match:
        raise InvalidRequest(f'{value!r} is not a number, or a type and a number such as "a100:4"')
    gpu_type, number = match.groups()
    if gpu_type:
        return gpu_type, whole(1)(number)
    return whole(0)(number)


def processes(value: object) -> int | str:
    if isinstance(value, str) and value.strip().isalpha():
        return str(one_of("auto")(value))
    return whole(1)(value)


def never_or_duration(value: object) -> float | None:
    return None if str(value).lower() in ("none", "never") else units.parse_duration(value)


def mapping(value: object) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InvalidRequest(f"must be a mapping, not {value!r}")
    return dict(value or {})


def environment(value: object) -> dict[str, str]:
    variables = mapping(value)
    for name, text in variables.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise InvalidRequest(f"{name!r} is not the name of a variable")
        if not isinstance(text, str | Real | os.PathLike) or "\0" in str(text):
            raise InvalidRequest(f"{name} must be text, not {text!r}")
    return {name: str(text) for name, text in variables.items()}


def is_template_text(value: object) -> bool:
    return isinstance(value, str) and ("{%" in value or "\n" in value)


def template(value: object) -> str:
    """Return a template's text, given as such or as a file, so that later jobs need no file."""
    if is_template_text(value):
        return str(value).replace("\r\n", "\n")
    place = path(value)
    try:
        if os.path.getsize(place) > MAX_TEMPLATE_BYTES or not os.path.isfile(place):
            raise InvalidRequest(f"{place} is not a file of up to {MAX_TEMPLATE_BYTES // 1024} KiB")
        with open(place, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"cannot be read: {error}") from None
