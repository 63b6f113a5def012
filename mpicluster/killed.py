"""Apart from `errors`, because it needs `distributed`."""

from typing import Any

from distributed import KilledWorker

from .errors import ClusterError


class KilledForMemory(KilledWorker, ClusterError):
    """Dask's KilledWorker, with the cause that Dask does not know."""

    def __init__(self, task: Any, last_worker: Any, allowed_failures: int, cause: str) -> None:
        Exception.__init__(self, task, last_worker, allowed_failures, cause)

    def __str__(self) -> str:
        return f"{self.args[3]}\n{super().__str__()}"
