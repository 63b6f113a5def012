"""Keeps workers from running a module as it was before an edit on the laptop."""

import asyncio
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import psutil

from ..base.notices import logger

if TYPE_CHECKING:
    from distributed import Client

#: A task that holds the GIL keeps its worker from answering.
_ANSWER_SECONDS = 10
_ADVICE = "`client.restart()` loads the new code, and drops all futures."


async def _replaced_since_import(client: "Client", places: Sequence[str]) -> dict[str, list[str]]:
    """Return these modules by worker. One that came after the worker's start counts, to be safe."""

    def on_worker() -> list[str]:  # nested to be pickled whole: the centre may have another release
        started_after_boot = psutil.Process().create_time() - psutil.boot_time()
        start = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + started_after_boot
        paths = [str(getattr(module, "__file__", "")) for module in sys.modules.copy().values()]
        copies = [path for path in paths if path.endswith(tuple(places)) and os.path.exists(path)]
        return [os.path.basename(path) for path in copies if os.path.getctime(path) > start]

    answers = await asyncio.wait_for(client.run(on_worker, on_error="ignore"), _ANSWER_SECONDS)
    return {worker: names for worker, names in answers.items() if names}


def _is_unused(client: "Client") -> bool:
    def on_head(dask_scheduler: Any) -> bool:
        return not dask_scheduler.tasks and len(dask_scheduler.client_comms) == 1

    return bool(client.run_on_scheduler(on_head))


def load_anew(client: "Client", places: Sequence[str]) -> None:
    """Restart the workers that have imported an older copy, unless that could cost any work."""
    modules = [place for place in places if place.endswith(".py")]
    if not modules:
        return
    try:
        by_worker = client.sync(_replaced_since_import, client, modules)
    except asyncio.TimeoutError:
        logger.warning(f"A worker is too busy to say whether it has your latest modules. {_ADVICE}")
        return
    if not by_worker:
        return
    names = ", ".join(sorted({name for names in by_worker.values() for name in names}))
    if _is_unused(client):
        logger.info(f"restarting the workers that have imported {names}, which you have edited")
        client.restart_workers(list(by_worker))
    else:
        logger.warning(
            f"The workers go on with {names} from before your edit, as the cluster has tasks or "
            f"another client. {_ADVICE}"
        )
