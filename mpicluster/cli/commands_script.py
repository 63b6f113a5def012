"""`run --commands`: a file of shell commands, each of which is one task."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import CalledProcessError, TimeoutExpired
from typing import Any

from .. import mpi
from ..base.call_text import RUNS_COMMAND, one_line
from ..base.units import count
from ..errors import ClusterFailed, InvalidRequest
from ..net.needs import SHAPE, Shape

#: Linux takes no longer argument.
_LONGEST_LINE = 2**17 - 1
#: Its number in the file, and its text.
Line = tuple[int, str]


def read(path: str) -> list[Line]:
    """Without blank lines and comments."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"{path} cannot be read as UTF-8 text: {error}") from None
    numbered = enumerate((line.strip() for line in text.split("\n")), 1)
    lines = [(number, line) for number, line in numbered if line and not line.startswith("#")]
    for number, line in lines:
        if problem := _problem(line):
            raise InvalidRequest(f"{path}, line {number}: {problem}. Nothing was submitted.")
    if not lines:
        raise InvalidRequest(f"{path} holds no command.")
    return lines


def _problem(line: str) -> str | None:
    if "\0" in line:
        return "it holds a null character, so the file is not UTF-8 text"
    if len(line.encode()) > _LONGEST_LINE:
        return "it is longer than a program's argument may be; put it in a script"
    if (len(line) - len(line.rstrip("\\"))) % 2:
        return "it ends in a backslash, but each command must be on one line"
    return None


def script(path: str, lines: Sequence[Line], needs: Mapping[str, Any]) -> str:
    """A program that holds the lines as they are now."""
    return f"{_opening(path)}{list(lines)!a},\n{dict(needs)!a}))\n"


def _opening(path: str) -> str:
    return f"from {__name__} import main\n\nraise SystemExit(main({os.path.abspath(path)!a},\n"


class Command:
    """Runs a line. What it asks for does not count for its checkpoint, so that can be raised."""

    __name__ = "line"

    def __init__(self, needs: Mapping[str, Any]) -> None:
        self._needs = {"ranks": 1, **needs}
        setattr(self, SHAPE, Shape.checked(**self._needs))
        setattr(self, RUNS_COMMAND, True)

    def __call__(self, argv: list[str], repeat: int) -> tuple[str, str]:
        """`repeat` tells equal lines apart, as each is to run."""
        done = mpi.run(argv, **self._needs)
        return done.stdout, done.stderr

    def _checkpointed_as(self) -> object:
        return ()


def is_of(script: str, path: str) -> bool:
    """Whether that program runs this file."""
    return script.startswith(_opening(path))


def main(path: str, lines: Sequence[Line], needs: Mapping[str, Any]) -> int:
    name, done, failed = Path(path).name, 0, []
    try:
        for number, problem in _run(path, lines, needs):
            if problem:
                failed.append(number)
                print(f"{name}, line {number}: {problem}", file=sys.stderr, flush=True)
            else:
                done += 1
    except ClusterFailed as error:
        left = count(len(lines) - done - len(failed), "line")
        print(f"{error}\n{name}: {left} did not finish. Run it again for those.", file=sys.stderr)
    if failed:
        listed = ", ".join(map(str, sorted(failed)[:50])) + (", ..." if len(failed) > 50 else "")
        summary = f"{len(failed)} of {count(len(lines), 'line')} failed: {listed}"
        print(f"{name}: {summary}", file=sys.stderr)
    return 0 if done == len(lines) else 1


def _run(
    path: str, lines: Sequence[Line], needs: Mapping[str, Any]
) -> Iterator[tuple[int, str | None]]:
    """Print each line's output as it ends, and yield its number, with what went wrong."""
    from distributed import Client, as_completed

    from ..checkpoints.checkpointing import checkpoint
    from ..engine.client_patches import fetching_for_others

    run, repeats = checkpoint(Command(needs), f"{path}.done"), Counter[str]()
    with Client() as client:
        # Or a drain, which ends the run before we can, would find no failure.
        fetching_for_others.add(client)
        numbers = {}
        for number, line in lines:
            repeats[line] += 1
            key = f"line-{number}"
            numbers[client.submit(run, ["bash", "-c", line], repeats[line], key=key)] = number, line
        for future in as_completed(list(numbers)):
            number, line = numbers.pop(future)
            try:
                stdout, stderr = future.result()
            except Exception as error:
                if isinstance(error, ClusterFailed) and future.cancelled():
                    raise
                yield number, _explained(line, error)
            else:
                print(stdout, end="", flush=True)
                print(stderr, end="", file=sys.stderr, flush=True)
                yield number, None
            future.release()


def _explained(line: str, error: Exception) -> str:
    from ..hosting.output import last_lines

    if isinstance(error, TimeoutExpired):
        said = last_lines(str(error.stdout or ""), str(error.stderr or ""))
        return f"{one_line(line)} timed out after {error.timeout:g} s{said}"
    return (
        str(error)
        if isinstance(error, CalledProcessError | ClusterFailed)
        else f"{one_line(line)}: {error}"
    )
