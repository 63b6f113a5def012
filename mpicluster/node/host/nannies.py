"""One node's workers, which dask-mpi runs as its worker class, and their connection to the head."""

import asyncio
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import dask
from distributed.comm import Comm, CommClosedError, connect
from distributed.security import Security
from msgspec.structs import replace

from ...base import memory_kills, records
from ...base.states import Cause, Verdict
from ...base.timeouts import CLOSE_SECONDS, OVERRUN_SECONDS, SIGNAL_LAG_SECONDS, SIGNALLED_SECONDS
from ...engine import tls
from ...engine.dask_worker import ReportingNanny
from ...engine.detours import SECOND_HOST
from ...hosting.cluster_worker import ClusterWorker
from ...hosting.site import Site
from ...jobs.faults import cut_off, declare_fault
from ...net.messages import (
    EndPrograms,
    ExitRank,
    FromRank,
    Hello,
    NodeUsage,
    ProgramKilled,
    Team,
    ToRank,
    WorkerDied,
    WorkerOutOfMemory,
)
from ...net.reservation_messages import GPU_RESOURCE
from ...store.record import Launch
from .memory_watch import MemoryWatch
from .process_table import ProcessTable
from .shares import Share

USAGE_PERIOD, MEMORY_PERIOD = 3.0, 0.1
JOIN_SECONDS = 600


class Node(NamedTuple):
    launch: Launch
    rank: int
    cpus: int
    memory: int
    shares: list[Share]
    site: Site
    scratch: str
    security: Security
    #: Collective. Returns the scheduler's address, our workers', and any other for the head.
    meet: Callable[[], tuple[str, str, str]]


def worker_name(launch: Launch, rank: int, index: int) -> str:
    return f"{launch.pool}-{launch.number}-{rank}-{index}"


class MemoryKills:
    def __init__(self) -> None:
        self._explained = self._seen = memory_kills.count()

    def are_any_unexplained(self) -> bool:
        """Return whether a kill that the last call saw has not turned out to be a worker's."""
        is_any = self._seen > self._explained
        self._explained = max(self._explained, self._seen)
        self._seen = memory_kills.count()
        return is_any

    def explain(self, message: FromRank, limit: int) -> list[FromRank]:
        """The message, and before it the cause of the death that it tells of."""
        match message:
            case WorkerDied(worker, status) if (
                status == -signal.SIGKILL and memory_kills.count() > self._explained
            ):
                self._explained += 1
                return [WorkerOutOfMemory(worker, limit), message]
        return [message]


