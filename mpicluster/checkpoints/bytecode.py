"""Reads what a function's code does and which names it uses. Its source would not do: that may have
been edited since the import, and a notebook's never reaches the workers."""

import dis
import hashlib
import re
from bisect import bisect_left
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from . import variables

_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
#: These come and go with the layout of the lines.
_PADDING = frozenset(["NOP", "EXTENDED_ARG"])
_CLASS_NOTES = frozenset(["__doc__", "__firstlineno__"])
_GLOBAL_LOADS = frozenset(["LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"])
_ATTRIBUTE_LOADS = frozenset(["LOAD_ATTR", "LOAD_METHOD"])
_VARIABLES = frozenset([*dis.haslocal, *dis.hasfree])
_FLAGS = {
    bit: name
    for bit, name in dis.COMPILER_FLAG_NAMES.items()
    if name in ("VARARGS", "VARKEYWORDS", "GENERATOR", "COROUTINE", "ASYNC_GENERATOR")
}
_READ_BY_C = (".nc", ".nc4", ".h5", ".hdf5", ".hdf", ".parquet", ".pq", ".tif", ".tiff", ".grib")
#: The attributes that are read of a name, as ("grid", "load") in `tools.grid.load`.
Path = tuple[str, ...]


class Import(NamedTuple):
    module: str
    level: int
    #: What `from` takes of it; or else the variable that holds the package, if any does.
    names: tuple[str, ...]
    variable: str | None


class Code(NamedTuple):
    """A function's code, with that of the functions and classes inside it."""

    digest: bytes
    #: Global names, and local or enclosed ones, each with the paths that are read of it.
    globals: dict[str, set[Path]]
    variables: dict[str, set[Path]]
    imports: list[Import]
    #: All its names and attributes.
    names: set[str]
    #: Its literal paths of files that C libraries read, where Python does not see it.
    data_files: set[str]
    #: The words in its literals, any of which may name a variable of the environment.
    identifiers: set[str]


@lru_cache(maxsize=4096)
def read(code: CodeType) -> Code:
    found = Code(b"", {}, {}, [], names=set(), data_files=set(), identifiers=set())
    text = repr(_read_into(found, code))
    return found._replace(digest=hashlib.sha256(text.encode()).digest())


def _steps(code: CodeType) -> list[dis.Instruction]:
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval in _CLASS_NOTES:
            steps.pop()
        elif step.opname not in _PADDING:
            steps.append(step)
    return steps


def _read_into(found: Code, code: CodeType) -> object:
    """Returns what the code does, free of positions: a docstring moves every constant."""
    steps = _steps(code)
    offsets = [step.offset for step in steps]
    found.names.update(code.co_names)
    actions: list[object] = []
    for place, step in enumerate(steps):
        _note_use(found, steps, place)
        if isinstance(step.argval, CodeType):
            operand = _read_into(found, step.argval)
        elif step.opcode in _JUMPS:
            operand = bisect_left(offsets, step.argval)
        elif step.opcode in dis.hasconst:
            operand = _constant(code.co_consts[step.arg or 0])
            if isinstance(operand, str):
                _note_text(found, operand)
            found.identifiers.update(variables.in_literal(step.argval))
        else:
            operand = step.argval, step.argrepr
        actions.append((step.opname, operand))
    handlers = [
        [bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    kind = sorted(name for bit, name in _FLAGS.items() if code.co_flags & bit)
    return code.co_name, code.co_varnames, counts, kind, actions, handlers


def _constant(value: object) -> object:
    if isinstance(value, frozenset):  # whose order follows the hash seed
        return {"set": sorted(repr(_constant(item)) for item in value)}
    if isinstance(value, tuple):
        return [_constant(item) for item in value]
    return value


def _note_text(found: Code, text: str) -> None:
    if text.endswith(_READ_BY_C):
        found.data_files.add(text)
    for name in re.findall(r"(?<!\w)@(\w+)", text):  # as in pandas' query("x < @LIMIT")
        found.globals.setdefault(name, set()).add(())


def _note_use(found: Code, steps: list[dis.Instruction], place: int) -> None:
    step = steps[place]
    if step.opname == "IMPORT_NAME":
        level, names = steps[place - 2].argval, steps[place - 1].argval
        following = steps[place + 1]
        variable = following.argval if following.opname == "STORE_FAST" else None
        found.imports.append(Import(step.argval, level, names or (), variable))
        return
    if step.opname in _GLOBAL_LOADS:
        uses = found.globals
    elif step.opcode in _VARIABLES and "LOAD" in step.opname:
        uses = found.variables
    else:
        return
    # Newer Pythons load two variables in one step.
    *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
    for other in others:
        uses.setdefault(other, set()).add(())
    rest = (steps[later] for later in range(place + 1, len(steps)))
    attributes = takewhile(lambda later: later.opname in _ATTRIBUTE_LOADS, rest)
    uses.setdefault(name, set()).add(tuple(later.argval for later in attributes))
