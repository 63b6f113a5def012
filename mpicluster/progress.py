"""Shows a wait on stderr."""

import sys

from . import display
from .snapshot import Info


class Progress:
    def __init__(self) -> None:
        self._last: str | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def show(self, info: Info, waited: float) -> None:
        line = display.progress_line(info)
        if line != self._last:
            print(f"mpicluster: {line}", file=sys.stderr, flush=True)
        self._last = line

    def finish(self, info: Info) -> None:
        if self._last is not None:
            self.show(info, 0)
