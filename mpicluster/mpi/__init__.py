"""MPI programs and functions as Dask tasks. Outside a cluster they run on this machine."""

import errno
import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..base import call_text
from ..errors import InvalidRequest
from ..net import needs

if TYPE_CHECKING:
    from dask.array import Array

__all__ = ["function", "map_blocks", "run"]

_T = TypeVar("_T")
_Word = str | os.PathLike[str]

_Memory = str | Sequence[str] | None
_Timeout = float | str | Sequence[float | str] | None
_LAUNCHERS = ("mpirun", "mpiexec", "srun", "aprun", "jsrun", "ibrun", "orterun", "prterun")

# The rest is imported on first use: the modules that ranks run import this one too.


def run(
    argv: Sequence[_Word],
    *,
    ranks: int,
    nodes: int | None = None,
    threads: int = 1,
    gpus: float = 0,
    memory: _Memory = None,
    cwd: _Word | None = None,
    env: Mapping[str, str] | None = None,
    stdin: _Word | None = None,
    stdout: _Word | None = None,
    stderr: _Word | None = None,
    timeout: _Timeout = None,
    check: bool = True,
) -> "subprocess.CompletedProcess[str]":
    """Run a program on so many ranks, and return once all have ended.

    Args:
        argv: The program and its arguments, without `mpirun` or `srun`.
        ranks: The size of `COMM_WORLD`. With 1, the program need not use MPI.
        nodes: Spread the ranks evenly over so many. By default they take as few as have room.
        threads: Cores for each rank. `OMP_NUM_THREADS` and its like are set to it.
        gpus: For each rank, which then sees only its own. It may be a part of one, as 0.5.
        memory: As `"60G"`, for all ranks together. If they pass that, they are ended, and with a
            list they run again with the next value.
        cwd: The folder to run in, which must exist.
        env: Variables to add.
        stdin: A file for the first rank to read. It and the next two are relative to `cwd`.
        stdout: A file to write instead of the task's log. The result's `stdout` is then None.
        stderr: Likewise. It may be the same file.
        timeout: Seconds, or a time such as `"2h"`, from the ranks' start. It takes a list too.
        check: Raise unless every rank has ended well.

    Raises:
        subprocess.CalledProcessError: With `check`. It names the rank, and shows the last lines.
        subprocess.TimeoutExpired: It has passed its last `timeout`.
        AttemptsExhausted: It has passed its last `memory`.
        InvalidRequest: For a wrong value, or if no job could ever hold it.
        FileNotFoundError: The program, `cwd` or `stdin` is not there.

    Example:
        >>> future = client.submit(mpi.run, ["./model", "in.nml"], ranks=8, cwd="member-1")
        >>> print(future.result().stdout)
    """
    from ..checkpoints import tracing
    from ..hosting import calls, programs

    shape = needs.Shape.checked(ranks, nodes, threads, gpus, memory, timeout)
    words, folder = _words(argv), os.path.abspath(cwd or ".")
    added = programs.additions(_variables(env or {}))
    whole = os.environ | added
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "cwd: there is no such folder", folder)
    if not (path := programs.executable(words[0], folder, whole)):
        place = folder if "/" in words[0] else "the PATH"
        raise FileNotFoundError(errno.ENOENT, f"There is no such executable in {place}", words[0])
    # Opened here, so that an error is plain, and `checkpoint` sees the files.
    within, streams = os.fspath(cwd or ""), {1: stdout, 2: stderr}
    paths = {n: os.path.join(within, _text(name)) for n, name in streams.items() if name}
    source = os.path.join(within, _text(stdin)) if stdin else os.devnull
    if stdin:
        open(source, "rb").close()
    for target in paths.values():
        if os.path.realpath(target) == os.path.realpath(source) != os.devnull:
            raise InvalidRequest(f"stdin: {source} would be emptied, as it is an output too")
        open(target, "wb").close()

    tracing.note_launch(words, within, whole)
    with tracing.traced(None):
        linked = programs.linked_mpi(words, folder, whole)
    program = programs.Program(
        name=call_text.of_command(words, cwd),
        kind=call_text.program_of(words),
        path=path,
        argv=words,
        cwd=folder,
        env=added,
        stdin=os.path.abspath(source),
        uses_mpi=linked is not None,
        mpi=linked,
    )
    return calls.run(shape, program, {n: os.path.abspath(p) for n, p in paths.items()}, check)


setattr(run, needs.SHAPE, needs.IN_KEYWORDS)
setattr(run, call_text.RUNS_COMMAND, True)


def function(
    f: Callable[..., _T],
    *,
    ranks: int,
    nodes: int | None = None,
    threads: int = 1,
    gpus: float = 0,
    memory: _Memory = None,
    timeout: _Timeout = None,
) -> Callable[..., list[_T]]:
    """Return a callable that runs `f` on every rank of a `COMM_WORLD` of its own.

    All ranks get the same arguments, and the results come as a list by rank. The keywords are
    those of `run`.

    Raises:
        InvalidRequest: For a wrong value; or at a call, if no job could ever hold it.
        ClusterError: At a call in which a rank has crashed or aborted. What `f` raises is raised
            as it is, with the attribute `rank`.
        ClusterTimeout: At a call that has passed its last `timeout`.
        AttemptsExhausted: At a call that has passed its last `memory`.

    Example:
        >>> def total(numbers):
        ...     from mpi4py.MPI import COMM_WORLD as world
        ...     return world.allreduce(sum(numbers[world.rank :: world.size]))
        >>> client.submit(mpi.function(total, ranks=2), range(100)).result()
        [4950, 4950]
    """
    from ..hosting.functions import Function

    return Function(f, needs.Shape.checked(ranks, nodes, threads, gpus, memory, timeout))


def map_blocks(
    f: Callable[[Any], Any], array: "Array", *, dtype: Any = None, threads: int = 1
) -> "Array":
    """Return a lazy array of `f(block)`, with one rank for each block and the same chunks.

    Args:
        f: It may use any collective, and returns an array of its block's shape.
        array: A Dask array. Its blocks have their ranks in C order.
        dtype: The result's, if it differs.
        threads: Cores for each rank.

    Raises:
        InvalidRequest: It is no Dask array; or when it is computed, no job has so many cores.

    Example:
        >>> spectrum = mpi.map_blocks(parallel_fft, field, dtype=complex).compute()
    """
    from .arrays import map_blocks

    return map_blocks(f, array, dtype, threads)


def _text(value: object) -> str:
    text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    if "\0" in text:
        raise InvalidRequest(f"{text!r} holds a null character, which no program can be given")
    return text


def _words(argv: Any) -> list[str]:
    if isinstance(argv, str | bytes | os.PathLike) or not argv:
        raise InvalidRequest(f'argv: {argv!r} is not a list of words, as in ["./model", "in.nml"]')
    words = list(map(_text, argv))
    if (launcher := os.path.basename(words[0]).partition(".")[0]) in _LAUNCHERS:
        raise InvalidRequest(
            f"argv: leave out {launcher} and its options, as each rank would start a world of its "
            'own. Write mpi.run(["./model", "in.nml"], ranks=2) for `mpirun -n 2 ./model in.nml`.'
        )
    return words


def _variables(env: Mapping[Any, object]) -> dict[str, str]:
    for name in env:
        if not (isinstance(name, str) and re.fullmatch(r"[^=\s\0]+", name)):
            raise InvalidRequest(f"env: {name!r} is not the name of a variable")
    return {name: _text(value) for name, value in env.items()}
