"""Shows a wait on stderr: one line that is rewritten, or in a log file a line for each change."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, TextIO

from ..base.notices import go_to_stderr, logger
from ..base.units import format_clock
from ..jobs.snapshot import Info
from . import display

#: A notebook that is run unattended stores every update, so later ones come once a minute.
NOTEBOOK_SECONDS = 600
#: Held by the wait that has the line. Those in other threads print plain lines above it.
_turn = threading.Lock()


def _is_notebook(stream: TextIO) -> bool:
    return any(kind.__module__.startswith("ipykernel.") for kind in type(stream).__mro__)


def _is_terminal(stream: TextIO) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return os.isatty(stream.fileno()) and os.environ.get("TERM") != "dumb"
    return False


class _Line:
    """Stands in for stderr, so as to make way for what others print, such as a retry's notice."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.is_in_notebook = stream, _is_notebook(stream)
        self._shown = ""
        self._is_mid_line = False
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _overwrite(self, text: str) -> None:
        if self.is_in_notebook:  # which knows no code for erasing
            self.stream.write(f"\r{text.ljust(len(self._shown))}")
        else:
            self.stream.write(f"\r{text}\x1b[K")
        self._shown = text

    def _fit(self, text: str) -> str:
        """A line that wraps cannot be rewritten."""
        if self.is_in_notebook:
            return text
        from rich.cells import cell_len, set_cell_size

        width = 80
        with suppress(OSError):
            width = os.get_terminal_size(self.stream.fileno()).columns or width
        return text if cell_len(text) < width else set_cell_size(text, max(0, width - 4)) + "..."

    def draw(self, text: str) -> None:
        with self._lock:
            if (text := self._fit(text)) != self._shown and not self._is_mid_line:
                self._overwrite(text)
                self.stream.flush()

    def write(self, text: str) -> int:
        with self._lock:
            if text and self._shown:
                self._overwrite("")
                self.stream.write("\r")
            if text:
                self._is_mid_line = not text.endswith("\n")
            return self.stream.write(text)

    def end(self) -> None:
        with self._lock:
            if self._shown:
                self._shown = ""
                print(file=self.stream, flush=True)


class Progress:
    def __init__(self) -> None:
        self._last: str | None = None
        self._line: _Line | None = None
        self._began = time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if line := self._line:
            self._line = None
            if sys.stderr is line:
                sys.stderr = line.stream
            _turn.release()
            line.end()

    def _take_line(self) -> None:
        can_rewrite = _is_notebook(sys.stderr) or _is_terminal(sys.stderr)
        if can_rewrite and go_to_stderr() and _turn.acquire(blocking=False):
            sys.stderr = self._line = _Line(sys.stderr)

    def show(self, info: Info, waited: float) -> None:
        text = display.printable(display.progress_line(info))
        if self._last is None:
            self._take_line()
        if self._line:
            if self._line.is_in_notebook and waited > NOTEBOOK_SECONDS:
                waited -= waited % 60
            self._line.draw(f"mpicluster: [{format_clock(waited)}] {text}")
        elif text != self._last:
            logger.info(text)
        self._last = text

    def finish(self, info: Info) -> None:
        """A wait that had nothing to wait for stays silent."""
        if self._last is not None:
            self.show(info, time.monotonic() - self._began)
