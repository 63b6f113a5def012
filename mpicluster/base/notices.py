"""The logger for all that we tell users, and the handler that shows it unless they set another."""

import logging
import sys
from functools import lru_cache


class _ToStderr(logging.Handler):
    def emit(self, entry: logging.LogRecord) -> None:
        # In a job's log, a line that starts with "mpicluster: " is not quoted as evidence.
        prefix = "mpicluster error" if entry.levelno >= logging.ERROR else "mpicluster"
        try:  # the stream is looked up now, as notebooks and the progress line replace it
            sys.stderr.write(f"{prefix}: {self.format(entry)}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(entry)


logger, _handler = logging.getLogger("mpicluster"), _ToStderr()
logger.setLevel(logger.level or logging.INFO)
if not logger.handlers:
    logger.addHandler(_handler)
    logger.propagate = False


@lru_cache(maxsize=1000)
def warn_once(text: str) -> None:
    """For a fault that every turn of a loop meets again."""
    logger.warning(text)


def go_to_stderr() -> bool:
    return logger.isEnabledFor(logging.INFO) and _handler in logger.handlers
