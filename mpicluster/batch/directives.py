"""Reading and writing directives, as far as the batch systems do it alike."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise

from ..errors import InvalidRequest


def words(keyword: str, directive: str, dashes: str = "", **lexing: str) -> list[str]:
    """As a shell splits it, but for `lexing`. `dashes` make an option of skip_directives="mem"."""
    lexer = shlex.shlex(directive, posix=True)
    vars(lexer).update(lexing, whitespace_split=True)
    try:
        found = list(lexer)
    except ValueError as error:
        raise InvalidRequest(f"{keyword}: {directive!r}: {error}") from None
    return [dashes + found[0], *found[1:]] if found and found[0][:1] != "-" else found


def long_settings(
    keyword: str, directive: str, same: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Options in GNU's style with their values, each under the name that `same` gives it."""
    for word, following in pairwise([*words(keyword, directive, "--"), ""]):
        if match := re.fullmatch(r"--([\w-]+)=?(.*)|-(\w)=?(.*)", word):
            name = match[1] or match[3]
            yield same.get(name, name), match[2] or match[4] or following


def split_options(directive: str) -> list[str]:
    """Each option with its value, as it was typed. A list, `-l a=1,b=2`, counts as several."""
    options: list[str] = []
    for word in re.findall(r"""(?:"[^"]*"|'[^']*'|\\.|\S)+""", directive):
        if word.startswith("#"):
            break
        options += [word] if word.startswith("-") or not options else [f"{options.pop()} {word}"]
    parts = []
    for option in options:
        is_list = re.fullmatch(r"""-l *([^"']*,[^"']*)""", option)
        parts += [f"-l {item.strip()}" for item in is_list[1].split(",")] if is_list else [option]
    return parts


def long_options(values: Iterable[tuple[str, object]], quote: Callable[[str], str]) -> list[str]:
    return [f"--{k}" if v is True else f"--{k}={quote(str(v))}" for k, v in values if v]


def present(*lines: object) -> list[str]:
    """Leaves out those whose condition failed, as in `job.queue and f"-q {job.queue}"`."""
    return [line for line in lines if isinstance(line, str) and line]


def checked_id(system: str, pattern: str, job_id: str) -> str:
    if not re.fullmatch(pattern, job_id):
        raise InvalidRequest(f"{job_id!r} is not {system} job id")
    return job_id


def seconds(text: str) -> int | None:
    """[[[D:]H:]M:]S, in which a field may be empty. None for a word such as INFINITY."""
    if not re.fullmatch(r"(?=.)[0-9]*(:[0-9]*){0,3}", text):
        return None
    fields = zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False)
    return sum(int(field or 0) * scale for field, scale in fields)


def integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]+", text) else None
