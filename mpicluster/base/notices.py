"""The logger for all that we tell users, and the handler that shows it unless they set another."""

import logging
import os
import sys
import threading
from collections import Counter
from functools import lru_cache
from typing import Literal

from . import notebook

#: Set for a script that writes to the same log as its head, where the notices stand already.
IN_HEADS_LOG = "MPICLUSTER_IN_HEADS_LOG"


class _ToStderr(logging.Handler):
    def emit(self, entry: logging.LogRecord) -> None:
        # In a job's log, a line that starts with "mpicluster: " is not quoted as evidence.
        prefix = "mpicluster error" if entry.levelno >= logging.ERROR else "mpicluster"
        try:  # the stream is looked up now, as notebooks and the progress line replace it
            is_no_alarm = entry.levelno <= logging.INFO and notebook.shell()  # stderr is red there
            stream = sys.stdout if is_no_alarm else sys.stderr
            notebook.latest_cell.run(stream.write, f"{prefix}: {self.format(entry)}\n")
            stream.flush()
        except Exception:
            self.handleError(entry)


logger = logging.getLogger("mpicluster")
_handler = _ToStderr()
logger.setLevel(logger.level or logging.INFO)
if not logger.handlers:
    logger.addHandler(_handler)
    logger.propagate = False


@lru_cache(maxsize=1000)
def warn_once(text: str) -> None:
    """Log a warning only the first time, for a fault that every turn of a loop meets again."""
    logger.warning(text)


_heard = {"event": Counter[str](), "report": Counter[str]()}
_hearing = threading.Lock()


def from_head(text: str, way: Literal["event", "report"]) -> None:
    """Log a notice of the head's once, by whichever way it comes first.

    There are two ways, as a client that is just connecting misses the event.
    """
    with _hearing:
        shown = max(counts[text] for counts in _heard.values())
        _heard[way][text] += 1
        is_new = _heard[way][text] > shown
    if is_new and IN_HEADS_LOG not in os.environ:
        logger.warning(text)


def go_to_stderr() -> bool:
    """Whether notices are shown by our own handler."""
    return logger.isEnabledFor(logging.INFO) and _handler in logger.handlers
