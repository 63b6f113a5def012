"""Shows a wait: one line that is rewritten, or in a log file a line for each change."""

import os
import sys
import threading
import time
import unicodedata
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

from ..base import call_text, notebook
from ..base.notices import go_to_stderr, logger
from ..base.units import format_clock
from ..jobs.snapshot import Info
from . import display

#: After so long, a notebook's line changes once a minute, as each change marks it as unsaved.
NOTEBOOK_SECONDS = 600
#: Held by the wait that has the line. Those in other threads print plain lines above it.
_turn = threading.Lock()


def _is_terminal(stream: TextIO) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return os.isatty(stream.fileno()) and os.environ.get("TERM") != "dumb"
    return False


def _columns(text: str) -> int:
    """Return how wide a terminal draws the text."""
    return sum(2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1 for letter in text)


class _Line:
    """Stands in for stderr, so as to make way for what others print, such as a retry's notice."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._shown = ""
        self._is_mid_line = False
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _overwrite(self, text: str) -> None:
        self.stream.write(f"\r{text}\x1b[K")
        self._shown = text

    def _fit(self, text: str) -> str:
        """A line that wraps cannot be rewritten."""
        width = 80
        with suppress(OSError):
            width = os.get_terminal_size(self.stream.fileno()).columns or width
        if _columns(text) < width:
            return text
        text = text[:width]
        while text and _columns(text + "...") >= width:
            text = text[:-1]
        return text + "..."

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


class _NotebookLine:
    """An output of its own, since a notebook paints stderr red."""

    def __init__(self) -> None:
        self._id, self._shown = os.urandom(8).hex(), ""

    def draw(self, text: str) -> None:
        from IPython.display import display

        if text != self._shown:
            show = partial(display, raw=True, display_id=self._id, update=bool(self._shown))
            notebook.latest_cell.run(show, {"text/plain": text})
            self._shown = text


class Progress:
    def __init__(self) -> None:
        self._last: str | None = None
        self._line: _Line | _NotebookLine | None = None
        self._began = time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(line := self._line, _Line):
            self._line = None
            if sys.stderr is line:
                sys.stderr = line.stream
            _turn.release()
            line.end()

    def _take_line(self) -> None:
        if go_to_stderr() and notebook.shell():
            self._line = _NotebookLine()
        elif go_to_stderr() and _is_terminal(sys.stderr) and _turn.acquire(blocking=False):
            sys.stderr = self._line = _Line(sys.stderr)

    def show(self, info: Info, waited: float) -> None:
        text = call_text.one_line(display.progress_line(info))
        if self._last is None:
            self._take_line()
        if self._line:
            if isinstance(self._line, _NotebookLine) and waited > NOTEBOOK_SECONDS:
                waited -= waited % 60
            self._line.draw(f"mpicluster: [{format_clock(waited)}] {text}")
        elif text != self._last:
            logger.info(text)
        self._last = text

    def finish(self, info: Info) -> None:
        """A wait that had nothing to wait for stays silent."""
        if self._last is not None:
            self.show(info, time.monotonic() - self._began)
