"""Our exceptions. A message says what happened, the evidence, and what to do."""

from collections.abc import Iterable


class ClusterError(Exception):
    """The base of mpicluster's own exceptions.

    A message says what happened, the evidence, and what to do.

    Example:
        >>> try:
        ...     client = Client(MPICluster.slurm("ab1234", "compute"))
        ... except mpicluster.ClusterError as error:
        ...     sys.exit(str(error))
    """


class InvalidRequest(ClusterError, ValueError):
    """A keyword, value or spec is wrong. Nothing was submitted.

    Example:
        >>> MPICluster.local(memroy="16G")  # unknown keyword memroy; did you mean memory?
    """


class InvalidOption(InvalidRequest):
    """A wrong keyword or value, with its place among nested options, so that a spec can cite it."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.path = path

    @classmethod
    def of(cls, keyword: str, problem: str) -> "InvalidOption":
        return cls(f"{keyword}: {problem}", (keyword,))


class SubmissionRefused(InvalidRequest):
    """The batch system did not take the job, or would never run it.

    The constructors raise it, with the site's own words. `mpicluster doctor` finds what the site
    takes.

    Example:
        >>> MPICluster.slurm("ab1234", "comptue")  # There is no queue 'comptue'
    """


class RefusedOption(InvalidOption, SubmissionRefused):
    """The site cannot give what one keyword asks for."""


class SubmissionDeferred(SubmissionRefused):
    """It did not take the job now, but may later: the user's quota of jobs is full, say."""


class ClusterNotFound(ClusterError, ValueError):
    """There is no such cluster, or it was closed.

    Example:
        >>> try:
        ...     cluster = MPICluster.load("era5")
        ... except mpicluster.ClusterNotFound:
        ...     cluster = MPICluster.slurm("ab1234", "compute", name="era5")
    """


class ClusterFailed(ClusterError, RuntimeError):
    """A job could not start, or ended badly.

    `Client(cluster)` and the waits raise it, and so does every call of a client whose cluster has
    ended. The message has the cause, the log lines that show it, and what to do.

    Example:
        >>> try:
        ...     cluster.wait()
        ... except mpicluster.ClusterFailed:
        ...     print(cluster.info().cause)
        out of memory
    """


class AttemptsExhausted(ClusterFailed):
    """A task cannot run, because it has no attempt left.

    Its future raises it, with that task's attempts. Other work goes on. To give it more, end the
    list of `memory` or `walltime` with a larger value, or raise `max_retries`.

    Example:
        >>> too_large = [f for f in futures if isinstance(f.exception(), AttemptsExhausted)]
    """


class ClusterTimeout(ClusterError, TimeoutError):
    """A wait ran out of time. The cluster goes on: wait again, or close it.

    Example:
        >>> try:
        ...     cluster.wait("10m")
        ... except mpicluster.ClusterTimeout:
        ...     cluster.close()
    """


class StopFailed(ClusterError):
    """Some job could not be cancelled, and the message names it. The others were cancelled.

    `close`, `stop` and `stop_workflow` raise it. They can be called again.

    Example:
        >>> try:
        ...     mpicluster.stop(all=True)
        ... except mpicluster.StopFailed as error:
        ...     print(f"still running: {error}")
    """


class Unanswered(ClusterError):
    """The batch system or the head gave no usable answer, so the outcome is unknown."""


class Interrupted(BaseException):
    """Ends a task that is to run again. No `except Exception` may take it for an error."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint to append to a sentence, or nothing if no choice is near."""
    from difflib import get_close_matches

    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lowercase, n=1)
    return f"; did you mean {by_lowercase[nearest[0]]}?" if nearest else ""
