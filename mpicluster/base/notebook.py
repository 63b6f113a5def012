"""Whether we run in a notebook's kernel, and where its user looks."""

import contextvars
import sys
from collections.abc import Callable
from typing import Any


def shell() -> Any:
    """Return IPython's shell if it has a kernel, else None."""
    if "IPython" not in sys.modules:
        return None
    found = sys.modules["IPython"].get_ipython()
    return found if hasattr(found, "kernel") else None


class _LatestCell:
    """Writes output under the cell that ran last.

    A kernel puts output under the cell whose context it is written in. For a Dask client's thread,
    that is for ever the cell that made the client.
    """

    def __init__(self) -> None:
        self._context: contextvars.Context | None = None
        kernels_shell = shell()
        if kernels_shell:
            self._context = contextvars.copy_context()
            kernels_shell.events.register("pre_run_cell", self._note)

    def _note(self, cell: Any) -> None:
        if cell.store_history:  # an extension's request has no cell
            self._context = contextvars.copy_context()

    def run(self, write: Callable[..., object], *arguments: object) -> None:
        context = contextvars.copy_context() if self._context is None else self._context.copy()
        context.run(write, *arguments)


latest_cell = _LatestCell()
