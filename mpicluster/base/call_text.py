"""A call as a person would know it, as `member(7)`: short, and on one line."""

import dataclasses
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Number
from pathlib import PurePath

LONGEST = 100
_LONGEST_VALUE, _ITEMS = 40, 6
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
#: The attribute of a function whose first argument is a command, by which its calls are known.
RUNS_COMMAND = "_runs_command"


class Verbatim(str):
    """Stands in a call as it is, without quotes."""


def one_line(text: str) -> str:
    """With nothing that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def shortened(text: str, length: int = LONGEST) -> str:
    """The end stays too, as it is where paths differ."""
    if len(text) <= length:
        return text
    start = length // 2
    return f"{text[:start]}…{text[start + 1 - length :]}"


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def of_call(name: str, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
    return one_line(shortened(f"{name}({_listed([('', value) for value in args], kwargs, 0)})"))


def runs_command(function: object) -> bool:
    """Whether it is one of ours whose first argument is a command."""
    return getattr(function, RUNS_COMMAND, None) is True


def _command(function: object, args: Sequence[object]) -> list[str] | None:
    if not (runs_command(function) or getattr(function, "__module__", None) == "subprocess"):
        return None
    if not (args and isinstance(words := args[0], list | tuple) and words):
        return None
    return [os.fspath(w) if isinstance(w, str | PurePath) else of_value(w) for w in words]


def _shell_line(argv: Sequence[str]) -> str | None:
    if len(argv) == 3 and os.path.basename(argv[0]) in ("sh", "bash") and argv[1] == "-c":
        return argv[2]
    return None


def of_command(argv: Sequence[str], cwd: object = None) -> str:
    """`lmp -in in.lj (in runs/m3)`."""
    place = ""
    if isinstance(cwd, str | PurePath):
        place = f" (in {shortened(str(cwd), _LONGEST_VALUE)})"
    return one_line(shortened(_shell_line(argv) or shlex.join(argv), LONGEST - len(place)) + place)


def of_function(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    if argv := _command(function, args):
        return of_command(argv, kwargs.get("cwd"))
    return of_call(name_of(function), args, kwargs)


def program_of(argv: Sequence[str]) -> str:
    words = (_shell_line(argv) or "").split(maxsplit=1) or argv
    return one_line(shortened(os.path.basename(words[0]), _LONGEST_VALUE))


def kind_of(function: object, args: Sequence[object]) -> str:
    """The name of the function, or of the program that it runs."""
    argv = _command(function, args)
    return program_of(argv) if argv else one_line(name_of(function))


def _listed(unnamed: list[tuple[str, object]], named: Mapping[str, object], depth: int) -> str:
    items = unnamed + [(f"{name}=", value) for name, value in islice(named.items(), _ITEMS + 1)]
    texts = [prefix + of_value(value, depth) for prefix, value in items[:_ITEMS]]
    if len(items) > _ITEMS:
        texts.append("…")
    return ", ".join(texts)


def of_value(value: object, depth: int = 0) -> str:
    """Never by a class's own `repr`, which may be slow, long or broken."""
    kind = type(value)
    if kind is Verbatim:
        return str(value)
    if isinstance(value, Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, str | PurePath):
        return repr(shortened(str(value), _LONGEST_VALUE))
    if isinstance(value, int) and value.bit_length() > 128:
        return "<int>"
    if value is None or isinstance(value, Number) or kind.__module__ == "datetime":
        return shortened(str(value), _LONGEST_VALUE)
    if depth < 2 and isinstance(value, list | tuple | set | frozenset) and kind in _BRACKETS:
        items: list[tuple[str, object]] = [("", item) for item in islice(value, _ITEMS + 1)]
        return _listed(items, {}, depth + 1).join(_BRACKETS[kind])
    if depth < 2 and isinstance(value, dict):
        pairs = islice(value.items(), _ITEMS + 1)
        return _listed([(f"{of_value(k, 2)}: ", v) for k, v in pairs], {}, depth + 1).join("{}")
    if depth < 2 and (names := _field_names(value)):
        fields = {name: getattr(value, name, None) for name in names}
        return f"{kind.__name__}({_listed([], fields, depth + 1)})"
    return f"<{kind.__name__}>"


def _field_names(value: object) -> Iterable[str]:
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value) if field.repr]  # type: ignore[arg-type]
    return getattr(type(value), "_fields", ()) if isinstance(value, tuple) else ()