class Nannies:
    #: Set by the rank, since dask-mpi only passes on what fits in JSON.
    node: ClassVar[Node]
    table: ClassVar[ProcessTable]
    is_signalled: ClassVar[bool] = False

    def __init__(self, **_: Any) -> None:
        self._nannies: dict[int, ReportingNanny] = {}
        self._memory_kills = MemoryKills()
        self._table = Nannies.table = ProcessTable(self._worker_pids, self.node.site.cpus)
        self._outbox: asyncio.Queue[FromRank] = asyncio.Queue()
        self._leaving: asyncio.Future[None] | None = None
        self._comm: Comm

    async def __aenter__(self) -> "Nannies":
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def finished(self) -> None:
        # On the head's rank, dask-mpi would drop an exception and leave the job running.
        try:
            status = await self._serve()
        except Exception as error:
            declare_fault(self.node.launch, error)
            status = 1
        if status or self.node.rank or not self.node.launch.holds_head:
            self._leave(status)

    def _worker_pids(self) -> set[int]:
        return {nanny.pid for nanny in self._nannies.values() if nanny.pid}

    def _on_sigterm(self) -> None:
        """Let the programs save, and leave. The batch system has signalled them too."""

        async def leave() -> None:
            await self._table.await_end(SIGNALLED_SECONDS)
            self._leave(0)  # at any other status, the launcher kills the nodes that still save

        self.node.launch.note("signalled")
        Nannies.is_signalled = True
        # Not every batch system finds the ranks, and where it does, it is first.
        asyncio.get_running_loop().call_later(0.2, self._table.terminate_ranks)
        self._comm.abort()  # or the head would take the workers' deaths for crashes
        for nanny in self._nannies.values():
            nanny.close_gracefully()  # or it would start another worker
        if self._leaving is None:
            self._leaving = asyncio.ensure_future(leave())

    def _clear_up(self) -> None:
        self._table.kill_all()
        shutil.rmtree(str(self.node.site.folder), ignore_errors=True)

    def _leave(self, status: int) -> None:
        self._clear_up()
        shutil.rmtree(self.node.scratch, ignore_errors=True)  # a signal also ends the fork server
        sys.stdout.flush()
        os._exit(status)

    async def _serve(self) -> int:
        node = self.node
        address, host, second_host = node.meet()
        os.environ[SECOND_HOST] = second_host
        self._comm = await connect(address, **node.security.get_connection_args("worker"))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._on_sigterm)
        hello = Hello(
            group=node.launch.number,
            rank=node.rank,
            host=os.uname().nodename,
            cpus=node.cpus,
            memory=node.memory,
            workers=len(node.shares),
            time_left=node.launch.time_left(),
            detour=(host, second_host) if second_host else None,
        )
        message = {"op": "mpicluster_rank", "reply": False, "hello": records.plain(hello)}
        await self._comm.write(message)

        keeping = [self._keep_worker(index, address, host) for index in range(len(node.shares))]
        orders = asyncio.ensure_future(self._obey())
        routines = asyncio.gather(self._send(), self._measure(), self._watch_memory(), *keeping)
        both: list[asyncio.Future[Any]] = [orders, routines]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            if not orders.done():
                await asyncio.wait([orders], timeout=1)  # the head may be why a Nanny failed
            if self._leaving:
                await self._leaving
            if not orders.done():
                routines.result()
        finally:
            routines.cancel()
            await asyncio.gather(routines, return_exceptions=True)  # moot, now that the job ends
        await self._close()
        return orders.result()

    async def _keep_worker(self, index: int, address: str, host: str) -> None:
        """Run one Nanny after another: it ends with a worker that closes, but the node stays."""
        while not self._leaving:
            nanny = self._nannies[index] = self._nanny(index, address, host)
            await nanny.start()
            self._table.add_worker()
            await nanny.finished()
            await asyncio.sleep(1)  # in which an order to exit would come

    def _nanny(self, index: int, address: str, host: str) -> ReportingNanny:
        share, site = self.node.shares[index], self.node.site
        env, resources = {SECOND_HOST: os.environ[SECOND_HOST]}, None
        if site.gpu_variables:
            env |= site.gpu_variables(share.gpus)
            configured = dask.config.get("distributed.worker.resources", None) or {}
            # A shared GPU is offered by the first of its workers.
            resources = {GPU_RESOURCE: len(range(index, site.offer.gpus, len(self.node.shares)))}
            resources |= configured
        nanny = ReportingNanny(
            address,
            host=host,
            name=worker_name(self.node.launch, self.node.rank, index),
            nthreads=share.threads,
            memory_limit=share.memory,
            env=env,
            resources=resources,
            local_directory=self.node.scratch,
            security=self.node.security,
            worker_class=ClusterWorker,
            site=site._replace(
                offer=replace(site.offer, own_cores=share.cores), own_gpus=share.gpus
            ),
            death_timeout=JOIN_SECONDS,
            dashboard=False,
        )
        nanny.report, nanny.on_holdings = self._report, self._table.hear
        return nanny

    def _report(self, message: FromRank) -> None:
        if isinstance(message, WorkerDied):
            asyncio.get_running_loop().call_later(0.2, self._kill_left_programs)
        for own in self._memory_kills.explain(message, self._memory_of_workers()):
            self._outbox.put_nowait(own)

    def _kill_left_programs(self) -> None:
        if not self._leaving:  # which we may learn just after the worker
            self._table.kill_left_by_workers()

    async def _obey(self) -> int:
        """Obey the head, and return the exit status. TCP's keep-alive notices a lost head."""
        try:
            while True:
                order: ToRank = records.check(await self._comm.read(), ToRank, "The head's order")
                if isinstance(order, ExitRank):
                    await self._end_programs(order.seconds, is_after_loss=order.status != 0)
                    return order.status
                if isinstance(order, EndPrograms):
                    frozen = await self._table.end_programs(order.seconds)
                    asyncio.get_running_loop().call_later(
                        OVERRUN_SECONDS, self._kill_workers, frozen
                    )
                    continue
                for nanny in self._nannies.values():
                    if nanny.worker_address == order.worker and nanny.pid:
                        os.kill(nanny.pid, signal.SIGKILL)
        except CommClosedError as error:
            if self._leaving:
                return 0
            if tls.has_timed_out(error):
                self.node.launch.declare(cut_off(os.uname().nodename))
            elif not self.node.launch.holds_head:
                self.node.launch.declare(Verdict(Cause.HEAD_LOST, "exited, as its head was gone"))
            await self._end_programs(SIGNALLED_SECONDS, is_after_loss=True)  # as if it were hit
            return 1

    async def _end_programs(self, seconds: float, *, is_after_loss: bool) -> None:
        if is_after_loss and self._table.freeze_workers():
            await asyncio.sleep(SIGNAL_LAG_SECONDS)
        if not self._leaving:
            await self._table.end_programs(seconds)

    async def _send(self) -> None:
        while True:
            with suppress(CommClosedError):  # `_obey` acts on that
                await self._comm.write(records.plain(await self._outbox.get()))

    def _usage(self) -> NodeUsage:
        return NodeUsage(*self._table.measure())

    def _memory_of_workers(self) -> int:
        return sum(share.memory for share in self.node.shares)

    def _kill_workers(self, pids: list[int]) -> None:
        for pid in self._worker_pids().intersection(pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    async def _watch_memory(self) -> None:
        fraction = dask.config.get("distributed.worker.memory.terminate")
        watch = MemoryWatch(self._table, self._memory_of_workers(), fraction)
        told: dict[int, int] = {}
        telling: dict[int, asyncio.Task[None]] = {}
        while True:
            began = time.thread_time()
            nannies = {n.pid: n for n in self._nannies.values() if n.pid and n.worker_address}
            limits, victim = watch.look(list(nannies))
            for pid, limit in limits.items():
                before = told.get(pid, self.node.shares[0].memory)
                is_telling = pid in telling and not telling[pid].done()
                if abs(limit - before) > before / 20 and not is_telling:
                    told[pid] = limit
                    telling[pid] = asyncio.ensure_future(nannies[pid].set_memory_limit(limit))
            if victim and isinstance(victim.who, Team):
                self._table.kill_for_memory(victim.who)
            elif victim and isinstance(victim.who, int):
                self._report(WorkerOutOfMemory(nannies[victim.who].worker_address, victim.memory))
                self._kill_workers([victim.who])
            await asyncio.sleep(max(MEMORY_PERIOD, 20 * (time.thread_time() - began)))
            if victim and not victim.is_idle:  # its memory takes a while to come back
                await self._table.await_gone(victim.pids)

    async def _measure(self) -> None:
        while True:
            await asyncio.sleep(USAGE_PERIOD)
            self._outbox.put_nowait(self._usage())
            if self._memory_kills.are_any_unexplained():
                self._outbox.put_nowait(ProgramKilled())

    async def _close(self) -> None:
        with suppress(CommClosedError):
            await self._comm.write(records.plain(self._usage()))
        closing = [
            asyncio.ensure_future(nanny.close(reason="job-ends"))
            for nanny in self._nannies.values()
        ]
        await asyncio.wait(closing, timeout=CLOSE_SECONDS)
        self._clear_up()
        self._comm.abort()
