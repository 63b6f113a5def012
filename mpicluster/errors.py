"""Our exceptions. A message says what happened, the evidence, and what to do."""

from collections.abc import Iterable


class ClusterError(Exception):
    """The base of every exception that mpicluster raises."""


class InvalidRequest(ClusterError, ValueError):
    """A keyword, value or spec is wrong. Nothing was submitted."""


class InvalidOption(InvalidRequest):
    """A wrong keyword or value, with its place among nested options, so that a spec can cite it."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


class SubmissionRefused(InvalidRequest):
    """The batch system did not take the job, or would never run it."""


class SubmissionDeferred(SubmissionRefused):
    """It did not take the job now, but may later: the user's quota of jobs is full, say."""


class ClusterNotFound(ClusterError, ValueError):
    """There is no such cluster, or it was closed."""


class ClusterFailed(ClusterError, RuntimeError):
    """A job could not start, or ended badly."""


class AttemptsExhausted(ClusterFailed):
    """A task cannot run, because no attempt is left."""


class ClusterTimeout(ClusterError, TimeoutError):
    """A wait ran out of time. The cluster goes on."""


class StopFailed(ClusterError):
    """Some job could not be cancelled. The others were."""


class Unanswered(ClusterError):
    """The batch system or the head gave no usable answer, so the outcome is unknown."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint to append to a sentence, or nothing if no choice is near."""
    from difflib import get_close_matches

    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lowercase, n=1)
    return f"; did you mean {by_lowercase[nearest[0]]}?" if nearest else ""
