"""Sees Dask's shuffles through a change of workers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler

from ..engine import scheduling

RESTARTS = 3


class Shuffles:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._restarts: Counter[Key] = Counter()

    def takes_over_error(self, key: Key, stimulus_id: str, report: Mapping[str, Any]) -> bool:
        """Dask restarts a shuffle when a worker leaves. An input that was just then on its way to
        a successor survives that, and the barrier fails on it. Another restart clears it away."""
        is_stale = str(report.get("exception_text")).startswith("P2PConsistencyError")
        if (
            not is_stale
            or not scheduling.is_shuffle_barrier(key)
            or self._restarts[key] >= RESTARTS
        ):
            return False
        task = self._scheduler.tasks.get(key)
        if task is None or task.state != "processing" or task.run_id != report.get("run_id"):
            return False
        self._restarts[key] += 1
        scheduling.restart_shuffle(self._scheduler, key, stimulus_id)
        return True
