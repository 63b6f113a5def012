"""Dask's scheduler, with the supervisor inside it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from .. import batch
from ..engine import setup, tls
from ..engine.dask_scheduler import HookedScheduler
from ..net import keys, network
from ..net.messages import GRACE, HEAD_FOLDER
from ..store.formats import Endpoint
from ..store.record import Launch
from .report.http_app import HttpApp
from .supervisor import Supervisor


def _interfaces(launch: Launch) -> dict[str, str]:
    wanted = launch.group.interface
    own = network.interfaces()
    if not batch.get(launch.record.request.system).remote:
        return {wanted: own[wanted]} if wanted and wanted in own else network.LOOPBACK
    return network.to_listen_on(own, wanted)


class Head(HookedScheduler):
    def __init__(self, launch: Launch) -> None:
        setup.keep_freed_memory()
        self._launch = launch
        self._interfaces = _interfaces(launch)
        self._http_ports: list[int] = []
        self.endpoints: list[Endpoint] = []
        self.supervisor = Supervisor(self, launch)
        self.placer = self.supervisor.placer
        super().__init__(
            host=list(self._interfaces.values()),
            port=0,
            protocol="tls" if launch.record.request.tls else "tcp",
            security=tls.security(launch.record),
            dashboard=False,
        )

    def own_identity(self) -> dict[str, Any]:
        return {HEAD_FOLDER: str(self._launch.folder), GRACE: self._launch.record.request.grace}

    def serve_http(self) -> None:
        record = self._launch.record
        self.http_application = HttpApp(self, record, self.supervisor.answer)
        server: Any = HTTPServer(
            self.http_application, ssl_options=keys.context(record, server=True)
        )
        for host in self._interfaces.values():
            sockets = bind_sockets(0, host)
            server.add_sockets(sockets)
            self._http_ports.append(sockets[0].getsockname()[1])
        server.address, server.port = next(iter(self._interfaces.values())), self._http_ports[0]
        self.http_server = self.services["dashboard"] = server

    async def on_start(self) -> None:
        for (name, host), listener, port in zip(
            self._interfaces.items(), self.listeners, self._http_ports, strict=False
        ):
            self.endpoints.append(Endpoint(name, host, port, listener.contact_address))
        await self.supervisor.start(self.endpoints)

    async def on_close(self) -> None:
        await self.supervisor.wind_up("a client's shutdown()")

    def on_worker_leaving(self, worker: WorkerState, is_expected: bool) -> bool:
        self.supervisor.note_leaving(worker)
        return is_expected or self.supervisor.workers.takes_over_loss(worker)

    def on_task_raised(self, task: TaskState, report: Mapping[str, Any]) -> None:
        self.supervisor.history.fail(task, report)

    def on_graph(self, client: str, graph: Mapping[Key, Any]) -> None:
        self.supervisor.kept.make_way_for(client, graph)

    def on_client_lost(self, client: str) -> None:
        self.supervisor.kept.keep(client)

    def on_fire_and_forget(self, keys: Collection[Key]) -> None:
        self.supervisor.unheard.expect(keys)

    def before_checking_workers(self) -> None:
        self.supervisor.notice_pause()

    def most_memory_of(self, worker: WorkerState) -> int:
        return self.supervisor.workers.most_memory_of(worker)

    def is_fenced(self, worker: WorkerState) -> bool:
        return self.supervisor.workers.is_fenced(worker)

    @asynccontextmanager
    async def scattering(self) -> AsyncIterator[None]:
        """Wait for a worker. Dask would give up long before a node has come through the queue."""
        self.supervisor.scatters += 1
        try:
            while self._expects_first_worker():
                await asyncio.sleep(0.1)
            yield
        finally:
            self.supervisor.scatters -= 1

    def _expects_first_worker(self) -> bool:
        if self.running or self.supervisor.group_jobs.is_closed:
            return False
        pools = self.supervisor.pools.values()
        return any(pool.target.maximum and not pool.is_stranded for pool in pools)

    def before_restart(self) -> Callable[[], bool]:
        groups = [group for pool in self.supervisor.pools.values() for group in pool.staying()]
        for group in groups:
            group.active_at = time.monotonic()
        return lambda: all(group.is_complete or group.released_at for group in groups)

    def before_gather(self) -> None:
        if not self.supervisor.tasks.progress.unfinished:  # the driver may be about to leave
            self.supervisor.checkpoints.tally.tell_new()

    def on_gathered(self, keys: Collection[Key]) -> None:
        self.supervisor.ending.fetched(keys)


def _import_collections(launch: Launch) -> None:
    """While the workers' job starts, and not when their first graph comes."""
    context = launch.record.context
    names = context.default_preload if context.preload is None else context.preload
    for name in names:
        if name in ("xarray", "dask.array", "dask.dataframe"):
            with suppress(Exception):  # the workers tell of that
                import_module(name)


def run(launch: Launch) -> int:
    """In a job of its own."""
    setup.in_job()

    async def serve() -> int:
        async with Head(launch) as head:
            importing = head.supervisor.group_jobs.in_thread(_import_collections, launch)
            head.supervisor.group_jobs.spawn(importing)
            await head.finished()
        return int(head.supervisor.status)

    return asyncio.run(serve())
