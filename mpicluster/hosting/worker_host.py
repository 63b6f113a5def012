"""A cluster's worker as a host of ranks. It reaches the other hosts over Dask's own connections."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..base import records
from ..engine.mpi_tasks import BlockKey
from ..engine.reserving_worker import ReservingWorker
from ..errors import ClusterError
from ..net.messages import HOLDINGS, Holdings, Team
from ..net.reservation_messages import OPERATION, AskStep, Notice, Part
from .host import Host, LetGo, Unreachable, Use
from .site import Site

_OPERATION = "mpicluster_host"
#: The node is told of changes at most so often.
_HOLDINGS_SECONDS = 0.1


class WorkerHost(Host):
    def __init__(self, worker: ReservingWorker, site: Site) -> None:
        super().__init__(site)
        self._worker = worker
        self._has_changed = False
        self._telling: asyncio.Task[None] | None = None
        worker.answer_calls({_OPERATION: self._answer})

    # With the other workers

    async def ask(self, worker: str, method: Any, use: Use, *args: Any) -> Any:
        if worker == self._worker.address:
            return await super().ask(worker, method, use, *args)
        try:
            error, value = await self._worker.call_peer(
                worker, _OPERATION, (method.__name__, use, *args)
            )
        except OSError as lost:
            raise Unreachable(f"{worker}: {lost}") from None
        if error:
            raise error
        return value

    async def _answer(self, request: tuple[Any, ...]) -> Any:
        served = self.spawn(self.serve(*request))
        await asyncio.wait([served])
        if served.cancelled():
            return self._worker.pickled((LetGo(), None))
        error = served.exception()
        return self._worker.pickled((error, None if error else served.result()))

    async def _fetch(self, blocks: Mapping[int, Any]) -> Mapping[int, Any]:
        """If a block is lost, the head revokes the reservation, which ends this."""
        keys = {block.key for block in blocks.values() if isinstance(block, BlockKey)}
        data, failed = await self._worker.fetch(keys)
        if failed:
            raise ClusterError(f"The block {failed[0]!r} could not be sent; see cluster.logs().")
        return {rank: data[b.key] if isinstance(b, BlockKey) else b for rank, b in blocks.items()}

    # With the head

    async def _await_step(self) -> None:
        await self._worker.call_head(OPERATION, message=records.plain(AskStep()))

    def _announce(self, text: str) -> None:
        notice = Notice(self._worker.address, text)
        self.spawn(self._worker.call_head(OPERATION, message=records.plain(notice)))

    # On this worker

    def _code_stamp(self) -> object:
        return os.stat(self._worker.local_directory).st_mtime_ns

    async def _clear_cores(self, use: Use, part: Part) -> None:
        share = len(part.cores) / max(1, len(self.site.offer.own_cores))
        takes_gpus = not set(part.gpus).isdisjoint(self.site.own_gpus)
        await self._worker.set_aside(use, share, takes_gpus)

    async def leave(self, use: Use, *args: Any) -> Any:
        try:
            return await super().leave(use, *args)
        finally:
            self._worker.take_back(use)

    # With the node

    def _note_change(self) -> None:
        self._has_changed = True
        if self._telling is None:
            self._telling = self.spawn(self._keep_node_told())

    async def _keep_node_told(self) -> None:
        try:
            while self._has_changed:
                self._has_changed = False
                with suppress(OSError):  # the job is ending
                    await self._worker.call_nanny(
                        HOLDINGS, holdings=records.plain(self._holdings())
                    )
                await asyncio.sleep(_HOLDINGS_SECONDS)
        finally:
            self._telling = None

    def _holdings(self) -> Holdings:
        holdings = Holdings(os.getpid())
        for shape, part in self._held.values():
            holdings.cpus += self.site.cpus_of(part.cores)
            holdings.memory += shape.memory_per_rank * len(part.seats)
        for world in (*self._worlds.values(), *self._warm.worlds):
            team = Team(
                wrappers=[rank.wrapper.pid for rank in world.ranks.values()],
                launchers=[launcher.pid for launcher in world.launchers],
                memory=world.shape.memory_per_rank * len(world.ranks),
                is_idle=world.is_idle,
            )
            holdings.teams.append(team)
        spare = [wrapper.pid for wrapper in self._warm.wrappers]
        holdings.teams.append(Team(wrappers=spare, is_idle=True))
        return holdings
