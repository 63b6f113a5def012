"""MPI programs and functions as Dask tasks. Outside a cluster they run on this machine."""

import errno
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.call_text import RUNS_COMMAND
from ..base.units import parse_timeout
from ..errors import InvalidRequest
from ..net import needs

if TYPE_CHECKING:
    from dask.array import Array

__all__ = ["function", "map_blocks", "run"]

_T = TypeVar("_T")
_Word = str | os.PathLike[str]

# The rest is imported on first use: every rank imports this package, and needs none of it.


def run(
    argv: Sequence[_Word],
    *,
    ranks: int,
    nodes: int | None = None,
    threads: int = 1,
    gpus: int = 0,
    cwd: _Word | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | str | None = None,
    check: bool = True,
) -> "subprocess.CompletedProcess[str]":
    """Run a program on so many ranks, each with `threads` cores and `gpus` GPUs.

    `env` adds to the environment, and `timeout` counts from the launch. With `check`, a status
    other than zero raises `subprocess.CalledProcessError`.
    """
    from ..checkpoints import tracing
    from . import calls, launching, worlds

    shape, seconds = (
        needs.Shape.checked(ranks, nodes, threads, gpus),
        _seconds(timeout),
    )
    if isinstance(argv, str | bytes | os.PathLike) or not argv:
        raise InvalidRequest(f'argv: {argv!r} is not a list of words, as in ["./model", "in.nml"]')
    words, folder = list(map(_text, argv)), os.path.abspath(cwd or ".")
    added = {name: _text(value) for name, value in (env or {}).items()}
    for name in added:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise InvalidRequest(f"env: {name!r} is not the name of a variable")
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "cwd: there is no such folder", folder)
    if not launching.executable(words[0], folder, os.environ | added):
        place = folder if "/" in words[0] else "the PATH"
        raise FileNotFoundError(errno.ENOENT, f"There is no such executable in {place}", words[0])

    tracing.note_launch(words, os.fspath(cwd or ""), os.environ | added)
    ending = calls.run(shape, worlds.Program(words, folder, added), seconds, check)
    return subprocess.CompletedProcess(words, ending.status, ending.stdout, ending.stderr)


setattr(run, needs.SHAPE, needs.IN_KEYWORDS)
setattr(run, RUNS_COMMAND, True)


def function(
    f: Callable[..., _T],
    *,
    ranks: int,
    nodes: int | None = None,
    threads: int = 1,
    gpus: int = 0,
    timeout: float | str | None = None,
) -> Callable[..., list[_T]]:
    """A callable that runs `f` on every rank of a `COMM_WORLD` of its own, with the same arguments,
    and returns the results by rank."""
    from .functions import Function

    return Function(f, needs.Shape.checked(ranks, nodes, threads, gpus), _seconds(timeout))


def map_blocks(
    f: Callable[[Any], Any], array: "Array", *, dtype: Any = None, threads: int = 1
) -> "Array":
    """A lazy array of `f(block)`, with the same chunks. There is one rank for each block, in the
    blocks' C order, and `f` may use any collective. `dtype` is the result's, if it differs."""
    from .arrays import map_blocks

    return map_blocks(f, array, dtype, threads)


def _text(value: object) -> str:
    text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    if "\0" in text:
        raise InvalidRequest(f"{text!r} holds a null character, which no program can be given")
    return text


def _seconds(timeout: object) -> float:
    try:
        seconds = parse_timeout(timeout)
    except ValueError as error:
        raise InvalidRequest(f"timeout: {error}") from None
    if seconds <= 0:
        raise InvalidRequest(f"timeout: {timeout!r} leaves no time; None is no limit")
    return seconds
