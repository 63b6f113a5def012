"""The factory for Dask's sidebar in JupyterLab. The sidebar reads a cluster on the Jupyter server's
own loop, so all that it reads here was found out beforehand, in a thread."""

import asyncio
import math
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from . import batch, dashboard
from .base.notices import logger
from .cluster import MPICluster
from .driver.by_address import NO_ADDRESS
from .errors import ClusterError, InvalidRequest
from .request import defaults
from .request.values import whole
from .show import display

__all__ = ["Cluster"]
PERIOD = 1.0


class _Adaptive(NamedTuple):
    minimum: int
    maximum: int


def _link_template() -> str:
    """The sidebar's own proxy would drop the link's token; jupyter-server-proxy comes with it."""
    from jupyter_server.serverapp import ServerApp

    base = ServerApp.instance().base_url if ServerApp.initialized() else "/"
    return base.replace("{", "{{").replace("}", "}}") + "proxy/{port}/status"


class Cluster:
    """Takes a constructor's keywords, with `system`, or `spec` and overrides. Awaiting it submits
    the job, and does not wait for the queue. As the sidebar does, it counts workers, not nodes."""

    def __init__(self, spec: str | None = None, *, asynchronous: bool = True, **keywords: Any):
        self._spec, self._keywords = spec, keywords
        #: One thread, so that the sidebar's orders take effect in their order.
        self._thread = ThreadPoolExecutor(1, "mpicluster")
        self._cluster: MPICluster
        self._following: asyncio.Task[None] | None = None
        self._workers_per_node = 1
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
        """Whether it is still there."""
        record = self._cluster._record
        try:
            info = self._cluster.info()
            is_live = info.status in ("Q", "R")
            if is_live:  # also while it is queued, as the sidebar reads the link only once
                port = dashboard.relay_port(record)
                self.dashboard_link = dashboard.address(record, port, _link_template())
            if info.status == "R":
                self.scheduler_address = self._cluster._address or self._cluster.scheduler_address
            else:
                state = ": ".join(filter(None, [info.state, info.reason]))
                # It is pasted between quotes into a cell.
                words = "".join(c for c in display.printable(state) if c not in "\"'\\")
                self.scheduler_address = f"{words} {NO_ADDRESS}"
        except (ClusterError, OSError) as error:
            self.scheduler_address = f"its state cannot be read {NO_ADDRESS}"
            logger.debug(error)
            return record.folder.exists()
        processes = next(iter(record.request.pools.values())).processes
        seen = info.workers // info.nodes if info.nodes else 0
        self._workers_per_node = (
            processes if isinstance(processes, int) else max(seen, self._workers_per_node)
        )
        # The sidebar only adds these up.
        shares = [(info.cores, info.memory), *[(0, 0)] * info.workers][: info.workers]
        workers = [{"nthreads": cores, "memory_limit": memory} for cores, memory in shares]
        self.scheduler_info = {"workers": dict(enumerate(workers))}
        return is_live

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(PERIOD)
            if not await asyncio.to_thread(self._look):
                return

    def _nodes(self, workers: object) -> int:
        return math.ceil(whole(0)(workers) / self._workers_per_node)

    async def scale(self, n: int) -> None:
        await asyncio.wrap_future(self._thread.submit(self._cluster.scale, self._nodes(n)))

    def adapt(self, minimum: int = 0, maximum: int | None = None, **keywords: Any) -> _Adaptive:
        """The sidebar does not await this."""
        if maximum is None or whole(0)(minimum) > whole(0)(maximum):
            raise InvalidRequest("adapt needs a maximum, of at least the minimum.")
        order = partial(self._cluster.adapt, self._nodes(minimum), self._nodes(maximum), **keywords)
        self._thread.submit(order).add_done_callback(_report)
        return _Adaptive(minimum, maximum)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._cluster.close))
        self._thread.shutdown(wait=False)


def _report(outcome: "Future[Any]") -> None:
    if error := outcome.exception():
        logger.error(f"the cluster does not adapt: {error}")
