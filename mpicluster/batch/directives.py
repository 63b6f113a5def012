"""Reading and writing directives, as far as the batch systems do it alike."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise

from ..errors import InvalidOption, InvalidRequest


def words(keyword: str, directive: str, dashes: str = "", **lexing: str) -> list[str]:
    """Split it as a shell does, but for `lexing`.

    `dashes` are put before a first word that has none, as in skip_directives="mem".
    """
    lexer = shlex.shlex(directive, posix=True)
    vars(lexer).update(lexing, whitespace_split=True)
    try:
        found = list(lexer)
    except ValueError as error:
        raise InvalidOption.of(keyword, f"{directive!r}: {error}") from None
    if found and not found[0].startswith("-"):
        found[0] = dashes + found[0]
    return found


def long_settings(
    keyword: str, directive: str, same: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Yield options in GNU's style with their values, each under the name that `same` gives it."""
    for word, following in pairwise([*words(keyword, directive, "--"), ""]):
        match = re.fullmatch(r"--([\w-]+)=?(.*)", word) or re.fullmatch(r"-(\w)=?(.*)", word)
        if match:
            name, value = match.groups()
            yield same.get(name, name), value or following


def split_options(directive: str) -> list[str]:
    """Return each option with its value, as typed. A list, `-l a=1,b=2`, counts as several."""
    options: list[str] = []
    for word in re.findall(r"""(?:"[^"]*"|'[^']*'|\\.|\S)+""", directive):
        if word.startswith("#"):
            break
        if word.startswith("-") or not options:
            options.append(word)
        else:
            options[-1] += f" {word}"
    parts = []
    for option in options:
        listed = re.fullmatch(r"""-l *([^"']*,[^"']*)""", option)
        if listed:
            parts += [f"-l {item.strip()}" for item in listed[1].split(",")]
        else:
            parts.append(option)
    return parts


def long_options(values: Iterable[tuple[str, object]], quote: Callable[[str], str]) -> list[str]:
    """Write options in GNU's style. True is a flag, and an empty value is left out."""
    lines = []
    for name, value in values:
        if value is True:
            lines.append(f"--{name}")
        elif value:
            lines.append(f"--{name}={quote(str(value))}")
    return lines


def checked_id(system: str, pattern: str, job_id: str) -> str:
    if not re.fullmatch(pattern, job_id):
        raise InvalidRequest(f"{job_id!r} is not {system} job id")
    return job_id


def seconds(text: str) -> int | None:
    """Read [[[D:]H:]M:]S, in which a field may be empty. None for a word such as INFINITY."""
    if not re.fullmatch(r"(?=.)[0-9]*(:[0-9]*){0,3}", text):
        return None
    fields = zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False)
    return sum(int(field or 0) * scale for field, scale in fields)


def integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]+", text) else None
