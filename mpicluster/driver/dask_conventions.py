"""What Dask's and dask-jobqueue's clusters offer, in their forms."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..errors import InvalidRequest, Unanswered, did_you_mean
from ..jobs.tracker import Observation
from ..net import control, keys

T = TypeVar("T")
ANSWER_SECONDS = 30
_IN_NODES = "give a number of nodes, each of which has the cluster's cpus_per_task and memory"
_ADVICE = {
    **dict.fromkeys(["cores", "minimum_cores", "maximum_cores"], _IN_NODES),
    **dict.fromkeys(["memory", "minimum_memory", "maximum_memory"], _IN_NODES),
    **dict.fromkeys(["interval", "wait_count"], "idle= says how long idle nodes are kept"),
    "target_duration": "set distributed.adaptive.target-duration in Dask's configuration, before "
    "the cluster is made",
    **dict.fromkeys(["Adaptive", "worker_key"], "leave it out, as the head adapts by itself"),
}


def refuse(function: Callable[..., Any], keywords: Mapping[str, object]) -> None:
    """Raise for any of these keywords, with advice for those that dask-jobqueue takes."""
    method = function.__name__
    for key in keywords:
        if key not in _ADVICE:
            hint = did_you_mean(key, inspect.signature(function).parameters)
            raise TypeError(f"{method}() got an unexpected keyword argument {key!r}{hint}")
        raise InvalidRequest(f"{method} does not take {key}: {_ADVICE[key]}.")


def nodes(ours: tuple[str, T], theirs: tuple[str, int | None]) -> T | int:
    """Return the value of our argument or of dask-jobqueue's, in which a job is a node. Each comes
    with its name."""
    name, number = ours
    their_name, jobs = theirs
    if jobs is None:
        return number
    if number and number != jobs:
        raise InvalidRequest(f"{name} and {their_name} both count nodes here; give one of them.")
    return jobs


def _ask(observation: Observation, handler: str, **arguments: object) -> Any:
    """Call the scheduler with no Client, which would count as a driver."""
    from distributed.core import rpc
    from distributed.security import Security

    from ..engine import setup

    setup.in_driver()
    record = observation.record
    address = control.reachable(record, observation.head.endpoints).address
    connection = Security(**keys.security_settings(record)).get_connection_args("client")

    async def call() -> Any:
        async with rpc(address, connection_args=connection) as scheduler:
            return await asyncio.wait_for(getattr(scheduler, handler)(**arguments), ANSWER_SECONDS)

    try:
        with ThreadPoolExecutor(1) as thread:  # as this one may have a loop
            return thread.submit(asyncio.run, call()).result()
    except (OSError, asyncio.TimeoutError) as error:
        raise Unanswered(f"The scheduler did not answer: {error!r}") from None


def _has_scheduler(observation: Observation) -> bool:
    return observation.is_live and bool(observation.head.endpoints)


def scheduler_info(observation: Observation) -> dict[str, Any]:
    from distributed.objects import SchedulerInfo

    if not _has_scheduler(observation):
        return {"workers": {}}
    return SchedulerInfo(_ask(observation, "identity"))


def logs(
    observation: Observation, of_jobs: str | None, *, scheduler: bool, workers: bool | Iterable[str]
) -> dict[str, str]:
    from distributed.utils import Log, Logs

    found = {}
    if scheduler and _has_scheduler(observation):
        found["Scheduler"] = _ask(observation, "get_logs")
    if workers and _has_scheduler(observation):
        chosen = None if isinstance(workers, bool) else list(workers)
        found |= _ask(observation, "worker_logs", workers=chosen)
    texts = {name: "\n".join(line for _, line in lines) for name, lines in found.items()}
    if of_jobs is not None:
        texts = {"Cluster": of_jobs, **texts}
    return Logs({name: Log(text) for name, text in texts.items()})
