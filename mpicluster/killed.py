"""Apart from `errors`, because it needs `distributed`."""

import subprocess
from typing import Any

from distributed import KilledWorker

from .errors import ClusterError


class KilledForMemory(KilledWorker, ClusterError):
    """Dask's KilledWorker, with the cause that Dask does not know."""

    def __init__(self, task: Any, last_worker: Any, allowed_failures: int, cause: str) -> None:
        Exception.__init__(self, task, last_worker, allowed_failures, cause)

    def __str__(self) -> str:
        return f"{self.args[3]}\n{super().__str__()}"


class ProgramOutOfMemory(subprocess.CalledProcessError, ClusterError):
    """What `subprocess` has raised, with the cause that it does not know."""

    cause = ""

    def __str__(self) -> str:
        return f"{self.cause}\n{super().__str__()}"


def with_cause(error: BaseException, cause: str) -> BaseException:
    if isinstance(error, subprocess.CalledProcessError):
        explained = ProgramOutOfMemory(error.returncode, error.cmd, error.output, error.stderr)
        explained.cause = cause
        return explained.with_traceback(error.__traceback__)
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), cause]
    return error
