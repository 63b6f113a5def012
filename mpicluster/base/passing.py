"""Decides which faults pass, and how long they are waited for."""

import errno
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from ..errors import SubmissionDeferred, Unanswered

P = ParamSpec("P")
T = TypeVar("T")
#: A network file system gives these once, when a file was just replaced or a server took over.
_TRANSIENT = (errno.ESTALE, errno.EIO)
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
PATIENCE = 3600.0
LONGEST_PAUSE = 60.0


def is_passing(error: BaseException) -> bool:
    """Whether the fault may be gone if one tries again."""
    origin = error if isinstance(error, OSError) else error.__cause__
    if isinstance(origin, OSError):
        return origin.errno in (*_TRANSIENT, *_SHORTAGES, errno.ETIMEDOUT)
    return isinstance(error, SubmissionDeferred | Unanswered)


class Backoff:
    """The pauses between the tries of one thing."""

    def __init__(self, patience: float = PATIENCE) -> None:
        self.failures = 0
        self._deadline = time.monotonic() + patience

    def pause_after(self, error: BaseException) -> float | None:
        """Return the seconds to pause, or None if the fault is final or has lasted too long.

        A full quota of jobs is waited for as a place in the queue is, with no limit.
        """
        is_late = time.monotonic() > self._deadline and not isinstance(error, SubmissionDeferred)
        if is_late or not is_passing(error):
            return None
        self.failures += 1
        return min(LONGEST_PAUSE, 2.0 ** min(self.failures - 1, 10))


def past_hiccups(function: Callable[P, T]) -> Callable[P, T]:
    """Make a file operation try again after the errors that a network file system gives once."""

    @wraps(function)
    def tried_again(*arguments: P.args, **keywords: P.kwargs) -> T:
        for pause in (0.01, 0.2):
            try:
                return function(*arguments, **keywords)
            except OSError as error:
                if error.errno not in _TRANSIENT:
                    raise
            time.sleep(pause)
        return function(*arguments, **keywords)

    return tried_again
