"""How commands print: results to stdout, remarks to stderr, and no orders to a terminal."""

import codecs
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from ..base.call_text import one_line
from ..show import terminal


def say(line: str) -> None:
    click.echo(one_line(line))


def remark(line: str) -> None:
    click.echo(one_line(line), err=True)


class GrowingFile:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def new_bytes(self) -> Iterator[bytes]:
        """Yield what was added since the last call. The file need not exist yet."""
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            while data := file.read(2**20):
                self._offset += len(data)
                yield data


class LogPrinter:
    """Prints what programs wrote: as it is to a file or a pipe, and made inert to a terminal."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_line_open = False

    def write(self, data: bytes) -> None:
        if self._is_terminal:
            click.echo(terminal.inert_output(self._decoder.decode(data)), nl=False)
        else:
            click.echo(data, nl=False)
        self._is_line_open = not data.endswith(b"\n")

    def say(self, line: str) -> None:
        """Print a line of ours among the output."""
        if self._is_line_open:
            self.write(b"\n")
        say(line)

    def remark(self, line: str) -> None:
        """Print a line of ours beside the output."""
        if self._is_line_open and self._is_terminal:
            self.write(b"\n")
        remark(line)
