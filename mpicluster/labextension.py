"""The factory for Dask's sidebar in JupyterLab. The sidebar reads a cluster on the Jupyter server's
own loop, so all that it reads here was found out beforehand, in a thread."""

import asyncio
import math
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from . import batch, dashboard
from .base import call_text
from .base.notices import logger
from .cluster import MPICluster
from .driver.by_address import NO_ADDRESS
from .engine import sidebar_titles
from .errors import ClusterError, InvalidRequest
from .jobs.snapshot import Info
from .request import defaults
from .request.values import whole
from .show import cards, display

__all__ = ["Cluster"]
PERIOD = 1.0


class _Adaptive(NamedTuple):
    minimum: int
    maximum: int


def _link_template() -> str:
    """Return a link through jupyter-server-proxy. The sidebar's own proxy would drop the token."""
    from jupyter_server.serverapp import ServerApp

    base = ServerApp.instance().base_url if ServerApp.initialized() else "/"
    return base.replace("{", "{{").replace("}", "}}") + "proxy/{port}/status"


def _in_place_of_address(info: Info) -> str:
    state = call_text.one_line(display.joined(": ", info.state, info.reason))
    # It is pasted between quotes into a cell.
    words = "".join(c for c in state if c not in "\"'\\")
    return f"{words} {NO_ADDRESS}"


def _workers(info: Info) -> dict[int, dict[str, int]]:
    """Return an entry for each worker. The sidebar only adds them up, so the first has all."""
    workers = {number: {"nthreads": 0, "memory_limit": 0} for number in range(info.workers)}
    if workers:
        workers[0] = {"nthreads": info.cores, "memory_limit": info.memory}
    return workers


class Cluster:
    """Takes a constructor's keywords, with `system`, or `spec` and overrides. Awaiting it submits
    the job, and does not wait for the queue. As the sidebar does, it counts workers, not nodes."""

    def __init__(self, spec: str | None = None, *, asynchronous: bool = True, **keywords: Any):
        sidebar_titles.check()
        self._spec = spec
        self._keywords = keywords
        #: One thread, so that the sidebar's orders take effect in their order.
        self._thread = ThreadPoolExecutor(1, "mpicluster")
        self._cluster: MPICluster
        self._following: asyncio.Task[None] | None = None
        self._workers_per_node = 1
        #: Why the last order was not taken, and why the cluster has fewer nodes than were ordered.
        self._refusal = ""
        self._shortfall = ""
        self.scheduler_address = NO_ADDRESS
        self.scheduler_info: dict[str, Any] = {"workers": {}}
        self.dashboard_link = ""

    def __await__(self) -> Generator[Any, None, "Cluster"]:
        if self._following is None:
            yield from asyncio.wrap_future(self._thread.submit(self._submit)).__await__()
            self._following = asyncio.create_task(self._follow())
        return self

    def _submit(self) -> None:
        keywords = defaults.as_typed(self._keywords, "labextension", "factory", "kwargs")
        if self._spec:
            self._cluster = MPICluster.from_spec(self._spec, **keywords)
        else:
            system = str(keywords.pop("system", batch.LOCAL)).lower()
            self._cluster = MPICluster._create(system, keywords)
        self._look()

    def _look(self) -> bool:
        """Bring what the sidebar reads up to date, and return whether the cluster is live."""
        record = self._cluster._record
        try:
            info = self._cluster.info()
            is_live = display.is_live(info)
            if is_live:  # also while it is queued, as the sidebar reads the link only once
                self.dashboard_link = dashboard.address(
                    record, dashboard.relay_port(record), _link_template(), owner_only=True
                )
            if info.status == "R":
                self.scheduler_address = self._cluster._address or self._cluster.scheduler_address
            else:
                self.scheduler_address = _in_place_of_address(info)
        except (ClusterError, OSError) as error:
            self.scheduler_address = f"its state cannot be read {NO_ADDRESS}"
            logger.debug(error)
            return record.folder.exists()
        processes = next(iter(record.request.pools.values())).processes
        if isinstance(processes, int):
            self._workers_per_node = processes
        elif info.nodes:
            self._workers_per_node = max(info.workers // info.nodes, self._workers_per_node)
        self.scheduler_info = {"workers": _workers(info)}
        self._shortfall = " ".join(cards.shortfalls(info))
        return is_live

    async def _follow(self) -> None:
        is_live = True
        while is_live:
            await asyncio.sleep(PERIOD)
            is_live = await asyncio.to_thread(self._look)
            why = self._refusal or self._shortfall
            # A narrow sidebar shows only the first words.
            sidebar_titles.remark_on(self, f"not scaled. {why}" if why else "")

    def _nodes(self, workers: object) -> int:
        return math.ceil(whole(0)(workers) / self._workers_per_node)

    async def scale(self, n: int) -> None:
        self._refusal = ""
        await asyncio.wrap_future(self._thread.submit(self._cluster.scale, self._nodes(n)))

    def adapt(self, minimum: int = 0, maximum: int | None = None, **keywords: Any) -> _Adaptive:
        """Order the limits, and return at once: the sidebar does not await this."""
        if maximum is None or whole(0)(minimum) > whole(0)(maximum):
            raise InvalidRequest("adapt needs a maximum, of at least the minimum.")
        order = partial(self._cluster.adapt, self._nodes(minimum), self._nodes(maximum), **keywords)
        self._thread.submit(order).add_done_callback(self._note_refusal)
        return _Adaptive(minimum, maximum)

    def _note_refusal(self, outcome: "Future[Any]") -> None:
        error = outcome.exception()
        self._refusal = str(error) if error else ""

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._cluster.close))
        self._thread.shutdown(wait=False)
